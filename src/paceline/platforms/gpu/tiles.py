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
    prefetch: bool = False


class AttentionTile(NamedTuple):
    queries: int
    positions: int
    warps: int
    stages: int
    prefetch: int = 0


def for_linear(
    chip: Chip, rows: int, n: int, k: int, itemsize: int, gated: bool
) -> LinearTile | None:
    """None leaves the product to cuBLAS."""
    if rows == 1:
        return LinearTile(1, 8, min(triton.next_power_of_2(k), 512), 2, 4)
    if itemsize != 2 or chip.shared_memory < 200 * 1024:
        return None
    if rows <= 64:
        return LinearTile(64, 32, 256, 4, 4) if n <= 4096 else LinearTile(64, 64, 128, 4, 4)
    if gated and rows >= 1024 and k <= 2048:
        return LinearTile(128, 256, 64, 8, 3)
    return None


def for_decode(chip: Chip, num_seqs: int, group: int, dim: int, itemsize: int) -> AttentionTile:
    queries = max(triton.next_power_of_2(group), 16)
    return AttentionTile(queries, 64 if dim * itemsize <= 256 else 32, 4, 3, 128)


def for_prefill(chip: Chip, dim: int, itemsize: int) -> AttentionTile:
    if dim * itemsize <= 256 and chip.shared_memory >= 160 * 1024:
        return AttentionTile(128, 64, 8, 3)
    return AttentionTile(64 if dim * itemsize <= 256 else 32, 32, 4, 2)


def decode_spans(chip: Chip, num_seqs: int, num_kv_heads: int) -> tuple[int, int]:
    """How many spans to cut a step's contexts into, and the fewest positions worth a span."""
    return 8 * chip.num_processors // num_kv_heads, 64
