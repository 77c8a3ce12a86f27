"""Time the GPU kernels under other tile sizes, to choose the rules in `platforms/gpu/tiles.py`.

Usage: python benchmarks/gpu_tiles.py [PATTERN ...]. Prints a JSON line for each case whose
label holds one of the patterns. Cases are compiled on all cores first, then timed one by one.
"""

import contextlib
import functools
import itertools
import json
import multiprocessing
import random
import sys
from unittest import mock

import numpy as np
import torch

from paceline.config import EngineArgs
from paceline.messages import SamplingSpec
from paceline.platforms import select_platform
from paceline.platforms.gpu import tiles
from paceline.platforms.gpu.tiles import AttentionTile, LinearTile
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, BatchShape, Norm
from paceline.worker.protocol import NewRow, StepPlan
from paceline.worker.rows import RowWriter

# hidden, intermediate, heads, vocabulary; both have 8 KV heads of 128
SHAPES = {"0.6b": (1024, 3072, 16, 151936), "8b": (4096, 14336, 32, 128256)}


@functools.cache
def device_ops():
    return select_platform("cuda").create_ops(torch.bfloat16, EngineArgs("unused"))


def noise(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, 0.02)


@functools.lru_cache(1)
def linear_chain(shape, kind, rows, timed):
    """Products over enough distinct weights to defeat L2."""
    ops, (hidden, inner, heads, vocab) = device_ops(), SHAPES[shape]
    n, k = {
        "qkv": ((heads + 16) * 128, hidden),
        "out": (hidden, heads * 128),
        "gate": (2 * inner, hidden),
        "down": (hidden, inner),
        "head": (vocab, hidden),
    }[kind]
    count = min(max(10**8 // (n * k), 2), 32) if timed else 1
    activation = "silu_gate" if kind == "gate" else None
    weights = [ops.pack_linear(noise(n, k), None, activation) for _ in range(count)]
    fused = {"residual": noise(rows, n)} if kind in ("out", "down") else {"norm": Norm(noise(k), 1)}
    x, product = noise(rows, k), ops.logits if kind == "head" else ops.linear
    return lambda: [product(x, weight, **fused) for weight in weights][-1], count


@functools.lru_cache(1)
def attention_chain(shape, batch, page, timed):
    ops, rng, heads = device_ops(), random.Random(0), SHAPES[shape][2]
    kind, num_seqs, longest = batch
    lengths = [rng.randint(100, longest) if kind == "uneven" else longest for _ in range(num_seqs)]
    counts = lengths if kind == "prefill" else [1] * num_seqs
    spec, needs = AttentionSpec(heads, 8, 128, 0.088), [-(-n // page) for n in lengths]
    free = rng.sample(range(sum(needs)), sum(needs))
    writer, sampling = RowWriter(ops, 1024, longest, page), SamplingSpec(seed=0, max_tokens=1)
    rows = list(range(num_seqs))
    done = np.subtract(lengths, counts).astype(np.int32)
    new = [NewRow(r, [0], 1, 0, [free.pop() for _ in range(needs[r])], sampling) for r in rows]
    writer.apply(StepPlan(rows, counts, new))
    done = ops.upload(done)
    norms = [Norm(noise(128) + 1, 1e-6)] * 2 if shape == "0.6b" else []
    layer = AttentionLayer(spec, noise(longest, 128).float() * 30, *norms)
    layers = (32 if sum(lengths) < 20000 and kind != "prefill" else 4) if timed else 1
    caches = [ops.new_cache(spec, sum(needs), page).normal_() for _ in range(layers)]
    qkv = noise(sum(counts), (heads + 16) * 128) * 50

    def step():
        writer.tables.computed[:num_seqs] = done
        step_shape = BatchShape(sum(counts), num_seqs, num_seqs * (kind == "prefill"))
        gathered = ops.gather_inputs(writer.tables, step_shape, [spec])
        return [ops.attention(qkv, layer, cache, gathered) for cache in caches][-1]

    return step, layers


def linear_tiles(shape, kind, rows):
    yield None
    if rows == 1:
        for n, (k, warps), early in itertools.product(
            (2, 4, 8), ((1024, 4), (512, 2), (1024, 8)), (1, 4)
        ):
            yield LinearTile(1, n, k, warps, early, True, False)
        yield LinearTile(1, 2, 1024, 4, 1, True, True)
    elif rows <= 256:
        for m in sorted({min(rows, 64), min(rows, 128), min(rows, 32)}):
            for n, k in ((16, 256), (32, 256), (32, 128), (64, 128), (128, 64)):
                if (shape == "8b" or kind == "head") and (m < min(rows, 64) or n == 16):
                    continue
                yield LinearTile(m, n, k, 4, 4, False, False)
                if shape == "0.6b" and kind != "head":
                    yield LinearTile(m, n, k, 4, 4, False, True)
                if rows <= 32 and kind in ("qkv", "gate", "head"):
                    yield LinearTile(m, n, k, 4, 4, True, shape == "0.6b" and kind != "head")
    elif kind == "gate":
        yield LinearTile(128, 256, 64, 8, 3, False, False)
        yield LinearTile(128, 256, 64, 8, 4, False, False)
        yield LinearTile(128, 128, 64, 4, 3, False, False)


def cases():
    for shape in SHAPES:
        kinds = "qkv", "out", "gate", "down", "head"
        for kind, rows in itertools.product(kinds, (1, 16, 32, 64, 128, 256, 8192)):
            for tile in linear_tiles(shape, kind, rows) if (kind, rows) != ("head", 8192) else ():
                yield linear_chain, (shape, kind, rows), {"for_linear": tile}
        for batch in (
            ("even", 1, 256),
            ("even", 1, 8192),
            ("uneven", 32, 2000),
            ("uneven", 200, 1700),
        ):
            for positions, warps, stages in itertools.product((32, 64), (2, 4), (2, 3, 4)):
                tile = AttentionTile(16, positions, warps, stages)
                for spans in ((33, 64), (132, 64), (400, 128), (800, 128), (33, 32), (33, 512)):
                    if batch[1] == 1 or spans[0] > 33:
                        rules = {"for_decode": tile, "decode_spans": spans}
                        yield attention_chain, (shape, batch, 64), rules
    for page, tile, stages in itertools.product(
        (64, 128), ((128, 64, 8), (128, 128, 8), (64, 64, 4), (64, 128, 4), (128, 64, 4)), (2, 3)
    ):
        rules = {"for_prefill": AttentionTile(*tile, stages)}
        yield attention_chain, ("0.6b", ("prefill", 2, 4096), page), rules


@contextlib.contextmanager
def following(rules):
    with mock.patch.multiple(tiles, **{name: lambda *_, v=v: v for name, v in rules.items()}):
        yield


def compile_case(case):
    build, args, rules = case
    with following(rules), contextlib.suppress(Exception):  # reported when the case is timed
        build(*args, False)[0]()


def microseconds(step):
    step()
    replay = device_ops().capture(step)
    times = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()  # keeps the device busy while the timed ones are queued
        start.record()
        replay(), replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 500)
    return float(np.median(times))


def main(patterns):
    chosen = [case for case in cases() if any(p in repr(case[1:]) for p in patterns or [""])]
    with multiprocessing.get_context("fork").Pool() as pool:
        list(pool.imap_unordered(compile_case, chosen, chunksize=4))
    keeps_the_pool_alive = device_ops().capture(lambda: noise(1))  # noqa: F841
    for build, args, rules in chosen:
        step, count = build(*args, True)
        try:
            with following(rules):
                result = {"us": round(microseconds(step) / count, 2)}
        except Exception as error:
            result = {"error": str(error)[-200:]}
        print(json.dumps({"case": args, **rules, **result}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
