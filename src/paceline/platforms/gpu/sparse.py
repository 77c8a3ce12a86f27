"""The ops of sparse attention on a GPU. No launch depends on a context's length.

A step whose scores would pass 256 MiB runs in rounds, sized from the longest possible context so
that they fit a graph. Each token gathers its own entries, even in a prefill, so one kernel serves
every step. A dense kernel would be faster where every entry is chosen.
"""

import math

import torch
import triton

from paceline.ops import sparse
from paceline.platforms.gpu.kernels import entries, sparse_attention
from paceline.platforms.gpu.kernels.choose_entries import (
    LONG_LINE,
    score_entries,
    select_entries,
    shortlist_entries,
)
from paceline.platforms.gpu.kernels.common import padded
from paceline.platforms.gpu.kernels.entries import Pages, Rotation
from paceline.platforms.gpu.launcher import Chip
from paceline.platforms.gpu.model import GpuModelOps

_SCORES_BYTES = 2**28  # a step with more scores than this goes in rounds, some tokens at a time
_MOST_PARTS = 32


@sparse.find_rows.on(GpuModelOps)
def _(
    ops: GpuModelOps, rows: torch.Tensor, schedule: torch.Tensor, *, num_seqs: int
) -> torch.Tensor:
    grid = (-(-len(rows) // 64),)
    ops._launcher.chain(entries.find_rows, grid, rows, schedule, len(rows), num_seqs, 64)
    return rows


@sparse.rotate_heads.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    *tensors: torch.Tensor,
    start: int,
    heads: int,
    dim: int,
    eps: float | None,
    first_rotated: int,
    interleaved: bool,
    backwards: bool,
) -> torch.Tensor:
    x, *_, rotary = tensors
    rotation = _rotation(rotary, dim, eps, first_rotated, interleaved, backwards)
    block = min(max(2048 // rotation.tile, 1), triton.next_power_of_2(heads))
    grid = len(x), -(-heads // block)
    ops._launcher.chain(
        entries.rotate_heads, grid, *tensors, x.shape[1], start, heads, rotation, block
    )
    return x


@sparse.store_entries.on(GpuModelOps)
def _(
    ops: GpuModelOps, cache: torch.Tensor, x: torch.Tensor, slots: torch.Tensor, *, start: int
) -> torch.Tensor:
    grid, sizes = (len(x), -(-cache.shape[2] // 1024)), (x.shape[1], start, _pages(cache), 1024)
    ops._launcher.chain(entries.store_entries, grid, cache, x, slots, *sizes)
    return cache


@sparse.pool_entries.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    *tensors: torch.Tensor,
    ratio: int,
    dim: int,
    overlaps: bool,
    eps: float | None,
    first_rotated: int,
    interleaved: bool,
) -> torch.Tensor:
    cache, _, inputs, input_blocks, positions, *_, rotary = tensors
    rotation = _rotation(rotary, dim, eps, first_rotated, interleaved, False)
    ops._launcher.chain(
        entries.pool_entries,
        (len(positions),),
        *(*tensors, input_blocks.shape[1], _pages(cache, ratio), _pages(inputs)),
        *(ratio, overlaps, rotation, math.gcd(ratio, max(4096 // rotation.tile, 1))),
        num_stages=1,
    )
    return cache


@sparse.choose_entries.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    chosen: torch.Tensor,
    *tensors: torch.Tensor,
    heads: int,
    dim: int,
    ratio: int,
    first_query: int,
    first_weight: int,
) -> torch.Tensor:
    queries, weights, index, blocks, positions, rows = tensors
    launcher, (num_tokens, budget), pages = ops._launcher, chosen.shape, _pages(index, ratio)
    most_entries, chip = blocks.shape[1] * index.shape[1] // ratio, launcher.chip
    block = max(min(32 * triton.next_power_of_2(budget), 8192), 2 * triton.next_power_of_2(budget))
    most_blocks = -(-most_entries // block)
    line_blocks, list_blocks = most_blocks + 2, -(-most_blocks * budget // block)
    at_once = min(max(_SCORES_BYTES // (4 * line_blocks * block), 1), num_tokens)
    scratch = chosen.new_empty((at_once, line_blocks * block))
    shortlists, sizes = None, (ratio, budget, block)
    if 2 * num_tokens <= chip.num_processors and most_blocks > LONG_LINE.value:
        shortlists = chosen.new_empty((at_once, 2, list_blocks * block))
    settings = {"num_warps": min(max(block // 512, 1), 16), "num_stages": 1}

    # Neighbouring tokens share the entries that they load, if they may be of one sequence.
    head_tile, dim_tile, tokens = padded(heads), padded(dim), 1
    row_bytes = dim_tile * queries.itemsize
    if num_tokens > 16 and not chip.deterministic:
        tokens = max(min(16384 // row_bytes, 64) // triton.next_power_of_2(heads), 1)
        head_tile = max(triton.next_power_of_2(heads), 16 // tokens)
    tile = max(min(chip.shared_memory // 8 // row_bytes, 64), 16)
    tile = 1 << tile.bit_length() - 1
    for first in range(0, num_tokens, at_once):
        count = min(at_once, num_tokens - first)
        programs = -(-count // tokens)
        # Even many programs are split, or the one with the longest context would end alone.
        parts = min(max(4 * chip.num_processors // programs, 8), -(-most_entries // tile))
        launcher.chain(
            score_entries,
            (programs, parts),
            *(scratch, *tensors, first, first + count, blocks.shape[1], line_blocks),
            *(queries.shape[1], first_query, 0 if weights is None else weights.shape[1]),
            *(first_weight, heads, dim, ratio, pages, budget),
            *(tokens, head_tile, dim_tile, tile, block),
        )
        lines = shortlists, scratch, positions, rows, first, line_blocks, list_blocks
        if shortlists is not None:
            launcher.chain(shortlist_entries, (count, most_blocks), *lines, *sizes, **settings)
        launcher.chain(select_entries, (count,), chosen, *lines, *sizes, **settings)
    return chosen


@sparse.list_positions.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    listed: torch.Tensor,
    chosen: torch.Tensor,
    positions: torch.Tensor,
    *,
    run: int,
) -> torch.Tensor:
    grid, sizes = (len(listed), -(-listed.shape[1] // 1024)), (chosen.shape[1], run, 1024)
    ops._launcher.chain(sparse_attention.list_positions, grid, listed, chosen, positions, *sizes)
    return listed


@sparse.attend_entries.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    out: torch.Tensor,
    *tensors: torch.Tensor,
    heads: int,
    kv_heads: int,
    key_dim: int,
    first_value: int,
    scale: float,
    ratio: int,
    run: int,
    window: int,
) -> torch.Tensor:
    queries, chosen, cache, blocks, near, near_blocks, *_ = tensors
    launcher, value_dim = ops._launcher, out.shape[1] // heads
    sizes = heads, heads // kv_heads, key_dim, value_dim, first_value
    shape, settings = _attention_tiles(launcher.chip, *sizes, out.itemsize)
    pages, budget = _pages(cache, ratio), 0 if chosen is None else chosen.shape[1]
    most_entries = budget * run or (blocks.shape[1] * pages.entries if pages else 0)
    programs = len(out) * kv_heads * -(-shape.members // shape.member_tile)
    # Several programs on a processor hide each other's look-ups. It holds 16 of their warps.
    resident = launcher.chip.num_processors * 16 // settings["num_warps"]
    parts = min(
        1 if launcher.chip.deterministic else max(resident // programs, 1),
        -(-(most_entries + window) // shape.tile),
        _MOST_PARTS,
    )
    partials, log_masses = out, None
    if parts > 1:
        log_masses = out.new_empty((len(out), parts, heads), dtype=torch.float32)
        partials = log_masses.new_empty((*log_masses.shape, value_dim))
    launcher.chain(
        sparse_attention.attend_entries,
        (programs, parts),
        *(partials, log_masses, *tensors),
        *(0 if table is None else table.shape[1] for table in (blocks, near_blocks)),
        *(scale * math.log2(math.e), queries.shape[1], budget, pages, _pages(near)),
        *(ratio, run, window, shape),
        **settings,
    )
    if parts > 1:
        launcher.chain(
            sparse_attention.merge_parts,
            (len(out) * heads, -(-value_dim // 128)),
            *(out, partials, log_masses, parts, heads, value_dim, _MOST_PARTS, 128),
        )
    return out


def _attention_tiles(
    chip: Chip,
    heads: int,
    members: int,
    key_dim: int,
    value_dim: int,
    first_value: int,
    itemsize: int,
) -> tuple[sparse_attention.Shape, dict[str, int]]:
    """The most heads whose sums fit in registers, and the most entries that fit twice beside."""
    value_tile = padded(value_dim)
    rest_tile = padded(key_dim - value_dim) if key_dim > value_dim else 0
    key_bytes = (value_tile + rest_tile) * itemsize
    entry_bytes = key_bytes + value_tile * itemsize * (first_value > 0)
    is_large = chip.has_hopper_shared_memory and itemsize == 2
    member_tile = min(padded(members), 32 if is_large else 16)
    room = (chip.shared_memory - member_tile * key_bytes) // entry_bytes
    stages = 2 if room >= 48 else 1
    tile = max(min(1 << max(room // 3, 1).bit_length() - 1, 64 if value_tile <= 128 else 32), 16)
    sizes = heads, members, key_dim, value_dim, first_value, value_tile, rest_tile
    warps = 8 if value_tile * itemsize > 512 else 4
    return sparse_attention.Shape(*sizes, member_tile, tile), {
        "num_warps": warps,
        "num_stages": stages,
    }


def _pages(cache: torch.Tensor | None, ratio: int = 1) -> Pages | None:
    if cache is None:
        return None
    return Pages(cache.shape[1] // ratio, cache.shape[2] * ratio, cache.stride(0))


def _rotation(
    rotary: torch.Tensor | None,
    dim: int,
    eps: float | None,
    first: int,
    interleaved: bool,
    backwards: bool,
) -> Rotation:
    count = 0 if rotary is None else rotary.shape[1]
    return Rotation(dim, padded(dim), eps, first, count, interleaved, backwards)
