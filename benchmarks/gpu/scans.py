"""Times a recurrent layer's kernels, to choose the tiles of `platforms/gpu/scan_tiles.py`.

Usage: python -m benchmarks.gpu.scans [SHAPE ...] [--tune]
Each kind of step is replayed as a graph over enough layers to outgrow the L2 cache. Its time is
set against the least that its bytes and its products could take, at the speed of a large copy and
of a large matrix product on the same GPU. With --tune, one kernel's tile varies at a time.
"""

import argparse
from functools import partial
from itertools import product
from unittest import mock

import torch
from triton import OutOfResources

from benchmarks.gpu.timing import by_kernel, ceilings, microseconds
from benchmarks.gpu.tuning import device_ops
from paceline.ops import delta_rule, mamba2, short_conv
from paceline.ops import recurrent_cases as cases
from paceline.ops.recurrent_cases import Line, Step
from paceline.platforms.gpu import scan_tiles
from paceline.platforms.gpu.scan_tiles import ScanTile

# An op, the maker of its cases, and the groups, heads, key_dim and value_dim, or the channels.
SHAPES = {
    "qwen3.5-9b": (delta_rule, cases.delta_rule_case, 16, 32, 128, 128),  # and 35b-a3b
    "qwen3.5-27b": (delta_rule, cases.delta_rule_case, 16, 48, 128, 128),
    "nemotron-3-nano-30b-a3b": (mamba2, cases.mamba2_case, 8, 64, 128, 64),
    "lfm2": (short_conv, cases.short_conv_case, 2048),
}
# The tail, and each sequence's tokens.
STEPS = {
    **{f"decode {seqs}": (1, [1] * seqs) for seqs in (1, 4, 32, 256)},
    **{f"drafts {seqs} x 4": (4, [4] * seqs) for seqs in (1, 32)},
    "mixed 128 + 2 x 400": (1, [1] * 128 + [400] * 2),
    "prefill 8192": (1, [8192]),
}
FOR_TOKENS = [ScanTile(*size, 1, 128) for size in ((32, 2), (32, 4), (64, 4), (64, 8), (128, 8))]
FOR_TOKENS += [ScanTile(16, 1), ScanTile(32, 1), ScanTile(16, 2), ScanTile(64, 4)]
FOR_PREFILL = {
    "for_convolving": [ScanTile(*size) for size in ((16, 4), (32, 4), (32, 8), (64, 8))],
    "for_solving": [ScanTile(64, 4), ScanTile(64, 4, registers=168), ScanTile(64, 8)],
    "for_chunks": [ScanTile(*size) for size in product((16, 32, 64), (4, 8), (2, 3))],
}
LAYERS = 8


def make_step(ops, shape, tail, counts):
    """Returns what launches it, its number of layers, and a layer's least bytes and operations."""
    op, make, *sizes = SHAPES[shape]
    step = Step(tail, [Line(count, 100, tail, seq, seq) for seq, count in enumerate(counts)])
    case, tokens = make(Step(tail, [Line(1, 100, tail, 0, 0)]), *sizes), sum(counts)
    out, x = (ops.pack_activations(torch.randn(tokens, one.shape[1])) for one in case.tensors[:2])
    *tables, plan = (one.to(x.device) for one in (*case.tensors[2:-1], step.plan()))

    def copy(table):  # those with blocks have more axes than weights
        return table.new_zeros(len(counts), *table.shape[1:]) if table.ndim > 2 else table.clone()

    layers = [[*map(copy, tables)] for _ in range(LAYERS * (4 if tokens < 32 else 1))]

    def launch():
        for layer in layers:
            op(ops, out, x, *layer, plan, **case.settings | step.settings)
        return out

    state = 0 if op is short_conv else tables[-1].numel()
    num_bytes = out.nbytes + x.nbytes + 8 * state * len(counts)
    return launch, len(layers), num_bytes, (6 if op is delta_rule else 4) * state * tokens


def tune(ops, launch, layers, rule, tiles):
    def with_tile(tile, call):
        with mock.patch.object(scan_tiles, rule, lambda *_: tile):
            return call()

    ops.warm_up(lambda: [with_tile(tile, launch) for tile in tiles])
    for tile in tiles:
        try:
            result = f"{with_tile(tile, partial(microseconds, ops, launch)) / layers:.1f} us"
        except OutOfResources:
            result = "does not fit"
        print(f"    {rule}: {tile}: {result}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    ops = device_ops()
    bandwidth, speed = ceilings()
    print(f"{bandwidth / 1e9:,.0f} GB/s and {speed / 1e12:,.0f} TFLOP/s. Times are for a layer.")
    for shape, (name, step) in product(args.shapes or SHAPES, STEPS.items()):
        launch, layers, num_bytes, operations = make_step(ops, shape, *step)
        ops.warm_up(launch)
        spent = microseconds(ops, launch) / layers
        memory, compute = 1e6 * num_bytes / bandwidth / spent, 1e6 * operations / speed / spent
        print(f"{shape}, {name}: {spent:.1f} us, {memory:.0%} of memory, {compute:.0%} of compute")
        kernels = by_kernel(ops, launch).items()
        print("   ", ", ".join(f"{k} {1e6 * seconds / layers:.1f}" for k, seconds in kernels))
        if args.tune and SHAPES[shape][0] is not short_conv:
            fitting = [tile for tile in FOR_TOKENS if tile.size <= SHAPES[shape][-1]]
            rules = {"for_tokens": fitting, "for_prepared": [None, *fitting]}
            rules = FOR_PREFILL if name.startswith("prefill") else rules
            for rule, tiles in rules.items():
                tune(ops, launch, layers, rule, tiles)


if __name__ == "__main__":
    main()
