"""Writes the row tables, and reads a step's inputs from them."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from paceline.platforms.tensors import ScheduleColumn
from paceline.platforms.tpu.buckets import padded
from paceline.platforms.tpu.cells import program
from paceline.platforms.tpu.programs.work import list_items, query_tile, run_of

_BATCH = 1024


def batches(
    shape: tuple[int, ...], indices: np.ndarray, values: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Flat indices as coordinates [axes, n], with their values, always as many at a time.

    Padding lies out of bounds. A flat view would do without coordinates, but on a TPU it is a copy.
    """
    for at in range(0, len(indices), _BATCH):
        part = slice(at, at + _BATCH)
        rows, columns = np.divmod(indices[part], int(np.prod(shape[1:])))
        places = np.stack([rows, columns][: len(shape)], axis=1).astype(np.int32)
        yield padded(places, _BATCH, shape[0]).T, padded(values[part], _BATCH)


@program(updates=1)
def write(table: Array, places: Array, values: Array) -> tuple[Array]:
    return (table.at[tuple(places)].set(values, mode="drop"),)


def scheduled(schedule: Array, column: ScheduleColumn, num_seqs: int) -> Array:
    """A column's leading lines, with zeros past the table's end."""
    lines = schedule[:num_seqs, int(column)]
    return jnp.pad(lines, (0, num_seqs - len(lines)))


@program(updates=1)
def gather_inputs(
    computed: Array,
    schedule: Array,
    tokens: Array,
    blocks: Array,
    *,
    num_tokens: int,
    num_seqs: int,
    block_size: int,
) -> tuple[Array, ...]:
    """Returns `computed`, and what block tables share of a `Batch` and of an `AttentionPlan`.

    Then come the slots of each block table, and the scheduled rows of each.
    """
    rows = scheduled(schedule, ScheduleColumn.ROW, num_seqs)
    starts = scheduled(schedule, ScheduleColumn.START, num_seqs)
    counts = scheduled(schedule, ScheduleColumn.COUNT, num_seqs)
    before, places = computed[rows], jnp.arange(num_tokens)
    seqs, is_real = run_of(places, counts.cumsum()), places < counts.sum()
    positions = jnp.where(is_real, before[seqs] + places - starts[seqs], 0)
    blocks = blocks.reshape(-1, len(computed), blocks.shape[1])
    slots = blocks[:, rows[seqs], positions // block_size] * block_size + positions % block_size
    items = list_items(starts, counts, num_tokens, query_tile(num_tokens))
    return (
        computed.at[rows].add(counts),
        jnp.where(is_real, tokens[rows[seqs], positions], 0),
        positions,
        jnp.where(counts > 0, starts + counts - 1, 0),
        *(*items, starts, counts, before + counts),
        *jnp.where(is_real, slots, -1),
        *blocks[:, rows, None],
    )
