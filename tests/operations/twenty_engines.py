"""Opens and closes twenty engines, and prints what its process holds after each, as JSON.

Usage: python -m tests.operations.twenty_engines MODEL DAMAGED_MODEL PLATFORM
"""

import asyncio
import json
import sys
import threading

import psutil
import torch

from paceline import LLM, AsyncLLM, EngineArgs, SamplingParams
from paceline.exceptions import PacelineError
from paceline.sampling_params import StructuredOutputsParams
from tests.api.processors import FailsToStart
from tests.operations.support import SMALL, hear_all, random_prompt

REQUESTS = [
    (random_prompt(0, 100), SamplingParams(top_p=0.9, logprobs=2, max_tokens=8)),
    ({"prompt_token_ids": [5, 6] * 9}, SamplingParams(temperature=0, max_tokens=8)),
]
SHAPED = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
ERRORS = []  # kept, as a notebook keeps the last one


def used(model, options, with_grammar=False):
    llm = LLM(model, **options)
    prompts, params = zip(*REQUESTS, *[("Hi", SHAPED)] * with_grammar, strict=True)
    results = llm.generate(prompts, params, use_tqdm=False)
    assert all(result.outputs[0].finish_reason in ("stop", "length") for result in results)
    return llm


def slept(llm):
    llm.sleep()
    llm.wake_up()
    return llm


def used_in_a_child(model, options):
    engine = AsyncLLM(EngineArgs(model, **options))
    asyncio.run(hear_all(engine, REQUESTS))


def failed(start, *args):
    try:
        start(*args)
    except (PacelineError, MemoryError) as error:
        ERRORS.append(error)
    else:
        raise AssertionError("it started")


def holdings(platform):
    process = psutil.Process()
    free, total = torch.cuda.mem_get_info() if platform == "cuda" else (0, 0)
    return {
        "host": process.memory_info().rss,
        "device": torch.cuda.memory_reserved() if platform == "cuda" else 0,
        "whole_device": total - free,  # with what other processes hold
        "python_threads": threading.active_count(),
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "processes": len(process.children(recursive=True)),
    }


def main(model, damaged, platform):
    plain = SMALL | {"platform": platform, "kv_cache_memory_bytes": "64M", "cpu_threads": 2}
    draft = plain | {"speculative_config": {"model": model, "num_speculative_tokens": 3}}
    ngram = plain | {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
    # An engine that is not shut down is just dropped.
    usual = [
        lambda: used(model, plain),
        lambda: failed(used, damaged, plain),
        lambda: used(model, ngram).shutdown(),
        lambda: failed(used, model, plain | {"logits_processors": [FailsToStart]}),
        lambda: slept(used(model, plain)),
        lambda: failed(used, model, draft | {"kv_cache_memory_bytes": 1000}),
        lambda: used(model, draft),
        lambda: used(model, plain).shutdown(),
    ]
    lives = [
        lambda: used(model, draft, with_grammar=True).shutdown(),
        *usual,
        lambda: used_in_a_child(model, plain),
        lambda: failed(used_in_a_child, damaged, plain),
        lambda: used(model, plain, with_grammar=True),
        *usual,
    ]
    for life in lives:
        life()
        print(json.dumps(holdings(platform)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
