"""Tile sizes, as rules over shapes. They were chosen by timing on an H100."""

from typing import NamedTuple

import triton

from paceline.platforms.gpu.launcher import Chip


class LinearTile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    fuses_norm: bool
    prefetch: bool


class AttentionTile(NamedTuple):
    queries: int
    positions: int
    warps: int
    stages: int


def for_linear(
    chip: Chip, rows: int, n: int, k: int, itemsize: int, gated: bool
) -> LinearTile | None:
    """None leaves the product to cuBLAS."""
    if rows == 1:
        return LinearTile(1, 2, min(triton.next_power_of_2(k), 1024), 4, 1, True, False)
    if rows <= 16 and itemsize == 2:
        return LinearTile(16, 32, 128, 4, 4, True, False)
    if rows <= 64 and itemsize == 2:
        return LinearTile(64, 32, 128, 4, 3, False, False)
    return None


def for_decode(chip: Chip, group: int, dim: int, itemsize: int) -> AttentionTile:
    queries = max(triton.next_power_of_2(group), 16)
    return AttentionTile(queries, 64 if dim * itemsize <= 256 else 32, 4, 3)


def for_prefill(chip: Chip, dim: int, itemsize: int) -> AttentionTile:
    if dim * itemsize <= 256 and chip.shared_memory >= 160 * 1024:
        return AttentionTile(128, 64, 8, 4)
    return AttentionTile(64 if dim * itemsize <= 256 else 32, 32, 4, 2)


def decode_spans(chip: Chip, num_seqs: int, num_kv_heads: int) -> tuple[int, int]:
    """How many spans to cut a step's contexts into, and the fewest positions worth a span."""
    return max(2 * chip.num_processors // num_kv_heads, 2 * num_seqs), 64
