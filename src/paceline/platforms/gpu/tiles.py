"""Tile sizes, as rules over shapes. `benchmarks/gpu/tiles.py` chose them on an H100.

Where a chip has less shared memory, a tile is cut down until it fits. `tests/support/tile_sweep.py`
compiles every choice for each kind of NVIDIA GPU, and checks it against that GPU's limit.
"""

from typing import NamedTuple

import triton

from paceline.platforms.gpu.launcher import Chip

_HOPPER_SHARED_MEMORY = 200 * 1024
_SCRATCH_BYTES = 512  # shared memory that a kernel needs beside its tiles, for barriers and sums


class LinearTile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int  # for one row: the runs of `k` columns loaded before the input is ready


class AttentionTile(NamedTuple):
    queries: int
    positions: int
    warps: int
    stages: int
    prefetch: int = 0  # positions brought into L2 before the queries are ready


_SMALL = LinearTile(32, 64, 32, 4, 3)
_LARGE = LinearTile(128, 256, 64, 8, 4)


def for_linear(
    chip: Chip, rows: int, n: int, k: int, itemsize: int, bits: int, has_function: bool
) -> LinearTile | None:
    """`itemsize` is an activation's, and `bits` a weight's. None leaves the product to cuBLAS.

    Every tile adds a row's products in the same order, one tensor-core step after another, so
    the choice changes no bit of the result. cuBLAS makes no such promise.
    """
    if itemsize == 1:
        return _for_fp8(chip, rows, n)
    if not _takes_large_tiles(chip, itemsize):
        return _SMALL if chip.deterministic else None
    if bits < 16:
        return _for_quantized(chip, rows)
    if rows <= 64 or (rows <= 256 and n * k <= 2**23):
        return _for_few_rows(chip, rows, n)
    if has_function and rows >= 1024 and k <= 2048:  # short, so a second pass would show
        return _LARGE
    saves_a_pass = has_function and rows <= 256 and -rows % 128 <= 32  # with nearly full tiles
    return _for_many_rows(chip, rows, n) if chip.deterministic or saves_a_pass else None


def for_one_row(chip: Chip, n: int, k: int, bits: int) -> LinearTile:
    """Programs are small, so that the next kernel has registers in which to start loading."""
    if bits < 16:
        return LinearTile(1, 4, min(triton.next_power_of_2(k), 1024), 2, 2)
    if k > n:  # few long rows, so each is spread over many threads
        outputs, warps, early = 4 if n >= 4096 else 2, 8, 2
    else:
        outputs, warps = 4, 2 if k <= 2048 else 4 if k % 2048 else 8
        early = 2 if k <= 4096 else 4
        if k == n or (k <= 1024 and n > 32 * chip.num_processors):
            early //= 2
    columns = min(triton.next_power_of_2(k), 256 * warps)
    return LinearTile(1, outputs, columns, max(columns // 256, 1), early)


def for_one_integer_row(chip: Chip, n: int, k: int, bits: int) -> LinearTile:
    """A thread takes 16 bytes of each row."""
    warp_columns = 4096 // bits
    warps = min(triton.next_power_of_2(-(-k // warp_columns)), 4)
    return LinearTile(1, 8 if n >= 16 * chip.num_processors else 4, warps * warp_columns, warps, 1)


def _for_few_rows(chip: Chip, rows: int, n: int) -> LinearTile:
    """The narrowest tile that fits in one wave; failing that, several programs a processor."""
    width = -(-rows // 64) * n / chip.num_processors
    if width <= 16:
        return LinearTile(64, 16, 256, 4, 5 if rows > 64 else 4)
    if width <= 32:
        return LinearTile(64, 32, 256, 4, 4)
    if width <= 64:
        return LinearTile(64, 64, 128, 4, 4)
    if rows <= 64:
        return LinearTile(64, 64, 128, 4, 3)
    return LinearTile(64, 128, 128, 4, 4) if width <= 128 else LinearTile(64, 64, 64, 4, 4)


def _for_many_rows(chip: Chip, rows: int, n: int) -> LinearTile:
    """The largest tile that gives most processors a program."""
    for tile in (_LARGE, LinearTile(128, 128, 64, 8, 4), LinearTile(64, 128, 128, 4, 4)):
        if -(-rows // tile.m) * -(-n // tile.n) >= 0.7 * chip.num_processors:
            return tile
    return _for_few_rows(chip, rows, n)


def _for_fp8(chip: Chip, rows: int, n: int) -> LinearTile | None:
    """Both operands are FP8, so twice the columns fit."""
    if rows > 256 and n % 16 == 0 and not chip.deterministic:
        return None
    tile = _for_few_rows(chip, rows, n) if rows <= 64 else _for_many_rows(chip, rows, n)
    # Shared memory holds both operands' tiles for every stage but the one in registers.
    stage_bytes = (tile.m + tile.n) * 2 * tile.k
    most_stages = 1 + (chip.shared_memory - _SCRATCH_BYTES) // stage_bytes
    return tile._replace(k=2 * tile.k, stages=min(tile.stages, most_stages))


def _for_quantized(chip: Chip, rows: int) -> LinearTile | None:
    if rows > 512 and not chip.deterministic:
        return None
    return LinearTile(min(max(triton.next_power_of_2(rows), 16), 128), 64, 128, 4, 3)


def for_router(chip: Chip, rows: int, n: int, itemsize: int) -> LinearTile:
    return _for_few_rows(chip, rows, n) if _takes_large_tiles(chip, itemsize) else _SMALL


def for_experts(
    chip: Chip, rows: int, itemsize: int, is_quantized: bool, is_fp4: bool
) -> LinearTile:
    """`rows` is the mean for an expert."""
    if not _takes_large_tiles(chip, itemsize):
        return _SMALL
    if is_fp4 and rows <= 8:  # 64 rows, mostly padding, would take four times the weights' bytes
        return LinearTile(16, 64, 128, 4, 3)
    if rows <= 48:
        return LinearTile(64, 64, 128, 4, 3)
    return LinearTile(128, 128 if is_quantized else 256, 64, 8, 3)


def _takes_large_tiles(chip: Chip, itemsize: int) -> bool:
    return itemsize == 2 and chip.shared_memory >= _HOPPER_SHARED_MEMORY


def for_decode(
    chip: Chip, num_seqs: int, num_kv_heads: int, group: int, key_bytes: int
) -> AttentionTile:
    queries = max(triton.next_power_of_2(group), 16)
    positions, warps = 64 if key_bytes <= 256 else 32, min(queries // 8, 4)
    if key_bytes > 512:  # with fewer, the sums for a head of 512 do not fit in registers
        warps = 4
    waves = num_seqs * num_kv_heads / chip.num_processors
    if num_seqs == 1 or key_bytes > 512:
        tile = AttentionTile(queries, positions, warps, 2, 512 if num_seqs == 1 else 0)
    elif waves <= 1 or chip.shared_memory < _HOPPER_SHARED_MEMORY:
        tile = AttentionTile(queries, positions, warps, 3, 128)
    elif waves <= 7:
        tile = AttentionTile(queries, positions, 4, 4, 64)
    else:  # programs hide each other's waits
        tile = AttentionTile(queries, positions, warps, 2, 64)
    return _fit_attention(chip, tile, group, key_bytes)


def for_prefill(chip: Chip, mean_tokens: int, group: int, key_bytes: int) -> AttentionTile:
    """Its queries are those of a KV head's whole group, for as many tokens as fit."""
    tile = AttentionTile(64 if key_bytes <= 256 else 32, 32, 4 if key_bytes <= 512 else 8, 2)
    if key_bytes <= 256 and chip.shared_memory >= 160 * 1024:
        is_short = chip.deterministic or mean_tokens * group <= 64
        tile = AttentionTile(64, 64, 4, 3) if is_short else AttentionTile(128, 64, 8, 3)
    tile = tile._replace(queries=max(tile.queries, triton.next_power_of_2(group)))
    return _fit_attention(chip, tile, group, key_bytes)


def _fit_attention(chip: Chip, tile: AttentionTile, group: int, key_bytes: int) -> AttentionTile:
    """Gives up pipeline stages, then positions, then queries, until the tile fits.

    Shared memory holds the queries, their scores, and keys and values for all stages but one.
    """
    while True:
        rows = tile.queries + 2 * tile.positions * (tile.stages - 1)
        needed = rows * key_bytes + 4 * tile.queries * tile.positions + _SCRATCH_BYTES
        if needed <= chip.shared_memory:
            return tile
        if tile.stages > 2:
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.positions > 16:
            tile = tile._replace(positions=tile.positions // 2)
        elif tile.queries >= 2 * max(group, 16):
            tile = tile._replace(queries=tile.queries // 2)
        else:
            return tile  # the smallest that the kernels take: Triton refuses it if it is too large


def decode_spans(chip: Chip, num_seqs: int, num_kv_heads: int) -> tuple[int, int]:
    """How many spans to cut a step's contexts into, and the fewest positions worth a span."""
    one_wave = max(chip.num_processors // num_kv_heads, 1)
    return min(max(2 * one_wave, num_seqs // 2), 8 * one_wave), 64
