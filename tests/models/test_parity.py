"""Logprobs against transformers in float32, however the engine comes to compute them."""

import random

import pytest
import torch

from paceline import LLM, SamplingParams
from tests.support.models import SMOLLM, write_tiny_model
from tests.support.parity import (
    NUM_OUTPUTS,
    PLATFORMS,
    SCENARIOS,
    check,
    check_engine,
    generate,
    real_prompts,
)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_random_weights(request, platform, family, scenario):
    model = request.getfixturevalue(f"tiny_{family}")
    check_engine(model, platform, scenario)


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "long chunks"])
def test_real_model_on_the_cpu(scenario):
    check_engine(SMOLLM, "cpu", scenario, real_prompts())


@pytest.mark.parametrize("model", ["openai-community/gpt2", "ibm-granite/granite-4.0-350m"])
def test_other_real_models_on_the_cpu(model):
    check_engine(model, "cpu", "long chunks", real_prompts(model), model_impl="paceline")


@pytest.mark.slow
def test_a_real_mixture_of_experts_on_the_cpu():
    """Experts' scores come within 1e-4 of a tie, which any 16-bit cache can tip the other way."""
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompts = real_prompts(model)
    check_engine(model, "cpu", "long chunks", prompts, dtype="float32")
    check(model, generate(model, "cpu", "long chunks", prompts), share=0.75)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_biases_other_types_and_shards(tmp_path, platform, dtype):
    options = {"attention_bias": True, "mlp_bias": True, "max_shard_size": "300KB"}
    write_tiny_model(tmp_path, "llama", dtype=dtype, **options)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    check_engine(tmp_path, platform, "plain")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "hidden", "inner", "heads"), [("qwen3", 1024, 3072, 16), ("llama", 4096, 14336, 32)]
)
@pytest.mark.parametrize("num_short", [70, 200])
def test_full_width_layers_and_long_prompts_with_default_options(
    tmp_path, family, hidden, inner, heads, num_short
):
    """The widths that the benchmark times, so that the same kernels and tiles run."""
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
    write_tiny_model(tmp_path, family, **sizes)
    rng = random.Random(0)
    lengths = [1500, *(rng.randrange(1, 40) for _ in range(num_short))]
    prompts = [{"prompt_token_ids": [rng.randrange(1000) for _ in range(n)]} for n in lengths]
    params = SamplingParams(seed=1, max_tokens=NUM_OUTPUTS, ignore_eos=True, logprobs=5)
    options = {"kv_cache_memory_bytes": 2**28, "enable_prefix_caching": False}
    with LLM(str(tmp_path), skip_tokenizer_init=True, **options) as llm:
        for count in (1, 3, 20, 71):
            check(tmp_path, llm.generate(prompts[:count], params, use_tqdm=False)[:4], "cuda")
