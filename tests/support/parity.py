"""One routine that checks an engine's logprobs against transformers in float32."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch

from paceline import LLM, SamplingParams
from tests.support.models import SMOLLM, logits_of

CPU_TOLERANCE = 0.02
NUM_OUTPUTS = 24
PLATFORMS = ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]
FAST_PLATFORMS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

_EXPERT_COUNTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
_CHOSEN_COUNTS = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k"

SCENARIOS = {
    "plain": {},
    "tiny chunks": {"max_num_batched_tokens": 7},
    "long chunks": {"max_num_batched_tokens": 50},
    "warm prefix cache": {},
    "preemption": {"num_gpu_blocks_override": 13, "enable_prefix_caching": False},
    "preemption with a prefix cache": {"num_gpu_blocks_override": 11},
}


def random_prompts():
    rng = random.Random(0)
    shared = [rng.randrange(1000) for _ in range(35)]
    return [[*shared, *(rng.randrange(1000) for _ in range(n))] for n in (100, 1, 29)] + [[5]]


def real_prompts(model=SMOLLM):
    from transformers import AutoTokenizer

    opening = (
        "The lighthouse keeper climbed the spiral stairs every evening, counting each of the one "
        "hundred and twelve steps, and wrote the weather in a green notebook that he kept dry. "
    )
    endings = ["def fibonacci(n):\n    if n < 2:", "Then", "Última página: 雨が降った, and so " * 3]
    return AutoTokenizer.from_pretrained(model)([*(opening + e for e in endings), "Hi"]).input_ids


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


def check_engine(model, platform, scenario, prompts=None, **options):
    """In 16 bits, rounding can tip a router's choice, which changes a token's logprobs wholly.

    So a mixture's routing is checked in float32, and its 16-bit kernels with every expert chosen.
    """
    is_narrow = platform == "cuda" and options.get("dtype") != "float32"
    if is_narrow and has_routers(model):
        check_engine(model, platform, scenario, prompts, **options | {"dtype": "float32"})
        model = _with_every_expert(model)
    results = generate(model, platform, scenario, prompts or random_prompts(), **options)
    check(model, results, "cuda" if is_narrow else None)
    return results


def has_routers(model):
    """Whether a local checkpoint chooses some of its experts for each token."""
    if not (path := Path(model, "config.json")).exists():
        return False
    whole = json.loads(path.read_text())
    config = whole.get("text_config", whole)
    return any(config[key] != count for key, count in _choosing_all(config).items())


def _choosing_all(config):
    count = next(filter(None, map(config.get, _EXPERT_COUNTS)), None)
    return {key: count for key in _CHOSEN_COUNTS if count and config.get(key)}


def _with_every_expert(model):
    """A copy of a checkpoint whose routers choose all experts."""
    whole = json.loads(Path(model, "config.json").read_text())
    config = whole.get("text_config", whole)
    config |= _choosing_all(config)
    if "topk_group" in config:
        config["topk_group"] = config.get("n_group", config.get("num_expert_group"))
    folder = shutil.copytree(model, f"{model}-every-expert", dirs_exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(whole))
    return Path(folder)


def rounds_to_bytes(platform):
    return platform == "cuda" and torch.cuda.get_device_capability()[0] >= 9


def rounded_inputs(model, platform):
    """The type to which the platform rounds activations for a quantized checkpoint, if any."""
    if not rounds_to_bytes(platform):
        return None
    config = json.loads(Path(model, "config.json").read_text())
    for_bytes = re.search(
        r"'activation_scheme': '|'quant_algo': 'FP8'|'input_activations': \{[^}]*'num_bits': 8",
        str(config.get("quantization_config")),
    )
    if not for_bytes:
        return None
    return torch.int8 if "int-quantized" in str(config) else torch.float8_e4m3fn


def check(model, results, bfloat16_on=None, share=1.0, inputs=None):
    """Compare every reported logprob: the token at each position, and the top five there.

    With `bfloat16_on`, the limit is twice the error of transformers' own bfloat16 on that device,
    with its projections' `inputs` rounded to that type if there is one.
    Of both, only the smallest `share` of the errors counts.
    """
    ours, theirs = [], []
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        assert len(output.token_ids) == NUM_OUTPUTS
        token_ids = [*prompt, *output.token_ids]
        reported = [*(result.prompt_logprobs or [None] * len(prompt)), *output.logprobs]
        exact = logits_of(model, token_ids).log_softmax(-1)
        if bfloat16_on:
            narrow = logits_of(model, token_ids, torch.bfloat16, bfloat16_on, inputs)
            narrow = narrow.log_softmax(-1)
        for position, (token, entries) in enumerate(zip(token_ids, reported, strict=True)):
            if entries is not None:
                assert token in entries and len(entries) >= 5
                ids, truth = list(entries), exact[position - 1]
                values = torch.tensor([entry.logprob for entry in entries.values()])
                ours.append((values - truth[ids]).abs())
                ours.append((values.topk(5).values - truth.topk(5).values).abs())
                if bfloat16_on:
                    theirs.append((narrow[position - 1, ids] - truth[ids]).abs())
    error = torch.cat(ours).quantile(share)
    tolerance = 2 * torch.cat(theirs).quantile(share) if bfloat16_on else CPU_TOLERANCE
    print(f"largest error {error:.5f}, allowed {tolerance:.5f}")
    assert error <= tolerance
