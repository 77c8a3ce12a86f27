"""Times whole decode steps under other tile sizes, to choose those of `platforms/gpu/tiles.py`.

Usage: python -m benchmarks.gpu.tiles SHAPE:BATCH[,BATCH...][:QUANTIZATION] ...
A shape may also be a folder with a config.json. With fp8, the cache is FP8 too.
Chained kernels overlap, so a tile is only judged in place: one kernel's tile varies at a time,
and the best is kept. Prints a JSON line per kernel, with microseconds a layer for each tile.
"""

import contextlib
import functools
import itertools
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from triton import OutOfResources

from benchmarks.compare.models import find_model
from paceline.config import EngineArgs, ModelConfig
from paceline.messages import SamplingSpec
from paceline.models.families import FAMILIES
from paceline.models.layers import Scope
from paceline.models.loading.checkpoint import DummyCheckpoint
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.loader import Loader
from paceline.platforms import select_platform
from paceline.platforms.gpu import tiles
from paceline.platforms.gpu.tiles import AttentionTile, LinearTile
from paceline.platforms.tensors import BatchShape
from paceline.worker.protocol import NewBlocks, NewRow, StepPlan
from paceline.worker.rows import RowWriter

LAYERS, PAGE, LONGEST, SWEEPS = 10, 64, 1700, 2


@functools.cache
def device_ops(quantization):
    args = EngineArgs("unused", kv_cache_dtype="fp8" if quantization == "fp8" else "auto")
    return select_platform("cuda").create_ops(torch.bfloat16, args)


def read_config(folder, layers):
    overrides = {"num_hidden_layers": layers, "vocab_size": 1024}
    return ModelConfig.load(EngineArgs(folder, hf_overrides=overrides))


@functools.lru_cache(1)
def decode_step(folder, quantization, batch, layers):
    ops, rng, config = device_ops(quantization), random.Random(0), read_config(folder, layers)
    model = FAMILIES[config.model_type].declare(Scope(config))
    model.load(Loader(ops, DummyCheckpoint("bfloat16", 0), WeightFormat(quantization), LONGEST + 1))
    lengths = [300] if batch == 1 else [rng.randrange(100, LONGEST) for _ in range(batch)]
    needs = [length // PAGE + 1 for length in lengths]
    free = rng.sample(range(sum(needs)), sum(needs))
    caches = [ops.new_cache(spec, len(free), PAGE) for spec in model.attention_specs]
    for cache in caches:
        cache.copy_(torch.randn_like(cache, dtype=torch.bfloat16))
    writer, sampling = RowWriter(ops, 1024, LONGEST, PAGE), SamplingSpec(seed=0, max_tokens=1)
    rows = list(range(batch))
    new = [NewRow(r, [0], 1, 0, sampling) for r in rows]
    runs = [NewBlocks(r, 0, 0, tuple(free.pop() for _ in range(needs[r]))) for r in rows]
    writer.apply(StepPlan(rows, [1] * batch, new, runs))
    computed = ops.upload(np.array(lengths, np.int32))

    shape = BatchShape(batch, batch, 0)

    def step():
        writer.tables.computed[:batch] = computed
        inputs = ops.gather_inputs(writer.tables, shape, model.attention_specs[:1])
        return model.forward(inputs, caches, None)

    return step


def quantized_candidates(batch, bits):
    if batch == 1:  # a thread takes 16 bytes of each row
        shapes = itertools.product((4, 8, 16), (1, 2, 4, 8))
        return [LinearTile(1, n, 4096 * warps // bits, warps, 2) for n, warps in shapes]
    sizes = [(32, 256, 2), (32, 256, 4), (64, 256, 4), (64, 128, 4), (128, 128, 8), (128, 64, 8)]
    sizes += [(16, 256, 1), (16, 512, 2)] if batch <= 32 else [(64, 64, 4)]
    heights = {min(max(batch, 16), most) for most in (64, 128, 256)}
    tried = (LinearTile(m, *size, 3) for m in sorted(heights) for size in sizes)
    return [None, *(t for t in tried if t.m * t.k <= 16384 and t.m * t.n <= 4096 * t.warps)]


def expert_candidates(mean_rows):
    sizes = [(64, 128, 3), (64, 128, 4), (64, 64, 4), (64, 256, 3), (128, 64, 4), (128, 128, 3)]
    sizes += [(32, 128, 4), (256, 64, 3)]
    heights = (16, 32, 64) if mean_rows <= 32 else (64, 128)
    return [
        LinearTile(m, n, k, 8 if m * n > 8192 else 4, stages)
        for m, (n, k, stages) in itertools.product(heights, sizes)
    ]


def candidates(folder, quantization, batch):
    """Tiles to try, for the attention rules and for each (outputs, inputs) of a weight."""
    config, product = read_config(folder, 1), itertools.product
    [spec] = FAMILIES[config.model_type].declare(Scope(config)).attention_specs
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    if (num_experts := config.get("num_local_experts", config.get("num_experts"))) and batch > 1:
        mean_rows = batch * config.size("num_experts_per_tok") // num_experts
        return {"for_experts": expert_candidates(mean_rows)}
    if batch == 1:
        linear = [
            LinearTile(1, n, 256 * warps, warps, early)
            for n, warps, early in product((2, 4), (2, 4, 8, 16), (1, 2, 4))
        ]
        shapes = [(32, 2, 2), (64, 2, 2), (64, 4, 2), (64, 4, 3), (128, 4, 2), (128, 8, 2)]
        attention = [AttentionTile(16, *shape, 512) for shape in shapes]
        spans = list(product((33, 132), (32, 64, 128, 512)))
    else:
        sizes = [(16, 256, 3), (16, 256, 4), (32, 256, 3), (32, 256, 4), (32, 128, 4)]
        sizes += [(64, 128, 3), (64, 128, 4), (64, 64, 4), (128, 64, 4)]
        linear = [None] + [
            LinearTile(m, n, k, 4, stages)
            for m, (n, k, stages) in product((64, 128), sizes)
            if (m < batch or m == 64) and (m + n) * k * stages < 110_000
        ]
        shapes = [(32, 2, 3), (32, 2, 4), (64, 2, 3), (64, 4, 3), (64, 2, 4), (64, 4, 4)]
        attention = [AttentionTile(16, *s, ahead) for s, ahead in product(shapes, (0, 128, 256))]
        spans = [(target, 64) for target in (16, 33, 49, 66, 99, 132, 264)]
    q_size = spec.num_heads * spec.head_dim
    qkv_size = q_size + 2 * spec.num_kv_heads * spec.head_dim
    weights = [(hidden, inner), (2 * inner, hidden), (hidden, q_size), (qkv_size, hidden)]
    if quantization == "fp8" and batch > 1:
        shapes = [
            (64, 2, 3),
            (64, 2, 4),
            (64, 4, 3),
            (64, 4, 4),
            (32, 1, 4),
            (64, 1, 3),
            (32, 2, 4),
        ]
        attention = [AttentionTile(16, *shape) for shape in shapes]
        sizes = [
            (64, 32, 512, 4, 4),
            (64, 64, 256, 4, 4),
            (64, 64, 256, 4, 3),
            (64, 128, 256, 4, 4),
        ]
        sizes += [(128, 64, 256, 8, 4), (128, 128, 128, 8, 3), (128, 256, 128, 8, 4)] * (batch > 64)
        linear = [None, *(LinearTile(*size) for size in sizes)]
    elif quantization:
        return dict.fromkeys(weights, quantized_candidates(batch, int(quantization[-1])))
    return {"decode_spans": spans, "for_decode": attention} | dict.fromkeys(weights, linear)


def following(choices):
    def overriding(default):  # in every rule for a weight, its shape follows the chip or the rows
        at = 2 if default is tiles.for_linear else 1
        return lambda *args: choices.get(args[at : at + 2], default(*args))

    rules = {name: lambda *_, v=v: v for name, v in choices.items() if isinstance(name, str)}
    for name in ("for_linear", "for_one_row", "for_one_integer_row"):
        rules[name] = overriding(getattr(tiles, name))
    return mock.patch.multiple(tiles, **rules)


def compile_case(case):
    *run, choices = case
    with following(choices), contextlib.suppress(Exception):  # it fails again when timed
        decode_step(*run, 1)()


def microseconds(step):
    replay, times = device_ops(None).capture(step), []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()  # keeps the device busy while the timed one is queued
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / LAYERS)
    return round(statistics.median(times), 2)


def tune(*run):
    step, choices = decode_step(*run, LAYERS), {}
    step()
    for sweep in range(SWEEPS):
        for knob, options in candidates(*run).items():
            timed = []
            for option in options:
                with following(choices | {knob: option}), contextlib.suppress(OutOfResources):
                    timed.append((microseconds(step), option))
            timed.sort(key=lambda pair: pair[0])
            choices[knob] = timed[0][1]
            print(json.dumps({"run": run, "sweep": sweep, "knob": knob, "us": timed}), flush=True)


def main(arguments, scratch):
    runs = [
        (str(find_model(shape, scratch).folder), next(iter(quantization), None), int(batch))
        for shape, batches, *quantization in (argument.split(":") for argument in arguments)
        for batch in batches.split(",")
    ]
    cases = {
        (*run[:2], run[2] == 1, knob, option): (*run, {knob: option})
        for run in runs
        for knob, options in candidates(*run).items()
        for option in options
    }
    # Compiled on all cores first, into Triton's cache on disk.
    with multiprocessing.get_context("spawn").Pool() as pool:
        list(pool.imap_unordered(compile_case, cases.values(), chunksize=2))
    keeps_the_pool_alive = device_ops(None).capture(lambda: torch.ones(1, device="cuda"))  # noqa: F841
    for run in runs:
        tune(*run)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
