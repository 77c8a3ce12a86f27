"""Cuts runs of rows, whose lengths only the device knows, into work of one fixed shape.

The rows lie end to end in tiles. An item of work is one run's part of one tile. It computes the
whole tile, and keeps the rows that are its own.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class AttentionPlan(NamedTuple):
    """A step's items, where a run is a sequence's queries."""

    num_items: Any  # int32 []
    item_tiles: Any  # int32 [items]
    item_seqs: Any  # int32 [items]
    starts: Any  # int32 [S]: each sequence's first token in the step
    counts: Any  # int32 [S]
    lengths: Any  # int32 [S]: its context, these tokens included
    blocks: Any  # int32 [S, 1, max blocks]


def query_tile(num_tokens: int) -> int:
    """Large steps are mostly prefills, whose tokens share each load of keys and values."""
    return min(max(num_tokens // 16, 8), 64)


def list_items(
    starts: Array, counts: Array, num_rows: int, tile: int
) -> tuple[Array, Array, Array]:
    """The number of items, then each one's tile and run, in the order of the rows."""
    num_tiles, first = num_rows // tile, starts // tile
    spans = jnp.where(counts > 0, (starts + counts - 1) // tile - first + 1, 0)
    ends, items = spans.cumsum(), jnp.arange(num_tiles + len(counts) - 1)
    runs = run_of(items, ends)
    tiles = first[runs] + items - (ends - spans)[runs]
    return ends[-1], tiles.clip(0, num_tiles - 1), runs


def run_of(places: Array, ends: Array) -> Array:
    """The run that holds each place, given where the runs end. The last one takes the rest."""
    return (places[:, None] >= ends[:-1]).sum(1)
