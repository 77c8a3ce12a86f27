"""Choosing a platform, and what is refused before any weights are read."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from paceline import LLM, EngineArgs
from paceline.exceptions import ConfigError
from paceline.platforms import Feature
from paceline.platforms.cpu import CpuPlatform
from paceline.sampling.custom import LogitsProcessor


@pytest.fixture
def refusal(tiny_llama, tmp_path):
    """The folder has no weights, so any later complaint would be about that."""
    shutil.copy(tiny_llama / "config.json", tmp_path)

    def refusal(**options):
        with pytest.raises(ConfigError) as error:
            LLM(str(tmp_path), skip_tokenizer_init=True, **{"platform": "cpu", **options})
        return str(error.value)

    return refusal


@pytest.mark.parametrize(
    ("backend", "problem"),
    [
        ("FLASH_ATTN", "FLASH_ATTN belongs to platform 'cuda'"),
        ("triton_attn", "TRITON_ATTN belongs to platform 'cuda' and 'rocm'"),
        ("ROCM_AITER_FA", "ROCM_AITER_FA belongs to platform 'rocm'"),
        ("FLASHY", "FLASHY is unknown"),
    ],
)
def test_another_platforms_backend(refusal, backend, problem):
    choices = "On platform 'cpu', choose from: CPU_ATTN, SDPA_PREFILL, TORCH_SDPA."
    expected = f"attention_backend {problem}. {choices}"
    assert refusal(attention_backend=backend) == expected
    assert refusal(attention_config={"backend": backend}) == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_cache_dtype": "fp8"}, "fp8 is not supported on platform 'cpu'. Choose from: auto."),
        ({"block_size": 8}, "Choose from: 16, 32, 64, 128, 256."),
        ({"platform": "reference", "deterministic": True}, "does not support deterministic"),
        (
            {"attention_backend": "TORCH_SDPA", "deterministic": True},
            "TORCH_SDPA does not support deterministic results. Choose from: CPU_ATTN.",
        ),
        (
            {
                "cudagraph_capture_sizes": [1],
                "compilation_config": {"cudagraph_capture_sizes": [2]},
            },
            "differs from the one in compilation_config",
        ),
        ({"compilation_config": {"cudagraph_mode": "FUL"}}, "must be one of NONE, PIECEWISE"),
        ({"compilation_config": {"cudagraph_mode": True}}, "must be one of NONE, PIECEWISE"),
        ({"cudagraph_capture_sizes": [0]}, "must be a positive integer"),
    ],
)
def test_unsupported_options(refusal, options, words):
    assert words in refusal(**options)


def test_a_layer_that_the_backend_cannot_run(refusal):
    gemma = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "head_dim": 32}
    gemma |= {"attn_logit_softcapping": 50, "hidden_act": "gelu_pytorch_tanh"}
    assert "cannot cap scores" in refusal(attention_backend="TORCH_SDPA", hf_overrides=gemma)


def test_undeclared_types(refusal, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "dtypes", ("float32",))
    monkeypatch.setattr(CpuPlatform, "weight_kinds", ())
    assert refusal(dtype="half").endswith("on platform 'cpu'. Choose from: float32.")
    assert refusal(quantization="int8").endswith("on platform 'cpu'. Leave it out.")


MIXTRAL = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
ASKS_FOR = {
    Feature.SPECULATION: {"spec_method": "ngram", "spec_tokens": 2},
    Feature.LORA: {"enable_lora": True},
    Feature.POOLING: {"runner": "pooling"},
    Feature.EXPERTS: {"hf_overrides": MIXTRAL | {"num_local_experts": 4, "num_experts_per_tok": 2}},
    Feature.TRANSFORMERS: {"model_impl": "transformers"},
    Feature.LOGITS_PROCESSORS: {"logits_processors": [LogitsProcessor]},
    Feature.DETERMINISTIC: {"deterministic": True},
}


@pytest.mark.parametrize("feature", ASKS_FOR)
def test_an_undeclared_feature(refusal, monkeypatch, feature):
    monkeypatch.setattr(CpuPlatform, "features", frozenset(Feature) - {feature})
    denial, _, offer = refusal(**ASKS_FOR[feature]).partition(". ")
    assert denial == f"Platform 'cpu' does not support {feature.value}"
    assert [other for other in Feature if other.value not in offer] == [feature]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("platform", "words"),
    [("cuda", "no CUDA device"), ("rocm", "no AMD GPU"), ("ascend", "Install CANN and torch_npu")],
)
def test_absent_hardware(refusal, platform, words):
    assert words in refusal(platform=platform)


@pytest.mark.parametrize(("text", "expected"), [("1", True), ("0", False), ("", False)])
def test_vllms_variable_for_determinism(monkeypatch, text, expected):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", text)
    assert EngineArgs("m").deterministic is expected


OPTIONAL = ["triton", "jax", "jaxlib", "ray", "transformers", "torch_npu", "flash_attn", "aiter"]
OPTIONAL += ["llguidance", "xgrammar", "outlines_core", "lmformatenforcer"]
BARE_PROGRAM = """
import asyncio, json, sys
from paceline import LLM, AsyncLLM, EngineArgs, SamplingParams

options = dict(model=sys.argv[1], platform="cpu", skip_tokenizer_init=True, cpu_threads=1)
prompt = {"prompt_token_ids": [5, 6, 7]}
params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)

async def in_a_child():
    engine = AsyncLLM.from_engine_args(EngineArgs(**options))
    try:
        return [result async for result in engine.generate(prompt, params, "a")][-1]
    finally:
        engine.shutdown()

results = LLM(**options).generate(prompt, params, use_tqdm=False)[0], asyncio.run(in_a_child())
print(json.dumps([list(result.outputs[0].token_ids) for result in results]))
"""


def test_the_engine_needs_no_optional_library(tiny_llama, tmp_path, pytestconfig):
    """Each is shadowed on the path, so that child processes lack it too."""
    for name in OPTIONAL:
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('no {name} here')")
    path = os.pathsep.join(map(str, (tmp_path, pytestconfig.rootpath / "src")))
    command = [sys.executable, "-c", BARE_PROGRAM, tiny_llama]
    here, there = json.loads(
        subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})
    )
    assert len(here) == 4 and here == there
