"""Models with latent attention, dense and sparse, through the engine's features."""

import json

import pytest
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.config import EngineArgs, ModelConfig
from paceline.config.parallel import Place
from paceline.exceptions import ConfigError, ValidationError
from paceline.lora.request import LoRARequest
from paceline.models import find_model
from paceline.models.loading.shard import Shard
from paceline.platforms.base import Feature
from paceline.platforms.reference import ReferenceOps, ReferencePlatform
from paceline.structured_params import StructuredOutputsParams
from tests.models.test_families import CASES, write
from tests.models.test_hybrids import NGRAM
from tests.models.test_lora import OPTIONS, PROMPT, check_batch
from tests.models.test_quantized_families import check_parity
from tests.speculation.support import generate as run
from tests.speculation.support import num_accepted, samples, start, wait_for_masks
from tests.support import packers
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.parity import (
    CPU_TOLERANCE,
    FAST_PLATFORMS,
    check,
    check_engine,
    generate,
    random_prompts,
)
from tests.support.tokenizers import write_tiny_tokenizer

# With the cache's real sizes, which a GPU's kernels are tuned for.
WIDE = CASES["deepseek_v3"] | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 128}
WIDE |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "attention_bias": False, "hidden_size": 256}
WIDE |= {"intermediate_size": 128, "moe_intermediate_size": 64}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    class Models(dict):
        def __missing__(self, case):
            folder = tmp_path_factory.mktemp("latent")
            if case == "wide":
                self[case] = write_tiny_model(folder, "deepseek_v3", **WIDE)
            else:
                self[case] = write_tiny_tokenizer(write(folder, case))
            return self[case]

    return Models()


@pytest.mark.parametrize("scenario", ["plain", "warm prefix cache", "preemption"])
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("case", ["deepseek_v3", "deepseek_v32"])
def test_against_transformers(models, case, platform, scenario):
    options = {"dtype": "float32"} if "index_topk" in CASES[case] else {}
    check_engine(models[case], platform, scenario, **options)


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_sparse_attention_over_a_16_bit_cache(models, platform):
    """Rounding tips an indexer's near-ties: on the CPU, at 2 of 367 positions."""
    results = generate(models["deepseek_v32"], platform, "plain", random_prompts())
    check(models["deepseek_v32"], results, "cuda" if platform == "cuda" else None, share=0.99)


def test_sparse_results_on_the_cpu_do_not_depend_on_the_steps(models):
    def outputs(scenario, **options):
        results = generate(models["glm_moe_dsa"], "cpu", scenario, random_prompts(), **options)
        return [(one.token_ids, one.logprobs) for one in samples(results)]

    assert outputs("tiny chunks", cpu_threads=2) == outputs("plain", cpu_threads=1)


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_the_cache_takes_what_its_arithmetic_says(models, platform):
    options = {"skip_tokenizer_init": True, "num_gpu_blocks_override": 40, "max_num_seqs": 2}
    with LLM(models["wide"], platform=platform, **options) as llm:
        info = llm.llm_engine.info
    two_layers_in_16_bits = 2 * (512 + 64) * 2
    assert 1 <= info.kv_cache_bytes / (40 * info.block_size * two_layers_in_16_bits) < 1.01


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_block_fp8(models, tmp_path, platform, caplog):
    """The 576 rows of kv_a_proj_with_mqa end in half a block, as DeepSeek's do."""
    packed, plain = packers.write_quantized(models["wide"], tmp_path, packers.fp8([128, 128]))
    assert any("kv_b_proj.weight_scale" in name for name in load_file(packed / "model.safetensors"))
    check_parity(packed, plain, platform, caplog)


def test_moving_the_latents_gain_for_a_narrow_cache_changes_nothing(models, monkeypatch):
    monkeypatch.setattr(ReferenceOps, "cache_limit", 448.0)
    check_engine(models["deepseek_v3"], "reference", "plain", random_prompts()[1:], dtype="float32")


def test_quantizing_at_load_time_agrees_with_the_reference(models):
    ours, theirs = (
        generate(models["wide"], one, "plain", random_prompts()[1:2], quantization="fp8")[0]
        for one in ("cpu", "reference")
    )
    for token, a, b in zip(
        ours.prompt_token_ids, ours.prompt_logprobs, theirs.prompt_logprobs, strict=True
    ):
        assert a is None or abs(a[token].logprob - b[token].logprob) < CPU_TOLERANCE


@pytest.mark.gpu
def test_an_fp8_cache(models):
    """Small gains would put latents among FP8's subnormal numbers, if the cache held them.

    With the reference's cache rounded to FP8, the median error is 0.09, and 0.70 if it does.
    """
    source = models["wide"]
    tensors = load_file(source / "model.safetensors")
    for name, tensor in tensors.items():
        tensor.mul_(2**-9 if "kv_a_layernorm" in name else 2**9 if "kv_b_proj" in name else 1)
    (folder := source / "small gains").mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").symlink_to(source / "config.json")
    wide, narrow = (
        generate(folder, "cuda", "plain", random_prompts(), kv_cache_dtype=kind)[0]
        for kind in ("auto", "fp8")
    )
    ids, pairs = (
        wide.prompt_token_ids,
        zip(wide.prompt_logprobs, narrow.prompt_logprobs, strict=True),
    )
    errors = [abs(a[i].logprob - b[i].logprob) for i, (a, b) in zip(ids, pairs, strict=True) if a]
    assert 0 < sorted(errors)[len(errors) // 2] < 0.25


def test_kimi_k2_under_its_published_names(models, tmp_path):
    """Alone, and as the text tower of K2.5, whose other towers are left unread."""
    source = models["deepseek_v3"]
    text = json.loads((source / "config.json").read_text()) | {"model_type": "kimi_k2"}
    whole = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    tensors = load_file(source / "model.safetensors")
    for prefix, config in (("", text), ("language_model.", whole | {"text_config": text})):
        (folder := tmp_path / config["model_type"]).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(
            {prefix + name: one for name, one in tensors.items()}, folder / "model.safetensors"
        )
        check(source, generate(folder, "cpu", "plain", random_prompts()[1:]))


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_drafts_and_a_grammar_leave_the_output_as_it_is(models, platform, monkeypatch):
    wait_for_masks(monkeypatch)
    pattern = StructuredOutputsParams(regex="(ab|cd)+")
    params = SamplingParams(temperature=0, max_tokens=30, min_tokens=30, structured_outputs=pattern)
    outputs = []
    for drafts in ({"method": "none"}, NGRAM):
        with start(models["glm_moe_dsa"], drafts, platform=platform) as llm:
            outputs.append([one.text for one in samples(run(llm, params))])
            assert drafts is not NGRAM or num_accepted(llm) > 5
    assert outputs[0] == outputs[1] and set("".join(outputs[0])) <= set("abcd")


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_lora(tmp_path, platform):
    fields = CASES["deepseek_v3"] | {"first_k_dense_replace": 2}
    model = write_tiny_model(tmp_path / "base", "deepseek_v3", **fields)
    targets = r".*\.(q_[ab]_proj|kv_a_proj_with_mqa|o_proj|mlp\.down_proj)"
    path, merged = write_adapter(tmp_path, model, 1, target_modules=targets)
    check_batch(model, {LoRARequest("a", 1, path): merged}, platform)


def test_an_adapter_of_the_absorbed_projection_is_refused(models, tmp_path):
    path, _ = write_adapter(tmp_path, models["deepseek_v3"], 1, target_modules=["kv_b_proj"])
    with (
        LLM(models["deepseek_v3"], platform="cpu", **OPTIONS) as llm,
        pytest.raises(ValidationError, match=r"kv_b_proj.* cannot be applied.*Merge"),
    ):
        llm.generate([PROMPT], lora_request=LoRARequest("a", 1, path), use_tqdm=False)


def test_a_pipeline_stage_begins_with_an_indexer(models):
    pattern = {"num_hidden_layers": 7, "indexer_types": None, "mlp_layer_types": None}
    pattern |= {"index_topk_pattern": "FFSSSFS"}
    args = EngineArgs(str(models["glm_moe_dsa"]), hf_overrides=pattern)

    def blocks(stage, stages):
        shard = Shard(Place(rank=stage, num_stages=stages))
        return len(find_model(ModelConfig.load(args), args, shard).network.blocks)

    assert [blocks(stage, 2) for stage in range(2)] == [5, 2]
    with pytest.raises(ConfigError, match="only 3 runs of layers"):
        blocks(0, 4)


def test_what_cannot_run_it_refuses_by_name(models, monkeypatch):
    with pytest.raises(ConfigError, match="TORCH_SDPA does not support latent attention"):
        LLM(models["deepseek_v3"], platform="cpu", attention_backend="TORCH_SDPA")
    features = ReferencePlatform.features - {Feature.LATENT_ATTENTION}
    monkeypatch.setattr(ReferencePlatform, "features", features)
    with pytest.raises(ConfigError, match="'reference' does not support latent attention"):
        LLM(models["deepseek_v3"], platform="reference")
