"""The families with gates, sinks, shared keys or mixed heads, under the engine's other features."""

import json
import logging
import re

import pytest
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.lora.request import LoRARequest
from paceline.platforms.base import Feature
from paceline.platforms.cpu import CpuPlatform
from tests.models.test_families import write
from tests.models.test_lora import check_batch
from tests.speculation import support
from tests.support.adapters import write_adapter
from tests.support.parity import FAST_PLATFORMS, check, check_engine, generate, random_prompts

SHARED = "gemma4_text with shared windows"
KINDS = ["gemma4", SHARED, "ministral3", "muse_glimmer", "mimo_v2_flash"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {case: write(tmp_path_factory.mktemp("model"), case) for case in KINDS}


def logprobs(results):
    outputs = (result.outputs[0] for result in results)
    return [[{k: v.logprob for k, v in top.items()} for top in one.logprobs] for one in outputs]


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_tiny_chunks_prefix_hits_and_preemption(models, platform, case):
    """On the CPU, all give the same bits."""
    scenarios = "tiny chunks", "warm prefix cache", "preemption"
    runs = [logprobs(check_engine(models[case], platform, one)) for one in scenarios]
    assert platform == "cuda" or runs == [runs[0]] * 3


@pytest.mark.parametrize("case", KINDS)
def test_ngram_drafts_change_no_token(models, case):
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    options = {"platform": "cpu", "skip_tokenizer_init": True}
    with support.start(models[case], **options) as llm:
        plain = support.samples(support.generate(llm, params))
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with support.start(models[case], drafts | {"adaptive": False}, **options) as llm:
        drafted = support.samples(support.generate(llm, params))
        assert llm.llm_engine.stats.num_draft_tokens > 0
    assert [one.token_ids for one in drafted] == [one.token_ids for one in plain]


@pytest.mark.parametrize(
    "case", ["gemma4", SHARED, "muse_glimmer", "mimo_v2_flash", "qwen3_5_text"]
)
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_adapters_follow_the_order_of_a_projections_rows(tmp_path, platform, case):
    model = write(tmp_path / "base", case)
    modules = r"(self_attn\.._proj|self_attn\.gate_proj|per_layer_\w*(gate|projection))"
    targets = rf"model\.(language_model\.)?(layers\.\d+\.)?{modules}"
    path, merged = write_adapter(tmp_path, model, 1, target_modules=targets, lora_alpha=4)
    check_batch(model, {LoRARequest("a", 1, path): merged}, platform)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "option"),
    [
        ("gemma4", "pipeline_parallel_size"),
        ("muse_glimmer", "pipeline_parallel_size"),
        ("mimo_v2_flash", "pipeline_parallel_size"),
        (SHARED, "tensor_parallel_size"),
    ],
)
def test_two_ranks(models, case, option):
    check_engine(models[case], "cpu", "long chunks", **{option: 2}, max_num_seqs=4, cpu_threads=1)


@pytest.mark.parametrize("case", [SHARED, "ministral3", "muse_glimmer"])
def test_pytorchs_attention(models, case):
    check_engine(models[case], "cpu", "long chunks", attention_backend="TORCH_SDPA")


def test_published_tensors_that_a_text_model_has_no_use_for(models, tmp_path, caplog):
    """Layers that share a cache have key projections in the published files all the same."""
    tensors = load_file(models[SHARED] / "model.safetensors")
    spare = tensors["model.layers.0.self_attn.k_proj.weight"]
    tensors["model.layers.4.self_attn.k_proj.weight"] = spare.clone()
    tensors = {re.sub(r"^model\.", "model.language_model.", k): v for k, v in tensors.items()}
    for tower in ("vision_tower", "audio_tower", "embed_vision", "embed_audio"):
        tensors[f"model.{tower}.proj.weight"] = spare.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    text = json.loads((models[SHARED] / "config.json").read_text())
    del text["per_layer_config"], text["architectures"]
    config = {"model_type": "gemma4", "text_config": text | {"global_head_dim": 64}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with caplog.at_level(logging.WARNING, "paceline"):
        results = generate(tmp_path, "cpu", "plain", random_prompts(), language_model_only=True)
    assert "does not call for" not in caplog.text
    check(models[SHARED], results)


@pytest.fixture
def refusal(models, tmp_path):
    """The message for a model that has a config and no weights."""

    def refuse(case, **options):
        (tmp_path / "config.json").symlink_to(models[case] / "config.json")
        with pytest.raises((ConfigError, ModelLoadError)) as raised:
            LLM(str(tmp_path), platform="cpu", skip_tokenizer_init=True, **options)
        return str(raised.value)

    return refuse


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        (SHARED, "num_kv_shared_layers", 3),  # no full attention is left to share
        (SHARED, "num_kv_shared_layers", 9),
        (SHARED, "vocab_size_per_layer_input", 1000),
        (SHARED, "per_layer_config", {"2": {"sliding_window": 5}}),
        (SHARED, "use_bidirectional_attention", "all"),
        ("gemma4", "top_k_experts", 6),
        ("ministral3", "rope_parameters", {"llama_4_scaling_beta": "some"}),
        ("muse_glimmer", "attention_bias", True),
        ("muse_glimmer", "layer_rope_theta", [0]),
        ("mimo_v2_flash", "v_head_dim", 64),
        ("mimo_v2_flash", "add_full_attention_sink_bias", True),
    ],
)
def test_a_config_is_refused_by_its_field(refusal, case, field, value):
    named = next(iter(value)) if field == "rope_parameters" else field
    assert f"config.json, {named} is" in refusal(case, hf_overrides={field: value})


@pytest.mark.slow
def test_blocks_that_share_a_cache_refuse_pipeline_stages(refusal):
    message = refusal(SHARED, pipeline_parallel_size=2)
    assert "num_kv_shared_layers" in message and "pipeline_parallel_size must be 1" in message


def test_a_library_refuses_sinks(refusal):
    assert "has no sinks" in refusal("mimo_v2_flash", attention_backend="TORCH_SDPA")


@pytest.mark.parametrize("case", KINDS)
def test_a_platform_must_declare_extended_attention(refusal, monkeypatch, case):
    monkeypatch.setattr(CpuPlatform, "features", frozenset(Feature) - {Feature.EXTENDED_ATTENTION})
    assert "does not support extended attention" in refusal(case)
