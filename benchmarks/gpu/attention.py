"""Times attention for prompts and for a shared prefix, under other tiles than the rules choose.

Usage: python -m benchmarks.gpu.attention HEADS,KV_HEADS,DIM[,WINDOW] ...
A prompt's time includes its rotation and its write to the cache.
"""

import sys

import torch

from benchmarks.gpu.tuning import compile_all, device_ops, tune
from paceline.conformance.attention import Paged
from paceline.conformance.rig import Rig
from paceline.platforms.gpu.tiles import AttentionTile, PipelineTile
from paceline.platforms.tensors import AttentionSpec, BatchShape
from paceline.worker.protocol import StepPlan

PAGE = 64
# Sequences, and for each its earlier tokens, its new ones, and those that all share.
PROMPTS = (1, 0, 512, 0), (16, 0, 512, 0), (2, 0, 4096, 0), (1, 16384, 8192, 0)
SHARING = (16, 10_000, 1, 8000), (64, 4300, 1, 4000)
PIPELINES = {64: [(128, 3)], 128: [(128, 2), (128, 3), (64, 4)], 256: [(64, 2)]}
PORTABLE = [(32, 32, 4, 2), (32, 32, 8, 2), (64, 32, 8, 2), (64, 16, 8, 3)]  # for other heads


def make_step(ops, spec, seqs, earlier, count, shared, reads_once=False):
    paged = Paged(Rig("cuda", ops, torch.bfloat16), ops, spec, PAGE, [earlier + count] * seqs)
    for blocks in paged.blocks[1:]:
        blocks[: shared // PAGE] = paged.blocks[0][: shared // PAGE]
    paged.restart()
    paged.cache.normal_()
    paged.writer.apply(StepPlan(list(range(seqs)), [count] * seqs))
    qkv = torch.randn(seqs * count, paged.layer.num_columns, device="cuda").bfloat16()
    shape = BatchShape(seqs * count, seqs, seqs * (count > 1), reads_once)
    layers = 2 if count > 1000 else 8

    def step():
        paged.writer.tables.computed.fill_(earlier)
        batch = ops.gather_inputs(paged.writer.tables, shape, [spec])
        return [ops.attention(qkv, paged.layer, paged.cache, batch) for _ in range(layers)][-1]

    return step, layers


def prepare(argument):
    """Compiles, and returns the arguments of `tune` for each kind of step."""
    heads, kv_heads, dim, *window = map(int, argument.split(","))
    ops, spec, runs = device_ops(), AttentionSpec(heads, kv_heads, dim, dim**-0.5, *window), []
    pipelines = [None, *(PipelineTile(*tile) for tile in PIPELINES.get(dim, ()))]
    portable = [AttentionTile(*tile) for tile in PORTABLE]
    for seqs, earlier, count, _ in PROMPTS:
        step, layers = make_step(ops, spec, seqs, earlier, count, 0)
        seen = (torch.arange(count) + earlier + 1).clamp(max=spec.window or earlier + count).sum()
        work = 4e-9 * seqs * heads * dim * seen
        title = f"{argument}: {seqs} x {count} after {earlier}, {work:.0f} GFLOP"
        options = {"for_pipeline": pipelines} if dim in PIPELINES else {"for_prefill": portable}
        runs.append((ops, title, step, options, layers))
    for sizes in () if window else SHARING:
        title = f"{argument}: {sizes[0]} sequences that share {sizes[3]} of {sizes[1]}"
        step, layers = make_step(ops, spec, *sizes)
        runs.append((ops, f"{title}, each reading all", step, {}, layers))
        options = {"shared_spans": [n * 66 // kv_heads for n in (1, 2, 4)]}
        runs.append((ops, title, *make_step(ops, spec, *sizes, True)[:1], options, layers))
    for _, _, step, options, _ in runs:
        compile_all(ops, step, options)
    return runs


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        for run in prepare(argument):
            tune(*run)
