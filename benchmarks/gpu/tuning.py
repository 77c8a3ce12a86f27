"""What the scripts that choose tiles share: a rule's stand-in, and the time of a graph."""

import functools
import statistics
from unittest import mock

import torch
from triton import OutOfResources

from paceline.config import EngineArgs
from paceline.platforms import select_platform
from paceline.platforms.gpu import tiles


@functools.cache
def device_ops(kv_cache_dtype="auto"):
    args = EngineArgs("unused", kv_cache_dtype=kv_cache_dtype)
    ops = select_platform("cuda").create_ops(torch.bfloat16, args)
    ops.first_graph = ops.capture(lambda: torch.ones(1, device="cuda"))  # keeps their pool alive
    return ops


def following(choices):
    """Replaces rules in `tiles`. A key is a rule's name, or with it a weight's n and k."""

    def replacement(name, default):
        def rule(chip, *args):
            shape = (
                (args[0][1:3] if isinstance(args[0], tiles.Product) else args[:2]) if args else ()
            )
            for key in (name, (name, *shape)):
                if key in choices:
                    return choices[key]
            return default(chip, *args)

        return rule

    names = {"for_linear", *(key if isinstance(key, str) else key[0] for key in choices)}
    return mock.patch.multiple(tiles, **{n: replacement(n, getattr(tiles, n)) for n in names})


def compile_all(ops, step, options):
    """`options` has the tiles to try for each key of `following`."""

    def steps():
        step()
        for key, candidates in options.items():
            for option in candidates:
                with following({key: option}):
                    step()

    ops.warm_up(steps)


def microseconds(ops, step):
    """The median time of a replay, and its result."""
    replay, times = ops.capture(step), []
    for _ in range(3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()  # keeps the device busy while the timed one is queued
        start.record()
        result = replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000)
    return statistics.median(times), result.float().clone()


def tune(ops, title, step, options, layers=1):
    """Chained kernels overlap, so a tile is judged in place: one varies, and the best is kept.

    Prints each tile's microseconds a layer. One whose result is not the rules' own is marked.
    """
    step()
    spent, expected = microseconds(ops, step)
    print(f"{title}: {spent / layers:.1f} us by the rules", flush=True)
    choices = {}
    for key, candidates in options.items():
        timed = []
        for option in candidates:
            try:
                with following(choices | {key: option}):
                    spent, result = microseconds(ops, step)
            except OutOfResources:
                continue
            error = float((result - expected).norm() / expected.norm())
            timed.append((spent / layers, option, "" if error < 0.1 else f" WRONG by {error:.2f}"))
        timed.sort(key=lambda entry: entry[0])
        if timed:
            choices[key] = timed[0][1]
        words = (f"{_short(option)} {spent:.1f}{mark}" for spent, option, mark in timed)
        print(f"  {key}: {', '.join(words)}", flush=True)


def _short(option):
    return "/".join(str(int(x)) for x in option) if isinstance(option, tuple) else option
