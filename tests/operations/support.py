import asyncio
import random
import uuid
from dataclasses import dataclass, field, replace

import psutil

from paceline import AsyncLLM, EngineArgs
from paceline.sampling_params import RequestOutputKind

SMALL = {
    "kv_cache_memory_bytes": "8M",
    "max_num_batched_tokens": 32,
    "max_num_seqs": 8,
    "block_size": 16,
    "cpu_threads": 1,
    "disable_log_stats": True,
}


def start(model, **options):
    return AsyncLLM(EngineArgs(model, **{"platform": "cpu", **SMALL, **options}))


def random_prompt(seed, length):
    return {"prompt_token_ids": random.Random(seed).choices(range(3, 900), k=length)}


def descendants():
    return set(psutil.Process().children(recursive=True))


async def until(condition, seconds=120):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


@dataclass
class Heard:
    """One sample's deltas, joined."""

    token_ids: list = field(default_factory=list)
    text: str = ""
    logprobs: list = field(default_factory=list)
    ending: tuple = ()
    prompt_logprobs: list | None = None
    num_before_restart: int = field(default=0, compare=False)


async def hear(engine, prompt, params, **options):
    params = replace(params, output_kind=RequestOutputKind.DELTA)
    restarts = [replica.num_restarts for replica in engine.replicas]
    samples = [Heard() for _ in range(params.n)]
    async for output in engine.generate(prompt, params, uuid.uuid4().hex, **options):
        samples[0].prompt_logprobs = samples[0].prompt_logprobs or output.prompt_logprobs
        for delta in output.outputs:
            heard = samples[delta.index]
            heard.token_ids += delta.token_ids
            heard.text += delta.text
            heard.logprobs += delta.logprobs or []
            heard.ending = delta.finish_reason, delta.stop_reason
            if restarts == [replica.num_restarts for replica in engine.replicas]:
                heard.num_before_restart = len(heard.token_ids)
    return samples


async def hear_all(engine, requests, **options):
    """Every sample of these (prompt, params) pairs, run together."""
    async with asyncio.timeout(240):
        heard = await asyncio.gather(*(hear(engine, *pair, **options) for pair in requests))
    return [sample for samples in heard for sample in samples]


async def until_empty(engine):
    assert engine.num_open_requests == 0
    await until(lambda: engine.stats.num_used_blocks + engine.stats.num_waiting == 0)
