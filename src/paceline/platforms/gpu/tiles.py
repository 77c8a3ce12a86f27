"""Tile sizes, as rules over shapes. The scripts in `benchmarks/gpu` chose them on Hopper.

Where a chip has less shared memory, a tile is cut down until it fits. `tests/support/tile_sweep.py`
compiles every choice for each kind of NVIDIA GPU, and checks it against that GPU's limit.
"""

import functools
from typing import NamedTuple

import triton

from paceline.platforms.gpu.kernels.common import padded
from paceline.platforms.gpu.launcher import Chip

BYTE_GROUP = 128  # the only size of a group for which activations are rounded to bytes
_PREFETCH = 2**15
_SCRATCH_BYTES = 512  # shared memory that a kernel needs beside its tiles, for barriers and sums


class LinearTile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int  # for one row: the runs of `k` columns loaded before the input is ready
    splits: int = 1  # programs that share a tile, each with a run of the inputs
    prefetch: int = 0  # bytes of a program's weights to bring into L2 before the input is ready
    is_flipped: bool = False  # whether the weights are the left operand, even if stored as is


class Product(NamedTuple):
    """What a product's tile depends on."""

    rows: int  # for experts, the mean for each
    n: int
    k: int
    itemsize: int  # an activation's
    bits: int  # a weight's
    is_floating: bool  # whether weights are stored as floats, and not as integers or in words
    has_groups: bool  # whether a row of weights has several scales
    has_function: bool


class AttentionTile(NamedTuple):
    queries: int
    positions: int
    warps: int
    stages: int
    prefetch: int = 0  # positions brought into L2 before the queries are ready


class PipelineTile(NamedTuple):
    """For 128 queries, in kernels/pipelined_attention.py."""

    positions: int
    stages: int


class WordTile(NamedTuple):
    """For 4-bit weights, in kernels/pipelined_matmul.py."""

    m: int
    rest: int  # more rows, in a second part
    n: int
    k: int  # 128 or 256
    warps: int
    stages: int
    splits: int = 1
    programs: int = 1  # that share a processor's registers

    @property
    def height(self) -> int:
        return self.m + self.rest


_SMALL = LinearTile(32, 64, 32, 4, 3)
_LARGE = LinearTile(128, 256, 64, 8, 4)


def for_linear(chip: Chip, product: Product) -> LinearTile | None:
    """None leaves the product to cuBLAS.

    Every tile adds a row's products in the same order, one tensor-core step after another, so
    the choice changes no bit of the result. cuBLAS makes no such promise.
    """
    rows, n, k, itemsize, bits, *_, has_function = product
    if itemsize == 1:
        return _for_bytes(chip, product)
    if not _takes_large_tiles(chip, itemsize):
        return _SMALL if chip.deterministic else None
    if bits < 16:
        return _for_quantized(chip, product)
    if thin := _for_thin(chip, product):
        return thin
    if rows <= 64 or (rows <= 256 and n * k <= 2**23):
        return _for_few_rows(chip, rows, n)
    if has_function and rows >= 1024 and k <= 2048:  # short, so a second pass would show
        return _LARGE
    saves_a_pass = has_function and rows <= 256 and -rows % 128 <= 32  # with nearly full tiles
    return _for_many_rows(chip, rows, n) if chip.deterministic or saves_a_pass else None


@functools.lru_cache(maxsize=1024)
def for_words(chip: Chip, product: Product) -> WordTile | None:
    """What replaces a tile from `for_linear`, for 4-bit weights in words."""
    rows, n, k = product[:3]
    if rows > 1024:  # with more, widening once for cuBLAS costs little
        return None
    if rows <= 64:
        if n >= 128 * chip.num_processors:
            return WordTile(padded(rows), 0, 128, 128, 4, 4, programs=2)
        return WordTile(padded(rows), 0, 64, 128, 4, 3, _splits(chip, product, waves=3), programs=3)

    # To a size that the warm-up has met, so that no later step needs another kernel.
    rows += -rows % (32 if rows <= 256 else 128)

    def cost(tile: WordTile) -> float:
        """Microseconds on an H200, fitted to timings: the waves, and then adding up the splits."""
        programs = -(-rows // tile.height) * -(-n // tile.n) * tile.splits
        each = (tile.height + 50) * k / tile.splits / 27_000
        adding = (tile.splits > 1) * tile.height * tile.splits / 29
        return -(-programs // chip.num_processors) * each + adding

    heights = (128, 0, 4), (64, 32, 4), (128, 32, 3), (128, 64, 3), (256, 0, 3)
    splits = [count for count in (1, 2, 4) if count == 1 or count * 256 <= k]
    tiles = (WordTile(m, rest, 128, 128, 8, s, count) for m, rest, s in heights for count in splits)
    return min(tiles, key=cost)


def for_expert_words(chip: Chip, rows: int) -> WordTile:
    """Likewise for `for_experts`, with so many rows for each on average."""
    if rows <= 8:
        return WordTile(16, 0, 64, 128, 4, 4, programs=4)
    if rows <= 24:
        return WordTile(32, 0, 128, 128, 4, 4, programs=3)
    if rows <= 52:
        return WordTile(64, 0, 128, 128, 8, 4, programs=2)
    return WordTile(128, 0, 256, 128, 8, 4) if rows <= 400 else WordTile(256, 0, 128, 128, 8, 3)


def for_one_row(chip: Chip, n: int, k: int, bits: int) -> LinearTile:
    """Programs are small, so that the next kernel has registers in which to start loading."""
    if bits < 16:
        return LinearTile(1, 4, min(triton.next_power_of_2(k), 1024), 2, 2)
    if k > n:  # few long rows, so each is spread over many threads
        outputs, warps, early = 4 if n >= 4096 else 2, 8, 2
    elif k == 4096 < n:
        outputs, warps, early = 2, 4, 4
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


def _for_bytes(chip: Chip, product: Product) -> LinearTile | None:
    """Both operands are FP8 or int8, so twice the columns fit."""
    rows, n = product[:2]
    if product.has_groups:
        if rows > 256 or chip.deterministic:
            return LinearTile(64, 128, BYTE_GROUP, 4, 3)
        if rows > 64:
            waves = -(-rows // 64) * -(-n // 128) / chip.num_processors
            splits = 1 if waves > 0.75 or product.k < 2048 else 2 if waves > 0.375 else 4
            return LinearTile(64, 128, BYTE_GROUP, 4, 3 + (splits > 1), splits, 2 * _PREFETCH)
        splits = _splits(chip, product, waves=2)
        return LinearTile(padded(rows), 64, BYTE_GROUP, 4, 4, splits, _PREFETCH, True)
    if thin := _for_thin(chip, product):
        return thin
    if rows > 256 and n % 16 == 0 and product.is_floating and not chip.deterministic:
        return None
    tile = _for_few_rows(chip, rows, n) if rows <= 64 else _for_many_rows(chip, rows, n)
    # Shared memory holds both operands' tiles for every stage but the one in registers.
    stage_bytes = (tile.m + tile.n) * 2 * tile.k
    most_stages = 1 + (chip.shared_memory - _SCRATCH_BYTES) // stage_bytes
    prefetch = _PREFETCH if rows <= 256 else 0
    return tile._replace(k=2 * tile.k, stages=min(tile.stages, most_stages), prefetch=prefetch)


def _for_thin(chip: Chip, product: Product) -> LinearTile | None:
    """Up to 32 rows as the right operand, which can be narrow. Splits fill one wave."""
    if product.rows > 32 or chip.deterministic or not chip.has_hopper_shared_memory:
        return None
    splits = _splits(chip, product, waves=1)
    if splits > 1 and product.k <= 1024:  # too short to pay for adding the parts
        return None
    is_wide, depth = product.n > 128 * chip.num_processors, 256 // product.itemsize
    # With more tiles than processors, two programs must fit on one, or there is a second wave.
    stages = 4 if product.n > 64 * chip.num_processors else 6
    prefetch = 0 if is_wide else _PREFETCH
    return LinearTile(padded(product.rows), 64, depth, 4, stages, splits, prefetch, True)


def _for_quantized(chip: Chip, product: Product) -> LinearTile | None:
    """Weights are widened in registers."""
    rows, height = product.rows, min(padded(product.rows), 128)
    splits = _splits(chip, product, waves=3)
    if product.bits == 8 or chip.deterministic:
        if rows > 512 and not chip.deterministic:
            return None
        return LinearTile(height, 64, 128, 4, 3, splits if rows <= 64 else 1)
    if rows > 64:
        if rows > 512:
            return None
        tall = LinearTile(128, 128, 64 if product.n > 8192 else 128, 8, 4)
        programs = -(-rows // tall.m) * -(-product.n // tall.n)
        most = min(chip.num_processors // programs, product.k // 256, 4)
        return tall._replace(splits=2 ** max(most.bit_length() - 1, 0))
    if height == 16 and 32 < product.n / chip.num_processors <= 64:  # nearly one wave
        return LinearTile(height, 64, 128, 4, 4, 1, _PREFETCH)
    return LinearTile(height, 64, 512 if height == 16 else 256, 4, 3, splits, _PREFETCH)


def _splits(chip: Chip, product: Product, waves: int) -> int:
    """The most programs for each tile of 64 outputs that fit in so many waves."""
    most = min(waves * chip.num_processors // -(-product.n // 64), product.k // 256, 8)
    return 1 if chip.deterministic or most < 2 else 2 ** (most.bit_length() - 1)


def for_router(chip: Chip, product: Product) -> LinearTile:
    if not _takes_large_tiles(chip, product.itemsize):
        return _SMALL
    rows = product.rows if product.rows <= 1024 else 8192  # the warm-up meets no size between
    return _for_thin(chip, product) or _for_few_rows(chip, rows, product.n)


def for_experts(chip: Chip, product: Product) -> LinearTile:
    """Few rows are the right operand, which can be narrow."""
    rows, is_widened = product.rows, product.bits < 8 * product.itemsize
    if not chip.has_hopper_shared_memory or product.itemsize == 4:
        return LinearTile(64, 64, BYTE_GROUP, 4, 3) if product.itemsize == 1 else _SMALL
    height = 16 if rows <= 8 else 32
    if rows <= (32 if is_widened else 20) and (is_widened or not chip.deterministic):
        if product.bits == 16:
            return LinearTile(height, 64, 64, 4, 5, is_flipped=True)
        width = 128 if product.bits == 4 or (product.itemsize == 1 and rows > 8) else 64
        return LinearTile(height, width, 128, 4, 3, is_flipped=True)
    if product.itemsize == 1:
        return LinearTile(64, 64 if rows <= 48 else 128, BYTE_GROUP, 4, 3)
    if is_widened:
        return LinearTile(64, 64, 64, 4, 4) if rows <= 48 else LinearTile(128, 128, 64, 8, 3)
    return LinearTile(64, 64, 128, 4, 3) if rows <= 48 else _LARGE


def _takes_large_tiles(chip: Chip, itemsize: int) -> bool:
    return itemsize == 2 and chip.has_hopper_shared_memory


def for_decode(
    chip: Chip, num_seqs: int, num_kv_heads: int, group: int, key_bytes: int, shares: bool
) -> AttentionTile:
    """On Hopper, a processor holds two programs of four stages, three of three, or four of two.

    `shares` is for a step whose prefixes another kernel reads at the same time.
    """
    queries = padded(group)
    positions, warps = 64 if key_bytes <= 256 else 32, min(queries // 8, 4)
    if key_bytes > 512:  # with fewer, the sums for a head of 512 do not fit in registers
        warps = 4
    waves = num_seqs * num_kv_heads / chip.num_processors
    if num_seqs == 1 or key_bytes > 512:
        tile = AttentionTile(queries, positions, warps, 2, 512 if num_seqs == 1 else 0)
    elif not chip.has_hopper_shared_memory:
        tile = AttentionTile(queries, positions, warps, 3, 128)
    elif shares or 3 < waves <= 4 or waves > 7:  # programs hide each other's waits
        tile = AttentionTile(queries, positions, warps, 2, 64)
    elif waves <= 1:
        tile = AttentionTile(queries, positions, warps, 4 if key_bytes == 256 else 3, 128)
    elif waves <= 3 and (waves > 2 or key_bytes == 512):
        tile = AttentionTile(queries, positions, warps, 3, 128)
    else:
        tile = AttentionTile(queries, positions, 4, 4, 64)
    return _fit_attention(chip, tile, group, key_bytes)


def for_prefill(chip: Chip, mean_tokens: int, group: int, key_bytes: int) -> AttentionTile:
    """Its queries are those of a KV head's whole group, for as many tokens as fit."""
    tile = AttentionTile(64 if key_bytes <= 256 else 32, 32, 4 if key_bytes <= 1024 else 8, 2)
    if key_bytes <= 256 and chip.has_a100_shared_memory:
        is_short = chip.deterministic or mean_tokens * group <= 64
        tile = AttentionTile(64, 64, 4, 3) if is_short else AttentionTile(128, 64, 8, 3)
    elif key_bytes == 512 and chip.has_hopper_shared_memory:
        is_short = chip.deterministic or mean_tokens * group <= 64
        tile = AttentionTile(64, 32, 4, 3) if is_short else AttentionTile(128, 32, 8, 3)
    tile = tile._replace(queries=max(tile.queries, triton.next_power_of_2(group)))
    return _fit_attention(chip, tile, group, key_bytes)


def for_pipeline(chip: Chip, portable: AttentionTile, dim: int) -> PipelineTile | None:
    """What replaces a tile from `for_prefill`, for causal attention over a 16-bit cache."""
    if not chip.has_gluon or chip.deterministic or portable.queries != 128:
        return None
    return {128: PipelineTile(128, 2), 256: PipelineTile(64, 2)}.get(dim)


def prefill_parts(chip: Chip, programs: int) -> int:
    """Among how many programs each of so many may share out a long context."""
    return 1 if chip.deterministic else min(max(chip.num_processors // programs, 1), 16)


def for_shared(chip: Chip, group: int, key_bytes: int) -> AttentionTile:
    """Its queries are those of a group of sequences with a shared prefix."""
    return for_prefill(chip, 1, group, key_bytes)


def shared_spans(chip: Chip, num_kv_heads: int) -> int:
    """How many spans to cut a step's shared prefixes into."""
    return max(chip.num_processors // num_kv_heads, 1)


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


def decode_spans(chip: Chip, num_seqs: int, num_kv_heads: int, shares: bool) -> tuple[int, int]:
    """How many spans to cut a step's contexts into, and the fewest positions worth a span."""
    one_wave = max(chip.num_processors // num_kv_heads, 1)
    waves, least = (3, 320) if shares and chip.has_hopper_shared_memory else (2, 64)
    return min(max(waves * one_wave, num_seqs // 2), 8 * one_wave), least
