"""Times latent attention's kernels, to choose the tiles of `platforms/gpu/latent_tiles.py`.

Usage: python -m benchmarks.gpu.latent [SHAPE ...] [--tune]
Each kind of step is replayed as a graph over several layers, without the projections around them.
With --tune, the tile of its main kernel varies.
"""

import argparse
from itertools import product
from unittest import mock

from triton import OutOfResources

from benchmarks.gpu.timing import by_kernel, ceilings, microseconds
from benchmarks.gpu.tuning import device_ops
from paceline.conformance.latent import GLM_FLASH, Sizes, make_layer
from paceline.conformance.rig import Rig, spec
from paceline.platforms.gpu import latent_tiles
from paceline.platforms.gpu.tiles import AttentionTile
from paceline.platforms.schedule import shape_of
from paceline.worker.protocol import NewBlocks, NewRow, StepPlan
from paceline.worker.rows import RowWriter

SHAPES = {
    "glm-4.7-flash": GLM_FLASH,
    "deepseek-v3": Sizes(128, 512, 128, 64, 128, query_rank=1536),
    "deepseek-v3-tp8": Sizes(16, 512, 128, 64, 128, query_rank=1536),
}
# Sequences, and each one's earlier positions and new tokens.
STEPS = [(1, 512, 1), (1, 16384, 1), (16, 16384, 1), (256, 1024, 1), (1, 0, 8192), (8, 0, 1024)]
# Queries, positions, warps and stages.
FOR_ABSORBED = [(32, 32, 4, 3), (32, 32, 4, 4), (32, 64, 4, 3), (32, 64, 8, 3), (16, 32, 4, 3)]
FOR_ABSORBED += [(16, 64, 4, 3), (64, 32, 8, 3)]
FOR_EXPANDED = [(128, 64, 8, 2), (128, 64, 8, 3), (64, 64, 4, 2), (64, 64, 4, 3), (128, 128, 8, 2)]
LAYERS = 4
BLOCK_SIZE = 64


def make_step(ops, sizes, seqs, past, count):
    """Returns what plans the step, and then gives what launches its layers."""
    length, rows = past + count, list(range(seqs))
    each = -(-length // BLOCK_SIZE)
    layer = make_layer(Rig("benchmark", ops, ops._dtype), ops, sizes, length)
    caches = [ops.new_cache(layer.spec, seqs * each, BLOCK_SIZE).normal_() for _ in range(LAYERS)]
    width = sizes.heads * (sizes.nope_dim + sizes.rope_dim)
    queries = caches[0].new_empty(seqs * count, width).normal_()
    writer = RowWriter(ops, seqs, length, BLOCK_SIZE)
    new_rows = [NewRow(row, [0], 1, past, spec()) for row in rows]
    blocks = [NewBlocks(row, 0, 0, tuple(range(row * each, (row + 1) * each))) for row in rows]

    def plan():
        writer.apply(StepPlan(rows, [count] * seqs, new_rows, blocks))
        batch = ops.gather_inputs(writer.tables, shape_of([count] * seqs), [layer.spec])
        ops.synchronize()  # chained kernels read the plan before they wait
        return lambda: [ops.latent_attention(queries, layer, one, batch) for one in caches][-1]

    return plan


def tune(ops, plan, is_prefill):
    for tile in (AttentionTile(*one) for one in (FOR_EXPANDED if is_prefill else FOR_ABSORBED)):
        rules = {"for_expanded" if is_prefill else "for_absorbed": lambda *_, tile=tile: tile}
        if is_prefill:
            rules["expanded_queries"] = lambda *_, tile=tile: tile.queries
        with mock.patch.multiple(latent_tiles, **rules):
            try:
                result = f"{microseconds(ops, plan()) / LAYERS:.1f} us"
            except OutOfResources:
                result = "does not fit"
        print(f"    {tile[:4]}: {result}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    ops = device_ops()
    bandwidth, speed = ceilings()
    print(f"{bandwidth / 1e9:,.0f} GB/s and {speed / 1e12:,.0f} TFLOP/s. Times are for a layer.")
    for shape, (seqs, past, count) in product(args.shapes or SHAPES, STEPS):
        sizes = SHAPES[shape]
        plan = make_step(ops, sizes, seqs, past, count)
        spent = microseconds(ops, launch := plan()) / LAYERS
        num_bytes = 2 * seqs * (past + count) * (sizes.rank + sizes.rope_dim)
        pairs = seqs * count * (past + count / 2) * sizes.heads  # each is counted as if expanded
        operations = 2 * pairs * (sizes.nope_dim + sizes.rope_dim + sizes.value_dim)
        memory, compute = 1e6 * num_bytes / bandwidth / spent, 1e6 * operations / speed / spent
        name = f"{shape}, {seqs} x {count} after {past}"
        print(f"{name}: {spent:.1f} us, {memory:.0%} of memory, {compute:.0%} of compute")
        kernels = by_kernel(ops, launch).items()
        print("   ", ", ".join(f"{k} {1e6 * seconds / LAYERS:.1f}" for k, seconds in kernels))
        if args.tune:
            tune(ops, plan, count > 1)


if __name__ == "__main__":
    main()
