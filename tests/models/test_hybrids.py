"""Models with recurrent layers, whose state must follow every turn that a sequence takes."""

import json
import random

import pytest

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.lora.request import LoRARequest
from tests.models.test_families import write
from tests.models.test_lora import check_batch
from tests.speculation.support import generate as run
from tests.speculation.support import make_masks_late, samples, start
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.parity import FAST_PLATFORMS, check, check_engine, generate, random_prompts
from tests.support.tokenizers import write_tiny_tokenizer

# One for each kind of recurrent layer, and then the other types.
KINDS = ["qwen3_5_text", "nemotron_h", "lfm2"]
HYBRIDS = [*KINDS, "qwen3_5_moe", "qwen3_next", "granitemoehybrid", "lfm2_moe"]
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
    "adaptive": False,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    class Models(dict):
        def __missing__(self, case):
            self[case] = write_tiny_tokenizer(write(tmp_path_factory.mktemp("hybrid"), case))
            return self[case]

    return Models()


@pytest.mark.parametrize("scenario", ["tiny chunks", "warm prefix cache", "preemption"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("case", HYBRIDS)
def test_against_transformers(models, case, platform, scenario):
    check_engine(models[case], platform, scenario)


@pytest.mark.parametrize("case", KINDS)
def test_results_on_the_cpu_do_not_depend_on_the_steps(models, case):
    def outputs(scenario, **options):
        results = generate(models[case], "cpu", scenario, random_prompts(), **options)
        return [(one.token_ids, one.logprobs) for one in samples(results)]

    expected = outputs("plain", cpu_threads=1)
    assert outputs("tiny chunks", cpu_threads=2) == expected
    assert outputs("warm prefix cache", enforce_eager=True) == expected
    assert outputs("preemption", speculative_config=NGRAM) == expected
    suffix = {"method": "suffix", "adaptive": False}
    assert outputs("warm prefix cache", speculative_config=suffix) == expected


@pytest.mark.parametrize("case", KINDS)
def test_late_masks_drafts_and_preemption_together(models, case, monkeypatch):
    rng = random.Random(0)
    patterns = ["[ab]{60}", "(abc|abd|x)+", None]  # few letters, so that lookups find drafts
    settings = {"max_tokens": 40, "logprobs": 1, "n": 2}
    params = [
        SamplingParams(structured_outputs=regex and {"regex": regex}, seed=seed, **settings)
        for seed, regex in enumerate(patterns * 3)
    ]
    stem = [rng.randrange(3, 200) for _ in range(50)]
    prompts = [stem[: rng.randint(1, 50)] for _ in params]
    with start(models[case], platform="cpu", enable_prefix_caching=False) as llm:
        expected = samples(run(llm, params, prompts))

    withdrawn = make_masks_late(monkeypatch, lambda: rng.random() >= 0.7)
    with start(models[case], NGRAM, platform="cpu", num_gpu_blocks_override=14) as llm:
        assert samples(run(llm, params, prompts)) == expected
        stats = llm.llm_engine.stats
    assert any(withdrawn) and stats.num_preemptions and stats.prefix_cache_hits
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens


@pytest.mark.parametrize("speculation", [None, NGRAM])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_a_conversation_recomputes_at_most_one_block_a_turn(models, platform, speculation):
    rng, history, turns = random.Random(0), [], []
    sizes = {"platform": platform, "max_model_len": 400}
    with start(models["qwen3_5_text"], speculation, **sizes) as llm:
        for _ in range(8):
            prompt = history + [rng.randrange(3, 9) for _ in range(rng.randint(1, 20))]
            params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=5)
            turns += run(llm, params, [prompt])
            assert len(history) - turns[-1].num_cached_tokens <= 16
            history = [*prompt, *turns[-1].outputs[0].token_ids]
    check(models["qwen3_5_text"], turns[-2:])


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("qwen3_5_text", "all-linear"),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        ("nemotron_h", ["in_proj", "q_proj"]),
        ("lfm2", "all-linear"),
    ],
)
def test_lora(models, tmp_path, case, targets):
    path, merged = write_adapter(tmp_path, models[case], 1, target_modules=targets)
    check_batch(models[case], {LoRARequest("one", 1, path): merged}, "cpu")


@pytest.mark.parametrize(
    ("case", "split"),
    [
        ("qwen3_next", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("lfm2", {"pipeline_parallel_size": 2, "speculative_config": NGRAM}),  # a layer of a kind
    ],
)
def test_split_over_two_ranks(models, case, split):
    options = {"cpu_threads": 1, "max_num_seqs": 4, "max_num_batched_tokens": 50}
    check_engine(models[case], "cpu", "warm prefix cache", **split, **options)


def test_a_model_with_no_attention(tmp_path):
    model = write_tiny_model(tmp_path, "lfm2", layer_types=["conv"] * 2)
    check_engine(model, "cpu", "warm prefix cache")


def test_states_share_the_memory_with_the_kv_cache_and_bound_the_running_sequences(models):
    def info(**options):
        options |= {"kv_cache_memory_bytes": 2**21, "max_model_len": 256}
        with LLM(models["qwen3_5_text"], **options) as llm:
            params = SamplingParams(max_tokens=3, n=2 * llm.llm_engine.info.max_num_seqs)
            [result] = llm.generate([[*range(3, 40)]], params, use_tqdm=False)
            assert len(result.outputs) == params.n
            return llm.llm_engine.info

    usual = info()
    assert 0.95 * 2**21 < usual.kv_cache_bytes <= 2**21
    assert usual.max_num_seqs == usual.num_state_blocks * 15 // 16 > 1
    assert info(enable_prefix_caching=False).max_num_seqs == usual.num_state_blocks
    assert info(max_num_seqs=usual.max_num_seqs + 3).max_num_seqs == usual.max_num_seqs + 3
    assert info(max_num_seqs=200).num_blocks * usual.block_size >= 256


def test_a_recurrent_draft_model_is_refused(models, tiny_llama):
    drafts = {"model": str(models["lfm2"]), "num_speculative_tokens": 2}
    with pytest.raises(ConfigError, match="has recurrent layers"):
        start(tiny_llama, drafts, skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        ("qwen3_5_text", "linear_num_key_heads", 4),
        ("qwen3_5_text", "layer_types", ["linear_attention", "sliding_attention"]),
        ("qwen3_5_text", "layer_types", ["linear_attention"]),
        ("qwen3_5_text", "attn_output_gate", False),
        ("nemotron_h", "n_groups", 5),
        ("nemotron_h", "time_step_limit", [0.1]),
        ("nemotron_h", "mamba_hidden_act", "relu"),
        ("granitemoehybrid", "mamba_d_head", 7),
        ("lfm2", "conv_L_cache", 0),
    ],
)
def test_a_bad_config_is_refused_by_its_field_before_weights_load(
    models, tmp_path, case, field, value
):
    config = json.loads((models[case] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(ModelLoadError, match=f"config.json, {field} is"):
        LLM(tmp_path, skip_tokenizer_init=True)
