"""DFlash and DSpark heads: their logits beside transformers', on each kind of target."""

import asyncio
import itertools
import shutil
from signal import SIGKILL

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import EngineArgs, SamplingParams
from paceline.config.drafter import MAX_STEP_DRAFTS, read_speculation
from paceline.config.parallel import Place
from paceline.engine.scheduler import Scheduler
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.models.drafters.dflash import BlockHead
from paceline.speculation.pacing import Pacer
from paceline.worker.worker import Worker
from tests.models.test_families import CASES
from tests.operations import support as operations
from tests.operations.test_faults import DECODE, disturbed, was_midway
from tests.speculation import heads
from tests.speculation.block_heads import BLOCK_SIZE, FULL, MASK, SLIDING, WINDOW, RandomBlockHead
from tests.speculation.support import (
    generate,
    num_accepted,
    prompts,
    start,
    start_with_edited_drafter,
)
from tests.speculation.test_drafters import TIGHT, Spy
from tests.speculation.test_same_output import (
    SETTINGS,
    assert_close,
    assert_same,
    check_over_two_ranks,
    run_all,
)
from tests.support.models import load_in_transformers, write_tiny_model
from tests.support.parity import FAST_PLATFORMS

MIXED = {"kinds": [SLIDING, FULL, SLIDING], "causal": [SLIDING]}
REDUCED = {"draft_vocab_size": heads.DRAFT_VOCAB}
# Each has a head, its layout, and changes to its config.json.
HEADS = {
    "dflash": (RandomBlockHead("dflash", taps=[2, 4, heads.LAYERS], **MIXED), "original", {}),
    "dflash with use_swa": (
        RandomBlockHead("dflash", kinds=[SLIDING] * 2),
        "original",
        {"layer_types": None, "sliding_window": 99, "use_swa": True, "swa_window_size": WINDOW},
    ),
    "dflash from speculators": (
        RandomBlockHead("dflash", taps=[0, 5], **MIXED, **REDUCED),
        "speculators",
        {},
    ),
    "dspark": (RandomBlockHead("dspark"), "original", {}),
    "dspark from speculators": (
        RandomBlockHead("dspark", kinds=[FULL, SLIDING], anchor_drafts=False, **REDUCED),
        "speculators",
        {},
    ),
}
SIZES = {"hidden_size": heads.HIDDEN, "num_attention_heads": heads.HEADS}
TARGETS = {
    "recurrent": ("qwen3_5_text", CASES["qwen3_5_text"]),
    "sliding": (
        "gemma3_text",
        {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING] * 4,
            "sliding_window": 17,
            "head_dim": heads.HEAD_DIM,
            "num_key_value_heads": heads.KV_HEADS,
        },
    ),
}


def check_logits(head, target, proposals):
    network = load_in_transformers(target, dtype=torch.float32)
    for token_ids, drafts, logits in proposals:
        expected = head.logits(network, token_ids, drafts)
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


def vary_the_length(monkeypatch):
    """With pauses, in which the head must still keep up with the context."""
    lengths = itertools.cycle([0, 0, 0, 3, 3, 3, 1, 0, 2, 3, 3])
    monkeypatch.setattr(Pacer, "length", lambda *_: next(lengths))


@pytest.mark.parametrize(
    ("platform", "name"),
    [
        *(("cpu", name) for name in HEADS),
        ("reference", "dspark from speculators"),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in HEADS),
    ],
)
def test_a_head_matches_transformers(target, platform, name, tmp_path, monkeypatch, caplog):
    head, layout, fields = HEADS[name]
    vary_the_length(monkeypatch)
    config = {"model": head.write(tmp_path, layout, **fields)}
    with start(target, config, platform=platform, **TIGHT) as llm:
        proposals = Spy(monkeypatch, BlockHead, "spread").watch(llm)
    assert "does not call for" not in caplog.text
    assert {len(drafts) for _, drafts, _ in proposals} == {1, 2, 3}
    check_logits(head, target, proposals[::2])


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("kind", TARGETS)
def test_on_a_target_that_forgets(kind, platform, tmp_path, monkeypatch):
    """The head needs all of the context, though its target keeps only a state or a window."""
    family, fields = TARGETS[kind]
    model = write_tiny_model(tmp_path / "target", family, dtype=torch.float32, **fields | SIZES)
    head = RandomBlockHead("dspark", **REDUCED)
    config = {"model": head.write(tmp_path / "head"), "adaptive": False}
    options = {"platform": platform, "skip_tokenizer_init": True, **TIGHT}
    params = SamplingParams(temperature=2.0, seed=0, max_tokens=20, ignore_eos=True, logprobs=2)

    def two_turns(llm):
        results = generate(llm, params) + generate(llm, params, prompts()[:1])
        [last] = generate(llm, params, [[*prompts()[0], *results[-1].outputs[0].token_ids, 11]])
        assert last.num_cached_tokens >= 32
        return [*results, last]

    with start(model, **options) as llm:
        expected = two_turns(llm)
    spy = Spy(monkeypatch, BlockHead, "spread")
    with start(model, config, **options) as llm:
        spy.patch()
        results, groups = two_turns(llm), llm.llm_engine.info.cache_groups
        assert num_accepted(llm) > 5
    assert groups[-1].window == fields.get("sliding_window")
    check_logits(head, model, spy.proposals[::3])
    if platform == "cpu":
        assert_same(results, expected)
    else:
        assert_close(results, expected, tolerance=0.005, least_whole=0.8)


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("method", ["dflash", "dspark"])
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 5}], ids=str)
def test_drafts_are_drawn_with_their_request_s_settings(
    target, speculations, method, platform, settings, monkeypatch
):
    spy = Spy(monkeypatch, BlockHead, "spread")
    with start(target, speculations[method], platform=platform) as llm:
        spy.patch()
        generate(llm, [SamplingParams(**settings, seed=n, max_tokens=6 + n) for n in range(4)])
    ranks = [
        int((line > line[draft]).sum())
        for _, drafts, logits in spy.proposals
        for draft, line in zip(drafts, logits, strict=True)
    ]
    assert set(ranks) == set(range(settings.get("top_k", 1)))


@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_where_noise_decides_every_draft_holds(target, speculations, method, tmp_path):
    """All logits are zero, so a draft holds only if it has the noise of its own position."""
    model, head = shutil.copytree(target, tmp_path / "target"), RandomBlockHead(method)
    tensors = load_file(target / "model.safetensors")
    tensors["model.norm.weight"].zero_()
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    for name in head.tensors.keys() & {"norm.weight", "markov_head.markov_w2.weight"}:
        head.tensors[name].zero_()
    config = speculations[method] | {"model": head.write(tmp_path / "head")}
    with start(model, config, platform="cpu") as llm:
        generate(llm, [SamplingParams(seed=n, max_tokens=41, ignore_eos=True) for n in range(4)])
        stats = llm.llm_engine.stats
    assert stats.num_accepted_tokens == stats.num_draft_tokens == 4 * 30


def test_split_and_quantized_targets(target, speculations):
    config = speculations["dflash"]
    assert check_over_two_ranks(target, config, SETTINGS[2:3]) > 10
    results = []
    for drafter in (None, config):
        with start(target, drafter, platform="cpu", quantization="int8") as llm:
            results.append(run_all(llm, SETTINGS[2:3]))
            assert (num_accepted(llm) > 10) == (drafter is not None)
    assert_same(*results)


@pytest.mark.slow
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("method", ["dflash", "dspark"])
def test_a_restart_changes_no_stream(target, speculations, platform, method):
    options = {"platform": platform, "dtype": "float32", "speculative_config": speculations[method]}
    requests = DECODE if platform == "cpu" else DECODE[1:]  # a GPU's logprobs depend on the step
    with operations.start(str(target), **options) as engine:
        heard = asyncio.run(disturbed(engine, requests, SIGKILL, step=12))
        assert all(map(was_midway, heard)) and engine.stats.num_accepted_tokens > 0


def test_a_crowd_that_starts_at_once_gets_only_the_drafts_that_a_step_checks(
    target, speculations, monkeypatch
):
    totals, record = [], Scheduler.record

    def count(scheduler, step, result):
        totals.append(sum(step.plan.proposals))
        return record(scheduler, step, result)

    monkeypatch.setattr(Scheduler, "record", count)
    config = speculations["dflash"] | {"num_speculative_tokens": 15}
    sizes = {"max_num_seqs": 48, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 200}
    with start(target, config, **sizes) as llm:
        generate(llm, SamplingParams(max_tokens=18), [[5 + n] * 17 for n in range(48)])
    assert max(totals) == MAX_STEP_DRAFTS


def read(folder, **options):
    return read_speculation(EngineArgs("unused", spec_model=folder, **options))


def test_the_method_and_the_length_come_from_the_head(tmp_path):
    for number, (head, layout, fields) in enumerate(HEADS.values()):
        found = read(head.write(tmp_path / str(number), layout, **fields))
        assert found.method == head.method
        assert found.max_length == BLOCK_SIZE - (not head.anchor_drafts)
    with pytest.raises(ConfigError, match=r"is 'dspark', but .* is a head for 'dflash'"):
        read(str(tmp_path / "0"), spec_method="dspark")


@pytest.mark.parametrize(
    ("method", "fields", "complaint"),
    [
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "architecture: DFlash2DraftModel"),
        ("dflash", {"model_type": "laguna"}, "model_type 'laguna'.*with Qwen3's layers"),
        ("dflash", {"dflash_config": {"conv_kernel_size": 2}}, "has conv_kernel_size = 2"),
        ("dflash", {"is_neox_style": False}, "has is_neox_style = False"),
        ("dflash", {"dflash_config": {"mask_token_id": MASK}}, "target_layer_ids is missing"),
        ("dflash", {"dflash_config": {"target_layer_ids": [1]}}, "mask_token_id is missing"),
        ("dflash", {"layer_types": [FULL]}, "layer_types is .* must be a list of 2"),
        ("dflash", {"block_size": 1}, "block_size is 1"),
        ("dspark", {"speculators_model_type": "dflash2"}, "speculators_model_type is 'dflash2'"),
        ("dspark", {"markov_head_type": "rnn"}, "has markov_head_type = 'rnn'"),
        ("dspark", {"mask_token_id": heads.VOCAB}, "mask_token_id is 1003, but must be below"),
    ],
)
def test_other_variants_are_refused_before_any_weights_are_read(
    target, speculations, tmp_path, method, fields, complaint
):
    with pytest.raises(ModelLoadError, match=complaint):
        start_with_edited_drafter(target, speculations[method], fields, tmp_path)


def test_a_pipeline_is_refused(target, speculations):
    args = EngineArgs(str(target), speculative_config=speculations["dflash"])
    with pytest.raises(ConfigError, match="dflash reads layers on other pipeline stages"):
        Worker(args, Place(num_stages=2))


def test_a_mask_with_an_embedding_of_its_own_is_refused(speculations, tmp_path):
    shutil.copy(f"{speculations['dflash']['model']}/config.json", tmp_path)
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(ModelLoadError, match=r"has a mask_embedding\.pt"):
        read(str(tmp_path))
