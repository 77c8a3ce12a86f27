"""Fills the plain caches of sparse attention. `ops/sparse.py` defines the ops and the entries."""

from typing import NamedTuple

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels import common
from paceline.platforms.gpu.kernels.common import MINUS_INF, await_inputs


class Pages(NamedTuple):
    """The layout of a plain cache, which kernels take as a constant."""

    entries: int  # in a block
    width: int  # of an entry
    stride: int  # from one block to the next


class Rotation(NamedTuple):
    """A head's norm and rotation, which kernels take as the constant R."""

    dim: int
    tile: int  # `dim`, padded
    eps: float | None
    first: int  # of the dimensions that rotate
    rotated: int  # how many do
    interleaved: bool
    backwards: bool


@triton.jit
def entry_offsets(
    blocks: tl.tensor, entries: tl.tensor, real: tl.tensor, PAGES: tl.constexpr
) -> tl.tensor:
    """Where entries start in their cache. `blocks` are their sequence's."""
    block = tl.load(blocks + entries // PAGES.entries, real, 0)
    return block.to(tl.int64) * PAGES.stride + entries % PAGES.entries * PAGES.width


@triton.jit(do_not_specialize=["num_tokens", "num_seqs"])
def find_rows(
    rows: tl.tensor,
    schedule: tl.tensor,
    num_tokens: tl.tensor,
    num_seqs: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    found = tl.full((BLOCK,), -1, tl.int32)
    await_inputs(PDL)
    for first in range(0, num_seqs, BLOCK):
        seqs = first + tl.arange(0, BLOCK)[None, :]
        listed, line = seqs < num_seqs, schedule + seqs * common.SCHEDULE_WIDTH
        places = tokens[:, None] - tl.load(line + common.START, listed, 0)
        is_own = (places >= 0) & (places < tl.load(line + common.COUNT, listed, 0))
        own = tl.where(is_own, tl.load(line + common.ROW, listed, 0), -1)
        found = tl.maximum(found, tl.max(own, 1))
    tl.store(rows + tokens, found, tokens < num_tokens)


@triton.jit
def _norm_and_rotate(
    x: tl.tensor, position: tl.tensor, gain: tl.tensor, rotary: tl.tensor, R: tl.constexpr
) -> tl.tensor:
    """float32 heads [n, R.tile], with zeros past R.dim."""
    dims = tl.arange(0, R.tile)[None, :]
    if R.eps is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / R.dim + R.eps)
        if gain is not None:
            x *= tl.load(gain + dims, dims < R.dim, 0.0).to(tl.float32)
    if rotary is not None:
        HALF: tl.constexpr = R.rotated // 2
        rotates = (dims >= R.first) & (dims < R.first + R.rotated)
        places = tl.where(rotates, dims - R.first, 0)
        if R.interleaved:
            pairs, leads = places // 2, places % 2 == 0
            partners = dims + tl.where(leads, 1, -1)
        else:
            pairs, leads = places % HALF, places < HALF
            partners = dims + tl.where(leads, HALF, -HALF)
        cosines = rotary + position * R.rotated + pairs
        cos, sin = tl.load(cosines, rotates, 1.0), tl.load(cosines + HALF, rotates, 0.0)
        sin *= tl.where(leads, -1.0, 1.0) * (-1.0 if R.backwards else 1.0)
        x = (
            x * cos
            + tl.gather(x, tl.broadcast_to(tl.where(rotates, partners, dims), x.shape), 1) * sin
        )
    return x


@triton.jit
def rotate_heads(
    x: tl.tensor,
    positions: tl.tensor,
    gain: tl.tensor,
    rotary: tl.tensor,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    HEADS: tl.constexpr,
    R: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token and BLOCK heads."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, R.tile)[None, :]
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    own, real = x + token * WIDTH + START + heads * R.dim + dims, (heads < HEADS) & (dims < R.dim)
    await_inputs(PDL)
    values = tl.load(own, real, 0.0).to(tl.float32)
    values = _norm_and_rotate(values, tl.load(positions + token), gain, rotary, R)
    tl.debug_barrier()  # in a small tile, several warps read the element that one of them writes
    tl.store(own, values, real)


@triton.jit
def store_entries(
    cache: tl.tensor,
    x: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    PAGES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token and BLOCK columns."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    slot = tl.load(slots + token).to(tl.int64)
    real = (columns < PAGES.width) & (slot >= 0)
    target = cache + slot // PAGES.entries * PAGES.stride + slot % PAGES.entries * PAGES.width
    tl.store(target + columns, tl.load(x + token * WIDTH + START + columns, real), real)


@triton.jit(do_not_specialize=["block_width"], do_not_specialize_on_alignment=["input_blocks"])
def pool_entries(
    cache: tl.tensor,
    slots: tl.tensor,
    inputs: tl.tensor,
    input_blocks: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    rotary: tl.tensor,
    block_width: tl.tensor,
    PAGES: tl.constexpr,
    INPUTS: tl.constexpr,
    RATIO: tl.constexpr,
    OVERLAPS: tl.constexpr,
    R: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token, which works only if it ends an entry. BLOCK divides RATIO."""
    token = tl.program_id(0)
    await_inputs(PDL)
    row, end = tl.load(rows + token), tl.load(positions + token) + 1
    if (row < 0) | (end % RATIO != 0):
        return

    first, dims = end - RATIO, tl.arange(0, R.tile)[None, :]
    peak = tl.full((1, R.tile), MINUS_INF, tl.float32)
    mass, pooled = tl.full((1, R.tile), 0, tl.float32), tl.full((1, R.tile), 0, tl.float32)
    for at in range(tl.maximum(first - RATIO, 0) if OVERLAPS else first, end, BLOCK):
        seen = at + tl.arange(0, BLOCK)[:, None]
        columns = dims + tl.where(at >= first, R.dim, 0) if OVERLAPS else dims
        own = inputs + entry_offsets(input_blocks + row * block_width, seen, seen >= 0, INPUTS)
        values = tl.load(own + columns, dims < R.dim, 0.0).to(tl.float32)
        gates = tl.full((BLOCK, R.tile), 0, tl.float32)
        if bias is not None:
            GATES: tl.constexpr = INPUTS.width // 2
            gates = tl.load(own + GATES + columns, dims < R.dim, 0.0).to(tl.float32)
            gates += tl.load(bias + seen % RATIO * GATES + columns, dims < R.dim, 0.0)
        new_peak = tl.maximum(peak, tl.max(gates, 0, keep_dims=True))
        shares, decay = tl.exp(gates - new_peak), tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(shares, 0, keep_dims=True)
        pooled = pooled * decay + tl.sum(shares * values, 0, keep_dims=True)
        peak = new_peak
    pooled = _norm_and_rotate(pooled / mass, first, gain, rotary, R)
    entry = (tl.load(slots + token) // RATIO).to(tl.int64)
    target = cache + entry // PAGES.entries * PAGES.stride + entry % PAGES.entries * PAGES.width
    tl.store(target + dims, pooled, dims < R.dim)
