"""What constraints cost: in throughput, and to a free stream that runs beside a slow grammar.

Throughput is that of one batch, free and then constrained, in turns; the ratio is the median over
the rounds. The schema asks for more records than fit, so every token is drawn under a mask.
The free stream's gaps are the times between its tokens, as an `AsyncLLM` caller sees them.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable
from itertools import pairwise
from typing import Any

from paceline import LLM, AsyncLLM, EngineArgs, SamplingParams
from paceline.exceptions import ValidationError

PROMPT = "List many people as JSON, with a name, an age, a job and a short story each. Batch"


def records(number: int) -> dict[str, Any]:
    fields = {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120 + number},
        "job": {"enum": ["baker", "pilot", "nurse"]},
        "story": {"type": "string"},
    }
    record = {"type": "object", "properties": fields, "required": list(fields)}
    return {"type": "array", "items": record | {"additionalProperties": False}, "minItems": 100}


def slow_to_compile() -> dict[str, Any]:
    """Most of a megabyte of GBNF."""
    rules = [f'r{n} ::= "{n}," r{n + 1} | "."' for n in range(25_000)]
    return {"grammar": "\n".join(["root ::= r0", *rules, 'r25000 ::= "."'])}


def slow_to_mask() -> dict[str, Any]:
    """Its automaton has new states to build at nearly every token."""
    return {"regex": "|".join(f"[a-z ]*{letter}[a-z ]{{24}}[0-9]{{80}}" for letter in "etaoi")}


def throughput(options: argparse.Namespace, engine: dict[str, Any]) -> None:
    count, length = options.requests, options.output_len
    batches = {
        "free": [None] * count,
        "one schema": [{"json": records(0)}] * count,
        "a schema each": [{"json": records(number)} for number in range(count)],
    }
    prompts = [f"{PROMPT} {number}:" for number in range(count)]
    rates: dict[str, list[float]] = {name: [] for name in batches}
    with LLM(options.model, **engine, enable_prefix_caching=False) as llm:
        for turn in range(options.rounds + 1):
            for name, constraints in batches.items():
                fields = {"max_tokens": length if turn else 4, "ignore_eos": True, "seed": turn}
                params = [SamplingParams(structured_outputs=c, **fields) for c in constraints]
                start = time.perf_counter()
                results = llm.generate(prompts, params, use_tqdm=False)
                seconds = time.perf_counter() - start
                if turn:  # the first turn warms up, and compiles
                    rates[name].append(sum(len(r.outputs[0].token_ids) for r in results) / seconds)
    print(f"{count} requests of {length} tokens")
    for name, values in rates.items():
        ratios = [value / free for value, free in zip(values, rates["free"], strict=True)]
        print(
            f"  {name:16}{statistics.median(values):8.0f} tokens/s",
            f" {statistics.median(ratios):.3f}x (from {min(ratios):.3f} to {max(ratios):.3f})",
        )


async def neighbour(llm: AsyncLLM, constraint: dict[str, Any] | None, length: int) -> str:
    params = SamplingParams(structured_outputs=constraint, max_tokens=length, ignore_eos=True)
    start = time.perf_counter()
    try:
        stream = await llm.add_request("neighbour", [1], params)
    except ValidationError:
        return f"refused after {time.perf_counter() - start:.1f} s"
    admitted = time.perf_counter()
    output = [output async for output in stream][-1].outputs[0]
    each = 1000 * (time.perf_counter() - admitted) / max(len(output.token_ids), 1)
    return f"admitted in {admitted - start:.2f} s, {each:.0f} ms a token ({output.finish_reason})"


async def gaps_beside(llm: AsyncLLM, name: str, other: Awaitable[str]) -> None:
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    stream = await llm.add_request("free", PROMPT, params)
    await anext(stream)
    times, task = [time.perf_counter()], asyncio.ensure_future(other)
    async for _ in stream:
        times.append(time.perf_counter())
        if task.done():
            stream.close()
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    print(f"  {name:24}{statistics.median(gaps):8.1f}{max(gaps):9.1f}   {await task}")


async def stalls(llm: AsyncLLM, length: int) -> None:
    print(f"{'A free stream beside':26}  median  longest   (ms between tokens)")
    for name, constraint in {
        "a free request": None,
        "the first grammar": {"json": records(0)},
        "a slow compile": slow_to_compile(),
        "slow masks": slow_to_mask(),
    }.items():
        await gaps_beside(llm, name, neighbour(llm, constraint, length))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", choices=["throughput", "stalls"])
    options = parser.parse_args()
    engine = {"structured_outputs_config": {"backend": options.backend}, "disable_log_stats": True}
    if options.only != "stalls":
        throughput(options, engine)
    if options.only != "throughput":
        with AsyncLLM(EngineArgs(options.model, **engine)) as llm:
            asyncio.run(stalls(llm, options.output_len))


if __name__ == "__main__":
    main()
