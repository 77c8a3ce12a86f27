"""`cpu_bfloat16_dot` is as exact as transformers in bfloat16, or else is refused."""

import pytest

from paceline import LLM
from paceline.exceptions import ConfigError
from paceline.platforms.cpu.kernels import Kernels
from tests.support.models import write_tiny_model
from tests.support.parity import check, generate, random_prompts


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "mixtral"])
def test_it_matches_transformers(tmp_path, family):
    if not Kernels().has_bfloat16_dot:
        pytest.skip("needs AVX-512 BF16")
    # A token takes all eight experts. A tipped choice would raise the limit to several nats.
    experts = {"num_experts_per_tok": 8} if family == "mixtral" else {}
    model = write_tiny_model(tmp_path, family, **experts)
    rounded, exact = (
        generate(model, "cpu", "long chunks", random_prompts(), cpu_bfloat16_dot=choice)
        for choice in (True, False)
    )
    check(model, rounded, bfloat16_on="cpu")
    assert rounded[0].prompt_logprobs != exact[0].prompt_logprobs


def test_other_weights_are_refused(tiny_llama):
    with pytest.raises(ConfigError, match=r"cpu_bfloat16_dot needs bfloat16.*are float32"):
        LLM(tiny_llama, skip_tokenizer_init=True, dtype="float32", cpu_bfloat16_dot=True)
