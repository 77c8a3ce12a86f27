"""A token's logprobs have the same bits however the engine comes to compute them."""

import random

import pytest

from paceline import LLM, SamplingParams
from paceline.platforms.cpu.kernels import Kernels
from tests.models.test_families import CASES
from tests.support.models import write_tiny_model

RNG = random.Random(0)
PROMPT = [RNG.randrange(1000) for _ in range(250)]  # its output crosses into a second chunk of keys
OTHERS = [[RNG.randrange(1000) for _ in range(length)] for length in (1, 3, 9, 40, 77, 130, 300)]
PARAMS = SamplingParams(
    seed=1, top_p=0.9, max_tokens=20, ignore_eos=True, logprobs=3, prompt_logprobs=3
)

EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 96}
CAPPED = {"head_dim": 64, "sliding_window": 9, "attn_logit_softcapping": 2.0}
ROUNDED = {"cpu_bfloat16_dot": True}
# The family, the engine's options, and the config's values.
MODELS = {
    "llama": ("llama", {}, {}),
    "qwen3 in int8": ("qwen3", {"quantization": "int8"}, {"intermediate_size": 320}),
    "gemma2 in fp8": ("gemma2", {"quantization": "fp8"}, CAPPED),
    "gpt2": ("gpt2", {}, {}),
    "experts": ("granitemoe", {}, EXPERTS),
    "experts by the bfloat16 dot": ("granitemoe", ROUNDED, EXPERTS),
    "experts with biases": ("gpt_oss", {}, CASES["gpt_oss"]),
    "grouped and shared experts": ("glm4_moe", {}, CASES["glm4_moe"]),
    "latent attention": ("deepseek_v3", {}, CASES["deepseek_v3"]),
    "experts in int4": ("mixtral", {"quantization": "int4"}, EXPERTS),
}


def run(model, prompts, **options):
    """The last prompt's token ids and logprobs, with those of its output."""
    with LLM(**model, platform="cpu", skip_tokenizer_init=True, **options) as llm:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        result = llm.generate(requests, PARAMS, use_tqdm=False)[-1]
    output = result.outputs[0]
    scores = [*result.prompt_logprobs[1:], *output.logprobs]
    logprobs = [{token: entry.logprob for token, entry in top.items()} for top in scores]
    return [*result.prompt_token_ids, *output.token_ids], logprobs


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    """The options that load it."""
    family, options, fields = MODELS[request.param]
    if options is ROUNDED and not Kernels().has_bfloat16_dot:
        pytest.skip("needs AVX-512 BF16")
    folder = write_tiny_model(tmp_path_factory.mktemp(family), family, **fields)
    return {"model": folder, **options}


@pytest.fixture(scope="module")
def alone(model):
    return run(model, [PROMPT], cpu_threads=1)


@pytest.mark.parametrize(
    ("others", "options"),
    [
        ([], {"cpu_threads": 5}),
        ([], {"max_num_batched_tokens": 1, "max_num_seqs": 1, "enforce_eager": True}),
        (OTHERS, {"cpu_threads": 2, "block_size": 64}),
        (OTHERS, {"cpu_threads": 3, "max_num_batched_tokens": 13, "max_num_seqs": 8}),
        ([[7]] * 70, {"max_num_seqs": 80}),
    ],
    ids=["threads", "a token at a time", "a batch", "chunks in a batch", "beyond the graphs"],
)
def test_nothing_else_in_a_step_matters(model, alone, others, options):
    assert run(model, [*others, PROMPT], **options) == alone


def test_decoded_tokens_score_the_same_inside_a_prefill(model, alone):
    token_ids, logprobs = alone
    assert run(model, [token_ids])[1][: len(logprobs)] == logprobs
