"""Sampling keeps the target's distribution, as transformers computes it."""

import itertools

import pytest
import torch

from paceline import SamplingParams
from tests.sampling.test_distributions import SIGNIFICANCE, p_value
from tests.speculation.support import MOSTLY_QUICK, generate, start
from tests.support.parity import FAST_PLATFORMS
from tests.support.plain_sampling import processed_logits

PROMPT, LENGTH, DRAWS = [10, 11, 12, 10, 12, 11, 11, 10], 4, 2500
CHOICES = [10, 11, 12]
SETTINGS = {"allowed_token_ids": CHOICES, "temperature": 1.5, "frequency_penalty": 0.4}
OUTCOMES = list(itertools.product(CHOICES, repeat=LENGTH))


@pytest.fixture(scope="module")
def shares(target):
    """Of each whole output."""
    params = SamplingParams(**SETTINGS)
    following = {
        lead: processed_logits(target, PROMPT, lead, params).softmax(0)
        for size in range(LENGTH)
        for lead in itertools.product(CHOICES, repeat=size)
    }
    steps = [[following[o[:at]][o[at]] for at in range(LENGTH)] for o in OUTCOMES]
    return torch.tensor(steps).double().prod(1)


@pytest.mark.parametrize("method", MOSTLY_QUICK)
@pytest.mark.parametrize("platform", FAST_PLATFORMS)
def test_whole_outputs_follow_the_target(target, speculations, shares, platform, method):
    params = SamplingParams(n=DRAWS, seed=0, max_tokens=LENGTH + 4, ignore_eos=True, **SETTINGS)
    sizes = {"max_num_seqs": 32, "max_num_batched_tokens": 256}
    with start(target, speculations[method], platform=platform, **sizes) as llm:
        [result] = generate(llm, params, [PROMPT])
        stats = llm.llm_engine.stats
    drawn = [OUTCOMES.index(tuple(output.token_ids[:LENGTH])) for output in result.outputs]
    assert p_value(drawn, shares) > SIGNIFICANCE
    assert p_value(drawn, shares**1.3 / (shares**1.3).sum()) < SIGNIFICANCE  # it can tell
    assert stats.num_draft_tokens > DRAWS and stats.num_accepted_tokens > 0
