"""Prefix cache hits on multi-turn chats: the router against round-robin, on the same replicas.

Chats share a system prompt. Each sends its whole history every turn, after a random pause.
Round-robin is done here, through `data_parallel_rank`. The load is the busiest replica's share of
the requests.
"""

import argparse
import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace

from benchmarks.http_server import MODEL
from paceline import AsyncLLM, EngineArgs, SamplingParams


async def chat(
    engine: AsyncLLM, number: int, ranks: Iterator[int | None], args: argparse.Namespace
) -> None:
    def tokens(rng: random.Random, count: int) -> list[int]:
        return rng.choices(range(10, engine.vocab_size), k=count)

    rng = random.Random(number)
    history = tokens(random.Random("system"), args.system_tokens)
    params = SamplingParams(temperature=0, max_tokens=args.reply_tokens, ignore_eos=True)
    for turn in range(args.turns):
        await asyncio.sleep(rng.expovariate(5))
        history = history + tokens(rng, rng.randint(args.user_tokens // 2, args.user_tokens))
        prompt, name = {"prompt_token_ids": history}, f"{number}.{turn}"
        async for output in engine.generate(prompt, params, name, data_parallel_rank=next(ranks)):
            reply = output.outputs[0].token_ids
        history = history + reply


async def measure(engine: AsyncLLM, args: argparse.Namespace) -> None:
    served = Counter()
    engine.add_observer(
        SimpleNamespace(on_step=lambda _: None, on_finish=lambda r: served.update([r.replica]))
    )
    policies = {
        "round-robin": itertools.cycle(range(args.replicas)),
        "by prefix": itertools.repeat(None),
    }
    print("| Routing | Cache hits | Prompt tokens computed | Load |")
    for name, ranks in policies.items():
        assert await engine.reset_prefix_cache()
        served.clear()
        before = engine.stats
        await asyncio.gather(*(chat(engine, number, ranks, args) for number in range(args.chats)))
        asked = engine.stats.prefix_cache_queries - before.prefix_cache_queries
        hits = engine.stats.prefix_cache_hits - before.prefix_cache_hits
        load = max(served.values()) / served.total()
        print(f"| {name} | {hits / asked:.1%} | {asked - hits:,} | {load:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--chats", type=int, default=24)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--system-tokens", type=int, default=64)
    parser.add_argument("--user-tokens", type=int, default=96, help="at most, in a turn")
    parser.add_argument("--reply-tokens", type=int, default=16)
    parser.add_argument("--cache-tokens", type=int, default=32768, help="of each replica")
    args = parser.parse_args()
    options = EngineArgs(
        args.model,
        data_parallel_size=args.replicas,
        block_size=16,
        num_gpu_blocks_override=args.cache_tokens // 16,
        max_model_len=2048,
        skip_tokenizer_init=True,
        disable_log_stats=True,
    )
    with AsyncLLM(options) as engine:
        asyncio.run(measure(engine, args))


if __name__ == "__main__":
    main()
