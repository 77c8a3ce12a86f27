"""Times a decode step against the context's length, for latent or sparse attention.

Usage: python -m benchmarks.gpu.contexts [SHAPE ...] [--layers N] [--seqs N ...] [--contexts N ...]
By default it sets DeepSeek V3.2 beside V3, which differs only in having no indexer. For Qwen4, name
qwen4-35b-a3b-fp8 and qwen3.5-35b-a3b. The cache is filled with random values, so that no prompt has
to be computed. On a GPU, each time is also set against the least that the step's bytes could take,
at the speed of a large copy.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks.compare.models import find_model
from paceline.config import EngineArgs
from paceline.config.parallel import ALONE
from paceline.messages import SamplingSpec
from paceline.models.families.qwen4 import IndexedAttention
from paceline.models.layers import Experts, KvCache, Weight
from paceline.worker.cache_layout import CacheLayout
from paceline.worker.factory import find_for
from paceline.worker.protocol import NewBlocks, NewRow, StateMove, StepPlan
from paceline.worker.worker import Worker

BLOCK_SIZE = 64
WARM_UP_STEPS, STEPS = 4, 32


def blocks_for(context):
    return (context + WARM_UP_STEPS + STEPS) // BLOCK_SIZE + 1


def start(args):
    allocate = CacheLayout.allocate

    def allocate_filled(layout, *sizes):
        caches = allocate(layout, *sizes)
        for cache in caches:
            if isinstance(cache, torch.Tensor):  # the CPU's stay zeros
                cache.normal_()
        return caches

    with mock.patch.object(CacheLayout, "allocate", allocate_filled):
        return Worker(args)


def seconds_a_step(worker, seqs, context):
    """As in an engine, a step is launched before the last one is read."""
    count, rows = blocks_for(context), list(range(seqs))
    sampling = SamplingSpec(seed=0, max_tokens=WARM_UP_STEPS + STEPS)
    plan = StepPlan(
        rows,
        [1] * seqs,
        [NewRow(row, [row] * (context + 1), context + 1, context, sampling) for row in rows],
        [NewBlocks(row, 0, 0, tuple(range(row * count, (row + 1) * count))) for row in rows],
    )
    if worker.info.num_state_blocks:
        plan.state_moves = [StateMove(row, row, row) for row in rows]
    pending, times = None, []
    for _ in range(WARM_UP_STEPS + STEPS):
        worker.forward(plan)
        if pending is not None:
            pending()
        times.append(time.perf_counter())
        plan, pending = StepPlan(rows, [1] * seqs), worker.sample()
    pending()
    worker.clear()
    return (times[-1] - times[-1 - STEPS]) / STEPS


def least_bytes(found, seqs, context):
    """Its weights, with the experts that even routing would reach, and what it reads of a cache."""
    network, bits = found.network, 0.0
    for weight in network.find(Weight):
        share = 0.0 if weight is network.embedding else 1.0
        if isinstance(weight, Experts):
            share = 1 - (1 - weight.router.routing.top_k / weight.router.count) ** seqs
        bits += share * weight.least_bits(found.weight_format, 16)
    budgets = {
        layer.entries.claim: layer.indexer.budget * layer.indexer.keys.ratio
        for layer in network.find(IndexedAttention)
    }
    each = sum(8 * math.prod(x.shape) for x in network.state_specs if x.shape)  # read and written
    for cache in network.find(KvCache):
        x = cache.spec
        width = x.head_dim * (1 if x.is_plain or x.is_latent else 2 * x.num_kv_heads)
        each += 2 * width * min(context, budgets.get(cache) or x.num_chosen or x.window or context)
    return bits / 8 + seqs * each


def report(model, args, bandwidth):
    options = model.options | {"block_size": BLOCK_SIZE, "max_num_seqs": max(args.seqs)}
    options |= {"max_model_len": BLOCK_SIZE * blocks_for(max(args.contexts))}
    options |= {"num_gpu_blocks_override": max(args.seqs) * blocks_for(max(args.contexts))}
    engine_args = EngineArgs(**options | {"max_num_batched_tokens": 64} | args.options)
    worker, found = start(engine_args), find_for(engine_args, ALONE)[2]
    for seqs in args.seqs:
        times = []
        for context in args.contexts:
            times.append(seconds_a_step(worker, seqs, context))
            line = f"{model.name}, {seqs} x {context:,} tokens: {1e6 * times[-1]:,.0f} us"
            if bandwidth:
                line += (
                    f", {least_bytes(found, seqs, context) / bandwidth / times[-1]:.0%} of memory"
                )
            print(line, flush=True)
        growth = 1e9 * (times[-1] - times[0]) / max(args.contexts[-1] - args.contexts[0], 1)
        print(f"{model.name}, {seqs} sequences: {growth:.2f} us more for each 1,000 tokens")
    worker.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=["deepseek-v3.2", "deepseek-v3"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--seqs", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--contexts", type=int, nargs="+", default=[2048, 8192, 32768, 131072])
    parser.add_argument("--options", type=json.loads, default={}, help="for the engine, as JSON")
    args, bandwidth = parser.parse_args(), None
    if torch.cuda.is_available():
        from benchmarks.gpu.timing import ceilings

        bandwidth, _ = ceilings()
    with tempfile.TemporaryDirectory() as scratch:
        for shape in args.shapes:
            report(find_model(shape, Path(scratch), args.layers), args, bandwidth)


if __name__ == "__main__":
    main()
