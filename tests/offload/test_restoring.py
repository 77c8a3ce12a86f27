"""Real engines get the same bits from a restored prefix as from one that never left the device."""

import pytest

from paceline.exceptions import ConfigError
from paceline.platforms.base import Feature
from paceline.platforms.cpu import CpuPlatform
from tests.models.test_families import CASES
from tests.offload.support import HIT, HOST, SCORED, ask, entries, prompt, start, transfers
from tests.speculation import heads, support
from tests.support.models import write_tiny_model

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def check_tiers(model, store, speculation=None, *, is_invariant=True, **options):
    """Only on the CPU do the bits not depend on how the prompt was cut into steps."""
    options |= {"kv_store": store, **HOST}
    with start(model, speculation, **options) as llm:
        (missed, computed), on_device = ask(llm, prompt(0)), ask(llm, prompt(0))
        assert (missed, on_device[0]) == (0, HIT) and transfers(llm)["load"] == 0
        assert computed == on_device[1] or not is_invariant
        for seed in (1, 2):
            ask(llm, prompt(seed))
        assert ask(llm, prompt(0)) == on_device
        assert transfers(llm)["load"] > 0 and transfers(llm)["read"] == 0
    with start(model, speculation, **options) as llm:
        assert ask(llm, prompt(0)) == on_device
        assert llm.llm_engine.stats.num_restored_tokens == HIT and transfers(llm)["read"] > 0
        return llm.llm_engine.stats


@pytest.mark.parametrize("platform", ["cpu", "reference", CUDA])
@pytest.mark.parametrize("kind", ["dense", "windowed", "qwen3_5_text", "lfm2", "deepseek_v32"])
def test_from_host_memory_and_from_disk(models, tmp_path, kind, platform):
    check_tiers(models(kind), tmp_path, platform=platform, is_invariant=platform == "cpu")


@pytest.mark.parametrize("platform", ["cpu", CUDA])
def test_layers_of_two_shapes_that_lie_over_each_other(tmp_path, platform):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    sizes = {"num_hidden_layers": 6, "layer_types": kinds, "sliding_window": 17}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_global_key_value_heads": 1}
    sizes |= {"head_dim": 16, "global_head_dim": 32, "attention_k_eq_v": True}
    model = write_tiny_model(tmp_path / "model", "gemma4_unified_text", **sizes)
    check_tiers(model, tmp_path, platform=platform, is_invariant=platform == "cpu")


@pytest.mark.parametrize("platform", ["cpu", CUDA])
def test_pooled_entries_that_lie_beside_windows_of_their_inputs(tmp_path, platform):
    sizes = {"num_hidden_layers": 8, "compress_ratios": [128, 4] * 4}
    model = write_tiny_model(tmp_path / "model", "deepseek_v4", **CASES["deepseek_v4"] | sizes)
    check_tiers(model, tmp_path, platform=platform, is_invariant=False, num_gpu_blocks_override=6)


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_with_a_drafter(tmp_path, method):
    sizes = {"hidden_size": heads.HIDDEN, "num_attention_heads": heads.HEADS}
    model = drafter = write_tiny_model(tmp_path / "target", "mistral", **sizes)
    if method == "eagle":
        drafter = heads.RandomHead("eagle").write(tmp_path / "head")
    speculation = {"method": method, "model": str(drafter), "num_speculative_tokens": 2}
    speculation |= {"adaptive": False}
    stats = check_tiers(model, tmp_path, speculation)
    if method == "draft_model":  # it is the target, so a miss would mean that its cache is wrong
        assert stats.num_accepted_tokens == stats.num_draft_tokens > 0


def test_a_draft_model_fills_in_blocks_that_were_saved_before_it_had_run(models):
    model = models("dense")
    speculation = {"model": str(model), "num_speculative_tokens": 2, "adaptive": False}
    with start(model, speculation, **HOST) as llm:
        for seed in (0, 1, 2, 0, 1, 2):
            ask(llm, prompt(seed))
        stats = llm.llm_engine.stats
    assert stats.num_restored_tokens and stats.num_accepted_tokens == stats.num_draft_tokens > 0


@pytest.mark.parametrize(
    ("option", "kind"),
    [
        pytest.param("tensor_parallel_size", "windowed", marks=pytest.mark.slow),
        ("pipeline_parallel_size", "lfm2"),
    ],
)
def test_every_rank_must_have_its_part(models, tmp_path, option, kind):
    options = {option: 2, "distributed_timeout_seconds": 120, "kv_store": tmp_path, **HOST}
    with start(models(kind), **options) as llm:
        _, computed = ask(llm, prompt(0))
        for seed in (1, 2):
            ask(llm, prompt(seed))
        assert ask(llm, prompt(0)) == (HIT, computed) and transfers(llm)["load"]
        assert llm.reset_prefix_cache()
        assert ask(llm, prompt(0)) == (HIT, computed) and transfers(llm)["read"]
        assert llm.reset_prefix_cache()
        entries(tmp_path)[-1].write_bytes(b"")  # one rank's part of the first block
        assert ask(llm, prompt(0))[1] == computed and transfers(llm)["failed_read"] == 1


@pytest.mark.parametrize("platform", ["cpu", CUDA])
@pytest.mark.parametrize("tier", ["ample", "small", "disk"])
def test_crowded_traffic_gives_the_same_tokens(models, tmp_path, tier, platform):
    """A block of this model is 16 KiB and a little, and the cache has 14."""
    tiers = {"ample": HOST, "small": {"kv_offloading_size": 2**-11}}
    tiers["disk"] = {"kv_offloading_size": 2**-13, "kv_store": tmp_path}
    prompts = [prompt(number % 4, 40 + number * 7 % 41) for number in range(24)]

    def run(**options):
        sizes = {"num_gpu_blocks_override": 14, "max_num_seqs": 4, "platform": platform}
        sizes |= {"deterministic": True}
        with start(models("dense"), **sizes | options) as llm:
            results = support.samples(support.generate(llm, SCORED, prompts))
            answers = [(one.token_ids, platform == "cpu" and one.logprobs) for one in results]
            return answers, llm.llm_engine.stats

    (expected, plain), (answers, stats) = run(), run(**tiers[tier])
    assert answers == expected and stats.num_restored_tokens
    assert stats.prefix_cache_hits > plain.prefix_cache_hits


def test_a_reset_empties_host_memory(models):
    with start(models("dense"), **HOST) as llm:
        ask(llm, prompt(0))
        assert llm.reset_prefix_cache() and ask(llm, prompt(0))[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_offloading_size": -1}, "kv_offloading_size"),
        ({"kv_offloading_size": 1e-6}, "needs at least"),
        ({"kv_offloading_size": 2**20}, "is free"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "extend the prefix cache"),
        ({"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, "kv_offloading_backend"),
        ({"kv_store_size": 1}, "needs kv_store"),
    ],
)
def test_bad_options_are_refused(models, options, message):
    with pytest.raises(ConfigError, match=message):
        start(models("dense"), **options)


def test_a_platform_that_cannot_copy_blocks_refuses(models, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "features", CpuPlatform.features - {Feature.OFFLOADING})
    with pytest.raises(ConfigError, match="'cpu' does not support offloading"):
        start(models("dense"), **HOST)
