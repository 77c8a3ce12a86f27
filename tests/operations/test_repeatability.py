"""One request, run 1,000 times under changing load, gives one output, to the last bit."""

import itertools
import random
from collections import Counter

import pytest

from paceline import EngineArgs, LLMEngine, SamplingParams
from paceline.engine.scheduler import Scheduler
from paceline.sampling_params import RequestOutputKind
from tests.operations.support import random_prompt
from tests.support.parity import FAST_PLATFORMS

PROMPT = random_prompt(0, 250)["prompt_token_ids"]
FINAL = {"ignore_eos": True, "output_kind": RequestOutputKind.FINAL_ONLY}
PROBES = {
    "greedy": SamplingParams(temperature=0, max_tokens=24, logprobs=5, **FINAL),
    "seeded": SamplingParams(
        seed=7, top_p=0.9, frequency_penalty=0.3, max_tokens=24, logprobs=5, **FINAL
    ),
}
# Tokens in a step, sequences in a step, and blocks of 16 tokens.
ENGINES = [(29, 8, 48), (200, 24, 120), (1500, 96, 700)]
RUNS = 1000


def add_wave(engine, rng, names, probe, count):
    """Probes among other requests, some of which leave a part of the prompt in the cache."""
    for is_probe in rng.sample([True, False], counts=[count, 2 * count], k=3 * count):
        if is_probe:
            name, ids, params = f"probe {next(names)}", PROMPT, probe
        else:
            ids = PROMPT[: rng.choice([0, 0, rng.randrange(250)])]
            ids = ids + random_prompt(rng.random(), rng.randrange(1, 40))["prompt_token_ids"]
            name = f"other {next(names)}"
            params = SamplingParams(
                top_k=rng.choice([0, 5]), max_tokens=rng.randint(1, 40), **FINAL
            )
        prompt = {"prompt_token_ids": ids, "cache_salt": f"{rng.randrange(12)}"}
        engine.add_request(name, prompt, params, priority=rng.randrange(4))
        for _ in range(rng.choice([0, 0, 0, 1, 3])):
            yield from engine.step()
    while engine.has_unfinished_requests():
        yield from engine.step()


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.slow
def test_a_thousand_runs_give_one_output(tiny_qwen3, platform, probe, monkeypatch):
    rng, names, results = random.Random(0), itertools.count(), []
    company, chunks, restarts = set(), set(), Counter()
    schedule = Scheduler.schedule

    def watched(scheduler):
        if step := schedule(scheduler):
            new_rows = {new.row for new in step.plan.new_rows}
            for sequence, count in zip(step.sequences, step.plan.counts, strict=True):
                if sequence.request.sampling.logprobs:  # a probe
                    company.add(len(step.sequences))
                    chunks.add(count)
                    restarts[sequence.has_output] += sequence.row in new_rows
        return step

    monkeypatch.setattr(Scheduler, "schedule", watched)
    for share, (tokens, sequences, blocks) in enumerate(ENGINES, 1):
        args = EngineArgs(
            tiny_qwen3,
            platform=platform,
            deterministic=platform != "cpu",
            cpu_threads=1 + share % 2,
            skip_tokenizer_init=True,
            scheduling_policy="priority",
            max_num_batched_tokens=tokens,
            max_num_seqs=sequences,
            num_gpu_blocks_override=blocks,
            block_size=16,
            disable_log_stats=True,
        )
        engine = LLMEngine(args)
        while left := RUNS * share // len(ENGINES) - len(results):
            outputs = add_wave(engine, rng, names, PROBES[probe], min(rng.randint(1, 40), left))
            results += [output for output in outputs if output.request_id.startswith("probe")]
            if rng.random() < 0.3:
                assert engine.reset_prefix_cache()
        engine.shutdown()

    # A float's repr has all of its bits.
    distinct = Counter(repr((r.outputs[0].token_ids, r.outputs[0].logprobs)) for r in results)
    assert list(distinct.values()) == [RUNS]
    assert len(results[0].outputs[0].logprobs) == 24
    assert len(company) > 40 and len(chunks) > 40 and restarts[True] > 10
    assert len({result.num_cached_tokens for result in results}) > 10
