"""Checks attention over several block tables that share memory, and over freed blocks."""

import math
import random
from collections.abc import Sequence

from paceline.conformance.rig import Rig, padded_shape, spec
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, SharedCache, Tensor
from paceline.worker.protocol import NewBlocks, NewRow, StepPlan
from paceline.worker.rows import RowWriter

_WINDOW = 21


def check_shared_memory_and_freed_blocks(
    rig: Rig, block_size: int, is_overlaid: bool = False
) -> None:
    """Row 2 fills its blocks with NaN, and one of them replaces each block that a window frees.

    If overlaid, table 0 has two layers with heads of another size, side by side in its blocks.
    """
    long = block_size + _WINDOW + 9
    width = -(-(long + 12) // block_size)
    windows = None, _WINDOW, _WINDOW
    bundles = [[AttentionSpec(4, 2, 32, 0.2, window)] for window in windows]
    if is_overlaid:
        bundles[0] = [AttentionSpec(2, 1, 64, 0.125), AttentionSpec(2, 1, 16, 0.25)]
    specs = [*bundles[0], *bundles[1]]
    blocks = random.Random(0).sample(range(9 * width), 9 * width)
    runs = [
        NewBlocks(row, table, 0, tuple(blocks.pop() for _ in range(width)))
        for row in range(3)
        for table in range(3)
    ]

    def procedure(ops: Ops) -> Sequence[Tensor]:
        if is_overlaid:
            memory = ops.new_overlaid_caches(bundles, 9 * width, block_size)
        else:
            memory = [[ops.new_cache(specs[0], 9 * width, block_size)]] * 3
        layers = [
            (AttentionLayer(one, None), SharedCache(own, table))
            for table, bundle in enumerate(bundles)
            for one, own in zip(bundle, memory[table], strict=True)
        ]
        writer = RowWriter(ops, 5, width * block_size, block_size, windows)
        new_rows = [NewRow(row, [0], 1, 0, spec()) for row in range(3)]
        writer.apply(StepPlan(new_rows=new_rows, new_blocks=runs))

        def step(counts: dict[int, int], padding: int = 0, scale: float = 1.5) -> list[Tensor]:
            writer.apply(StepPlan(list(counts), list(counts.values())))
            tokens, shape = sum(counts.values()), padded_shape(list(counts.values()), padding)
            batch = ops.gather_inputs(writer.tables, shape, specs)
            results = []
            for seed, (layer, cache) in enumerate(layers, tokens):
                values = rig.random(shape.num_tokens, layer.num_columns, seed=seed) * scale
                out = ops.attention(ops.pack_activations(values), layer, cache, batch)
                results.append(ops.first_rows(out, tokens))
            return results

        step({2: block_size}, scale=math.nan)
        results = step({1: 3, 0: long})
        poisoned = runs[-1].blocks[:1] * ((long + 1 - _WINDOW) // block_size)
        writer.apply(StepPlan(new_blocks=[NewBlocks(0, table, 0, poisoned) for table in (1, 2)]))
        return [*results, *step({0: 1, 1: 1}, padding=1), *step({1: 1, 0: 11}, padding=2)]

    rig.assert_close(procedure, oracle=rig.attention_oracle())
