"""Families that are not built in, through transformers."""

import json
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM
from paceline.exceptions import ConfigError, ModelLoadError
from tests.support.models import write_tiny_model
from tests.support.parity import (
    FAST_PLATFORMS,
    PLATFORMS,
    check,
    check_engine,
    generate,
    random_prompts,
)

CASES = {
    "cohere": {"logit_scale": 0.5},  # parallel blocks, interleaved rotation, scaled logits
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "starcoder2": {"sliding_window": 24},
    "gemma2": {"head_dim": 64, "sliding_window": 24, "attn_logit_softcapping": 2.0},
    "afmoe": {
        "num_experts": 4,
        "moe_intermediate_size": 40,
        "num_experts_per_tok": 2,
        "head_dim": 32,
        "sliding_window": 24,
        "global_attn_every_n_layers": 2,
    },
}
# As in E2B: an embedding for each layer, layers that share keys, and wider heads in full attention.
GEMMA_4 = {
    "vocab_size": 1003,
    "vocab_size_per_layer_input": 1003,
    "hidden_size_per_layer_input": 16,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + index / 20 for index in range(16)],
    "long_factor": [1.0 + index for index in range(16)],
}
REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def start(folder, **options):
    return LLM(str(folder), skip_tokenizer_init=True, num_gpu_blocks_override=64, **options)


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_parity(tmp_path, platform, family):
    write_tiny_model(tmp_path, family, **CASES[family])
    impl = "transformers" if family == "gemma2" else "auto"
    check_engine(tmp_path, platform, "long chunks", model_impl=impl, dtype="float32")


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_gemma_4(tmp_path, platform):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model("gemma4", text_config=GEMMA_4)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    check_engine(tmp_path, platform, "long chunks", dtype="float32")


def test_a_long_longrope_request_leaves_its_neighbours_alone(tmp_path):
    def write(name, original):
        fields = {"rope_parameters": LONGROPE | {"attention_factor": 1.1}}
        fields["original_max_position_embeddings"] = original
        return write_tiny_model(tmp_path / name, "phi3", **fields)

    # Only the first prompt passes 64 positions. In the reference, every sequence passes 2.
    options = {"model_impl": "transformers", "dtype": "float32"}
    model, always_long = write("model", 64), write("always long", 2)
    check(always_long, generate(model, "cpu", "long chunks", random_prompts(), **options))
    check(model, generate(model, "cpu", "plain", [[5, 6, 7]], max_model_len=64, **options))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bart", {"decoder_layers": 2, "decoder_ffn_dim": 64, "decoder_attention_heads": 6}),
        ("blenderbot", {"decoder_layers": 2, "decoder_ffn_dim": 64, "decoder_attention_heads": 6}),
        ("cohere", {"sliding_window": 24}),  # a key that this family's own masks ignore
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_network_that_differs_from_its_plain_pass_is_refused(tmp_path, family, fields, dtype):
    with pytest.raises(ModelLoadError, match="off those of a plain forward pass"):
        start(write_tiny_model(tmp_path, family, **fields), dtype=dtype, generation_config="vllm")


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_bfloat16_with_preemption(tmp_path, platform):
    write_tiny_model(tmp_path, "gpt_neox")
    results = generate(tmp_path, platform, "preemption with a prefix cache", random_prompts())
    check(tmp_path, results, bfloat16_on=platform)


def test_the_cache_is_sized_by_a_profile_run_and_weights_can_be_dummies(tmp_path):
    (write_tiny_model(tmp_path, "gpt_neox") / "model.safetensors").unlink()
    with LLM(str(tmp_path), skip_tokenizer_init=True, load_format="dummy") as llm:
        [result] = llm.generate({"prompt_token_ids": [3, 4]}, use_tqdm=False)
    assert result.outputs[0].finish_reason in ("length", "stop")


def test_a_models_own_code_runs_only_when_trusted(tmp_path, tiny_llama, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    folder, marker = write_tiny_model(tmp_path / "own", "llama"), tmp_path / "ran"
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    fields = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(ModelLoadError, match="set trust_remote_code"):
        start(folder)
    assert not marker.exists()
    options = {"trust_remote_code": True, "dtype": "float32"}
    check(tiny_llama, generate(folder, "cpu", "plain", random_prompts(), **options))
    assert marker.exists()


def test_no_kernel_is_fetched_from_the_hub(tiny_llama, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")  # as it is when unset
    with (
        mock.patch("transformers.modeling_utils.kernelize") as kernelize,
        LLM(tiny_llama, model_impl="transformers", platform="cpu", skip_tokenizer_init=True),
    ):
        kernelize.assert_not_called()


@pytest.mark.parametrize("replacement", [None, torch.ones(3)])
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, replacement):
    path = write_tiny_model(tmp_path, "cohere") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    del tensors["model.norm.weight"]
    save_file(tensors | ({} if replacement is None else {"model.norm.weight": replacement}), path)
    with pytest.raises(ModelLoadError, match=r"model\.norm\.weight"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("bloom", {}, "attention"),
        ("mpt", {"d_model": 192}, "attention"),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 32}, "attention sinks"),
    ],
)
def test_attention_that_is_not_ordinary_is_refused(tmp_path, family, fields, message):
    with pytest.raises(ModelLoadError, match=f"unsupported architecture.*{family}.*{message}"):
        start(write_tiny_model(tmp_path, family, **fields), model_impl="transformers")


def test_what_stands_in_the_way_is_named(tmp_path, monkeypatch):
    write_tiny_model(tmp_path, "gpt_neox")
    with pytest.raises(ModelLoadError, match=r"GPTNeoXForCausalLM.*use one of these.*Llama"):
        start(tmp_path, model_impl="vllm")
    with pytest.raises(ConfigError, match="quantization is not supported"):
        start(tmp_path, quantization="int8")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelLoadError, match=r"pip install '\.\[transformers\]'"):
        start(tmp_path)
