"""Chi-squared tests of drawn tokens, with every setting side by side in the same batches."""

import pytest
import torch

from paceline import SamplingParams
from tests.support.plain_sampling import processed_logits

PROMPT, DRAWS, SIGNIFICANCE = [5, 17, 17, 900], 6000, 1e-4
SETTINGS = {
    "temperature 1": {},
    "temperature 0.4": {"temperature": 0.4},
    "top-k": {"temperature": 0.7, "top_k": 12},
    "top-p": {"temperature": 0.5, "top_p": 0.6},
    "min-p": {"temperature": 1.5, "min_p": 0.35},
    "all three": {"temperature": 0.6, "top_k": 40, "top_p": 0.8, "min_p": 0.02},
    "edited": {
        "allowed_token_ids": list(range(3, 25)),
        "logit_bias": {4: 1.5, 5: 3.0, 17: -1.0},
        "repetition_penalty": 1.6,
    },
}


def p_value(tokens, shares):
    counts = torch.tensor(tokens).bincount(minlength=len(shares)).double()
    assert counts[shares == 0].sum() == 0, "a token that was ruled out was drawn"
    # Tokens are pooled by likelihood, so that each pool expects enough draws.
    order = shares.argsort(descending=True)[: int((shares > 0).sum())]
    pools = (shares[order].cumsum(0) * 40 - 1e-6).long().unique(return_inverse=True)[1]
    seen, expected = pools.bincount(counts[order]), pools.bincount(shares[order]) * len(tokens)
    statistic = ((seen - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2), statistic / 2)


def shares_for(model, settings, output=()):
    return processed_logits(model, PROMPT, output, SamplingParams(**settings)).softmax(0)


@pytest.fixture(scope="module")
def draws(llm):
    params = [
        SamplingParams(seed=seed, max_tokens=1, **settings)
        for seed, settings in enumerate([*SETTINGS.values()] * DRAWS)
    ]
    results = llm.generate([{"prompt_token_ids": PROMPT}] * len(params), params, use_tqdm=False)
    tokens = [result.outputs[0].token_ids[0] for result in results]
    return {name: tokens[index :: len(SETTINGS)] for index, name in enumerate(SETTINGS)}


@pytest.mark.parametrize("name", SETTINGS)
def test_draws_follow_the_plain_reference(tiny_llama, draws, name):
    assert p_value(draws[name], shares_for(tiny_llama, SETTINGS[name])) > SIGNIFICANCE


def test_a_temperature_a_tenth_off_would_be_caught(tiny_llama, draws):
    wrong = shares_for(tiny_llama, {"temperature": 0.44})
    assert p_value(draws["temperature 0.4"], wrong) < SIGNIFICANCE


def test_a_seeds_draws_are_independent_from_one_position_to_the_next(tiny_llama, llm):
    settings = {"allowed_token_ids": [10, 11, 12, 13], "temperature": 2.0}
    params = SamplingParams(n=DRAWS, seed=0, max_tokens=2, **settings)
    [result] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
    pairs = [(a - 10) * 4 + b - 10 for a, b in (output.token_ids for output in result.outputs)]
    first = shares_for(tiny_llama, settings)
    joint = [first[a] * shares_for(tiny_llama, settings, [a])[10:14] for a in range(10, 14)]
    assert p_value(pairs, torch.cat(joint)) > SIGNIFICANCE
