"""An engine is killed or frozen at an exact step. Every stream must equal its undisturbed run."""

import asyncio
import os
import re
from signal import SIGKILL, SIGSTOP

import psutil
import pytest

from paceline import SamplingParams
from paceline.sampling_params import StructuredOutputsParams
from tests.operations import faults
from tests.operations.support import descendants, hear_all, random_prompt, start, until_empty
from tests.server.launch import is_gone

SIGNALS = pytest.mark.parametrize("number", [SIGKILL, SIGSTOP], ids=["killed", "frozen"])
PATTERN = r"[a-z]{30}-[0-9]{30}"
LONG = {"max_tokens": 80, "ignore_eos": True}
PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.2}

PREFILL = [
    (random_prompt(0, 300), SamplingParams(seed=1, prompt_logprobs=2, **LONG)),
    (random_prompt(1, 40), SamplingParams(seed=2, n=2, **LONG)),
]
DECODE = [
    (random_prompt(2, 5), SamplingParams(temperature=0, logprobs=3, prompt_logprobs=1, **LONG)),
    (random_prompt(3, 5), SamplingParams(seed=3, n=2, top_p=0.9, **PENALTIES, **LONG)),
    (random_prompt(4, 5), SamplingParams(seed=4, stop="never written", **LONG)),
    (random_prompt(5, 5), SamplingParams(seed=5, min_tokens=70, logit_bias={2: 99}, max_tokens=80)),
]
_SHAPED = {"structured_outputs": StructuredOutputsParams(regex=PATTERN), "max_tokens": 120}
CONSTRAINED = [
    ("Go", SamplingParams(seed=6, logprobs=1, **_SHAPED)),
    ("<think>", SamplingParams(seed=7, thinking_token_budget=30, **_SHAPED)),
]
# Few tokens are allowed, so the output repeats itself and drafts are often right.
REPETITIVE = [
    ({"prompt_token_ids": [5, 6, 7] * 3}, SamplingParams(seed=s, allowed_token_ids=[5, 6], **LONG))
    for s in range(3)
]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}
SUFFIX = {"method": "suffix", "num_speculative_tokens": 3, "adaptive": False}


def supervised(model, **options):
    return start(model, engine_stall_timeout=2, reasoning_parser="qwen3", **options)


@pytest.fixture(scope="module")
def engine(model):
    with supervised(model) as engine:
        yield engine


@pytest.fixture(scope="module", params=["ngram", "suffix"])
def speculating(model, request):
    config = NGRAM | {"prompt_lookup_max": 3} if request.param == "ngram" else SUFFIX
    with supervised(model, speculative_config=config) as engine:
        yield engine


async def disturbed(engine, requests, number, step, rank=0, victim="rank"):
    """The samples as they were heard across the fault, which is checked to change nothing."""
    expected = await hear_all(engine, requests)
    assert {sample.ending[0] for sample in expected} <= {"stop", "length"}
    await until_empty(engine)
    assert await engine.reset_prefix_cache()
    sender = psutil.Process((await engine.collective_rpc(faults.pid, read_only=True))[rank])
    head = next(p for p in (sender, *sender.parents()) if p.ppid() == os.getpid())
    family = {head, *head.children(recursive=True)}
    target = head if victim == "engine" else sender
    await engine.collective_rpc(
        faults.arm, args=(sender.pid, target.pid, int(number), step), read_only=True
    )
    restarts = engine.replicas[0].num_restarts

    heard = await hear_all(engine, requests)
    assert heard == expected
    assert engine.replicas[0].num_restarts == restarts + 1
    assert all(map(is_gone, family))
    await until_empty(engine)
    return heard


def was_midway(sample):
    return 0 < sample.num_before_restart < len(sample.token_ids)


@SIGNALS
def test_during_prefill(engine, number):
    heard = asyncio.run(disturbed(engine, PREFILL, number, step=5))
    assert heard[0].num_before_restart == 0  # the short prompt shares its steps, and may be ahead
    assert len(heard[0].prompt_logprobs) == 300


@SIGNALS
def test_during_decode(engine, number):
    heard = asyncio.run(disturbed(engine, DECODE, number, step=40))
    assert all(map(was_midway, heard))
    assert len(heard[-1].token_ids) == 71


@SIGNALS
def test_during_constrained_output(engine, number):
    plain, thinking = heard = asyncio.run(disturbed(engine, CONSTRAINED, number, step=20))
    assert all(map(was_midway, heard))
    assert re.fullmatch(PATTERN, plain.text)
    assert re.fullmatch(rf"(?s).*</think>\s*{PATTERN}", thinking.text)


@SIGNALS
def test_during_speculation(speculating, number):
    before = speculating.stats.num_accepted_tokens
    heard = asyncio.run(disturbed(speculating, REPETITIVE + CONSTRAINED, number, step=15))
    assert all(map(was_midway, heard))
    assert speculating.stats.num_accepted_tokens > before + 40


@pytest.mark.parametrize(
    ("split", "mishaps"),
    [
        ("tensor_parallel_size", [("rank", SIGKILL), ("engine", SIGSTOP)]),
        ("pipeline_parallel_size", [("rank", SIGSTOP), ("engine", SIGKILL)]),
    ],
)
@pytest.mark.slow
def test_with_a_split_executor(model, split, mishaps, caplog):
    before = descendants()
    with supervised(model, **{split: 2}, distributed_timeout_seconds=8) as engine:
        for victim, number in mishaps:
            heard = asyncio.run(disturbed(engine, DECODE, number, 30, rank=1, victim=victim))
            assert all(map(was_midway, heard))
    assert re.search(r"[Rr]ank 1\b.*Starting another", caplog.text)
    assert "was computing" not in caplog.text  # ranks that only poll must not earn it more time
    assert descendants() == before
