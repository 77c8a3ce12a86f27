"""Logprobs against transformers in float32, however the engine comes to compute them."""

import random

import pytest
import torch

from paceline import LLM, SamplingParams
from tests.support.models import SMOLLM, logits_of, write_tiny_model

CPU_TOLERANCE = 0.02
NUM_OUTPUTS = 24

# Options, and what must be seen to have happened.
SCENARIOS = {
    "plain": {},
    "tiny chunks": {"max_num_batched_tokens": 7},
    "warm prefix cache": {},
    "preemption": {"num_gpu_blocks_override": 13, "enable_prefix_caching": False},
    "preemption with a prefix cache": {"num_gpu_blocks_override": 11},
}
PLATFORMS = ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_prompts():
    rng = random.Random(0)
    shared = [rng.randrange(1000) for _ in range(35)]
    return [[*shared, *(rng.randrange(1000) for _ in range(n))] for n in (100, 1, 29)] + [[5]]


def real_prompts():
    from transformers import AutoTokenizer

    opening = (
        "The lighthouse keeper climbed the spiral stairs every evening, counting each of the one "
        "hundred and twelve steps, and wrote the weather in a green notebook that he kept dry. "
    )
    endings = ["def fibonacci(n):\n    if n < 2:", "Then", "Última página: 雨が降った, and so " * 3]
    return AutoTokenizer.from_pretrained(SMOLLM)([*(opening + e for e in endings), "Hi"]).input_ids


def generate(model, platform, scenario, prompts, **options):
    options = {"block_size": 16, "max_model_len": 176, **SCENARIOS[scenario], **options}
    options.setdefault("num_gpu_blocks_override", 64)
    warm = scenario == "warm prefix cache"
    params = SamplingParams(
        temperature=0.8,
        seed=1,
        max_tokens=NUM_OUTPUTS,
        ignore_eos=True,
        logprobs=5,
        prompt_logprobs=None if "prefix cache" in scenario else 5,
    )
    requests = [{"prompt_token_ids": ids} for ids in prompts]
    with LLM(str(model), platform=platform, skip_tokenizer_init=True, **options) as llm:
        assert llm.llm_engine.info.platform == platform
        for _ in range(1 + warm):
            results = llm.generate(requests, params, use_tqdm=False)
        if warm:
            assert [r.num_cached_tokens for r in results] == [(len(p) - 1) & -16 for p in prompts]
        if "preemption" in scenario:
            assert llm.llm_engine.stats.num_preemptions > 0
    return results


def check(model, platform, results):
    """Compare every reported logprob: the token at each position, and the top five there."""
    ours, theirs = [], []
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        assert len(output.token_ids) == NUM_OUTPUTS
        token_ids = [*prompt, *output.token_ids]
        reported = [*(result.prompt_logprobs or [None] * len(prompt)), *output.logprobs]
        exact = logits_of(model, token_ids).log_softmax(-1)
        if platform == "cuda":
            narrow = logits_of(model, token_ids, torch.bfloat16, "cuda").log_softmax(-1)
        for position, (token, entries) in enumerate(zip(token_ids, reported, strict=True)):
            if entries is not None:
                assert token in entries and len(entries) >= 5
                ids, truth = list(entries), exact[position - 1]
                values = torch.tensor([entry.logprob for entry in entries.values()])
                ours.append((values - truth[ids]).abs())
                ours.append((values.topk(5).values - truth.topk(5).values).abs())
                if platform == "cuda":
                    theirs.append((narrow[position - 1, ids] - truth[ids]).abs())
    error = torch.cat(ours).max()
    tolerance = 2 * torch.cat(theirs).max() if platform == "cuda" else CPU_TOLERANCE
    print(f"largest error {error:.5f}, allowed {tolerance:.5f}")
    assert error <= tolerance


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_random_weights(request, platform, family, scenario):
    model = request.getfixturevalue(f"tiny_{family}")
    check(model, platform, generate(model, platform, scenario, random_prompts()))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_real_model_on_the_cpu(scenario):
    check(SMOLLM, "cpu", generate(SMOLLM, "cpu", scenario, real_prompts()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_biases_other_types_and_shards(tmp_path, platform, dtype):
    options = {"attention_bias": True, "mlp_bias": True, "max_shard_size": "300KB"}
    write_tiny_model(tmp_path, "llama", dtype=dtype, **options)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    check(tmp_path, platform, generate(tmp_path, platform, "plain", random_prompts()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "hidden", "inner", "heads"), [("qwen3", 1024, 3072, 16), ("llama", 4096, 14336, 32)]
)
def test_full_width_layers_and_long_prompts_with_default_options(
    tmp_path, family, hidden, inner, heads
):
    """The widths that the benchmark times, so that the same kernels and tiles run."""
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
    write_tiny_model(tmp_path, family, **sizes)
    rng = random.Random(0)
    lengths = [1500, *(rng.randrange(1, 40) for _ in range(70))]
    prompts = [{"prompt_token_ids": [rng.randrange(1000) for _ in range(n)]} for n in lengths]
    params = SamplingParams(seed=1, max_tokens=NUM_OUTPUTS, ignore_eos=True, logprobs=5)
    options = {"kv_cache_memory_bytes": 2**28, "enable_prefix_caching": False}
    with LLM(str(tmp_path), skip_tokenizer_init=True, **options) as llm:
        for count in (1, 3, 20, 71):
            check(tmp_path, "cuda", llm.generate(prompts[:count], params, use_tqdm=False)[:4])
