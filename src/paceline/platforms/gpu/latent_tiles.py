"""Tile sizes for latent attention. `benchmarks/gpu/latent.py` times the choices around them."""

from paceline.platforms.gpu.kernels.common import padded
from paceline.platforms.gpu.launcher import Chip
from paceline.platforms.gpu.tiles import AttentionTile, LinearTile
from paceline.platforms.tensors import AttentionSpec

# From so many tokens of one sequence in a step, expanding its context costs less than it saves.
LEAST_EXPANDED = 64
EXPANDED_BYTES = 2**30  # the most that one pass's keys and values take
_SPARE_BYTES = 2048  # shared memory beside the tiles, for barriers and sums


def for_absorbed(chip: Chip, spec: AttentionSpec, itemsize: int) -> AttentionTile:
    """Its queries are one token's heads. It is the same for any step, so sums keep their order."""
    heads = min(padded(spec.num_heads), 32 if itemsize == 2 else 16)
    row_bytes = (padded(spec.value_dim) + padded(spec.value_padding)) * itemsize
    return _fit(chip, AttentionTile(heads, 32, 4, 3), row_bytes, row_bytes)


def absorbed_spans(chip: Chip, head_tiles: int) -> tuple[int, int]:
    """How many spans to cut a step's contexts into, and the fewest positions worth a span."""
    if chip.deterministic:
        return 1, 2**30
    return 2 * max(chip.num_processors // head_tiles, 1), 64  # two programs fit on a processor


def for_merging(num_tokens: int) -> tuple[int, int, int]:
    """The spans read at once, their dimensions, and warps. Few tokens have many spans each."""
    return (64, 64, 4) if num_tokens <= 4 else (8, 256, 1)


def expanded_queries(chip: Chip, itemsize: int) -> int:
    """The tokens in a tile. The plan needs it, and does not know the heads' sizes."""
    if itemsize > 2:
        return 16
    return 128 if _is_hopper(chip, itemsize) else 64


def for_expanded(chip: Chip, key_dim: int, value_dim: int, itemsize: int) -> AttentionTile:
    queries, key_bytes = expanded_queries(chip, itemsize), key_dim * itemsize
    position_bytes = key_bytes + padded(value_dim) * itemsize
    if not _is_hopper(chip, itemsize):
        return _fit(chip, AttentionTile(queries, 32, 4, 3), key_bytes, position_bytes)
    tile = AttentionTile(queries, 64, 8, 3)  # ptxas miscompiles chained products with 32 positions
    return _fit(chip, tile, key_bytes, position_bytes, holds_all=True)


def for_heads(chip: Chip, rows: int, n: int, k: int, itemsize: int) -> LinearTile:
    """For one head's product. Few rows get narrow tiles, so that every processor reads weights."""
    if itemsize > 2 or chip.deterministic:
        return LinearTile(32, 32, 32, 4, 2)
    if rows <= 16:
        return LinearTile(16, _dividing(n, 32 if k > 256 else 64), _dividing(k, 128), 4, 4)
    if rows <= 512 or not chip.has_a100_shared_memory:
        return LinearTile(64, _dividing(n, 64), _dividing(k, 64), 4, 3)
    return LinearTile(128, _dividing(n, 128), _dividing(k, 64), 8, 3)


def for_expansion(chip: Chip, n: int, k: int, itemsize: int) -> LinearTile:
    """Its rows are a run of positions."""
    if itemsize > 2 or not chip.has_a100_shared_memory:
        return LinearTile(128, 32, 32, 8, 2)
    width = _dividing(n, 128)
    return LinearTile(128, width, _dividing(k, 64), 8 if width == 128 else 4, 3)


def _is_hopper(chip: Chip, itemsize: int) -> bool:
    return itemsize == 2 and chip.has_hopper_shared_memory


def _dividing(size: int, most: int) -> int:
    """The largest power of two that divides `size`, within the limits of a tile's side."""
    return min(max(size & -size, 16), most)


def _fit(
    chip: Chip, tile: AttentionTile, query_bytes: int, position_bytes: int, holds_all: bool = False
) -> AttentionTile:
    """Gives up pipeline stages, then positions, until the tile fits in shared memory.

    Hopper's products read shared memory as they run, so it `holds_all` stages, and not one less.
    """
    while True:
        buffers = tile.stages if holds_all else max(tile.stages - 1, 1)
        needed = tile.queries * (query_bytes + (0 if holds_all else 4 * tile.positions))
        needed += buffers * tile.positions * position_bytes + _SPARE_BYTES
        if needed <= chip.shared_memory:
            return tile
        if tile.stages > 2:
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.positions > 16:
            tile = tile._replace(positions=tile.positions // 2)
        else:
            return tile._replace(stages=1)
