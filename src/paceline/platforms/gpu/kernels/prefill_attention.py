"""Attention for sequences with several tokens in the step, all read from the cache."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs, exit_early
from paceline.platforms.gpu.kernels.inputs import ITEM_WIDTH
from paceline.platforms.gpu.kernels.softmax_tile import (
    attend,
    first_tile,
    load_sinks,
    prefetch_pages,
)

_LEAST_SPAN = tl.constexpr(256)


@triton.jit
def _join_parts(
    lines: tl.tensor, real: tl.tensor, parts: tl.tensor, SIZE: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mass and the weighted values of all parts, added in a fixed order."""
    peak, mass = tl.full(lines.shape, -1e30, tl.float32), tl.zeros(lines.shape, tl.float32)
    mixed, dims = tl.zeros((lines.shape[0], DIM), tl.float32), tl.arange(0, DIM)[None, :]
    for part in range(parts):
        own = lines + part * SIZE
        own_peak = tl.load(own + DIM, real, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, own_peak)
        weight, decay = tl.exp2(own_peak - new_peak), tl.exp2(peak - new_peak)
        mass = mass * decay + weight * tl.load(own + DIM + 1, real, 1.0, cache_modifier=".cg")
        mixed = mixed * decay + weight * tl.load(own + dims, real, 0.0, cache_modifier=".cg")
        peak = new_peak
    return tl.reshape(mass, (lines.shape[0],)), mixed


@triton.jit
def _own_span(length: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The parts that so many positions are cut into, and where this program's begins and ends."""
    parts = tl.maximum(tl.minimum(tl.num_programs(1), length // _LEAST_SPAN), 1)
    span = tl.cdiv(tl.cdiv(length, parts), TILE) * TILE
    return parts, tl.program_id(1) * span, tl.minimum((tl.program_id(1) + 1) * span, length)


@triton.jit(do_not_specialize=["block_width"])
def prefill_attention(
    queries: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    items: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    sees_ahead: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    block_width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    GAP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per KV head and tile of tokens. With no `out`, results replace the queries.

    Tiles of keys start at fixed positions, so a query's result does not depend on its neighbours.
    With `partials`, the programs along the grid's second axis share a long context, as few tokens
    would otherwise leave most processors idle. Each has room there for QUERY_TILE * (DIM + 4).
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, item = tl.program_id(0) % KV_HEADS, items + tl.program_id(0) // KV_HEADS * ITEM_WIDTH
    row, start = tl.load(item), tl.load(item + 1)
    count, position = tl.load(item + 2), tl.load(item + 3)
    if count == 0:
        exit_early(PDL)
        return
    blocks += row * block_width
    if PDL and partials is not None:  # noqa: SIM102 (a constant, then a value on the device)
        if tl.num_programs(1) > 1:  # with so few programs, each tile would wait for memory
            _, begin, stop = _own_span(position // TILE * TILE, TILE)
            ahead = tl.minimum(stop, begin + 2 * _LEAST_SPAN)
            prefetch_pages(cache, blocks, kv_head, begin, ahead, KV_HEADS, PAGE, DIM, GAP)
    await_inputs(PDL)

    lanes, dims = tl.arange(0, QUERY_TILE)[:, None], tl.arange(0, DIM)[None, :]
    tokens = lanes // GROUP
    addresses = queries + (start.to(tl.int64) * HEADS + kv_head * GROUP) * HEAD_DIM
    addresses += (tokens * HEADS + lanes % GROUP) * HEAD_DIM + dims
    real = (tokens < count) & (dims < HEAD_DIM)
    q = tl.load(addresses, real, 0.0)

    peak = tl.full((QUERY_TILE,), -1e30, tl.float32)
    mass = tl.zeros((QUERY_TILE,), tl.float32)
    mixed = tl.zeros((QUERY_TILE, DIM), tl.float32)
    if sinks is not None:
        peak = load_sinks(sinks, kv_head * GROUP + tl.arange(0, QUERY_TILE) % GROUP)
        mass += 1
    if CAUSAL:
        own, masked_from, end = position + tokens, position // TILE * TILE, position + count
    else:
        end = tl.load(item + 4)
        own, masked_from = end if WINDOW is None else position + tokens, end // TILE * TILE
    reach = None
    if sees_ahead is not None:
        reach = own + tl.load(sees_ahead + start + tokens, tokens < count, 0)
        end += tl.load(sees_ahead + start + count - 1)
    if WINDOW is None:
        begin, stop = 0, masked_from
        if partials is not None:  # the first part also takes the sinks and the masked tiles
            part = tl.program_id(1)
            parts, begin, stop = _own_span(masked_from, TILE)
            if part >= parts:
                return
            peak, mass = tl.where(part == 0, peak, -1e30), tl.where(part == 0, mass, 0.0)
            end = tl.where(part == 0, end, masked_from)
        peak, mass, mixed = attend(
            q, peak, mass, mixed, cache, blocks, kv_head, begin, stop, None, None,
            scale, KV_HEADS, PAGE, GAP, TILE, None, SOFTCAP,
        )  # fmt: skip
    else:
        masked_from = first_tile(position, WINDOW, TILE)
    peak, mass, mixed = attend(
        q, peak, mass, mixed, cache, blocks, kv_head, masked_from, end, own, position,
        scale, KV_HEADS, PAGE, GAP, TILE, WINDOW, SOFTCAP, not CAUSAL and WINDOW is not None, reach,
    )  # fmt: skip
    if partials is not None:  # noqa: SIM102 (a constant, then a value on the device)
        if parts > 1:
            SIZE: tl.constexpr = QUERY_TILE * (DIM + 4)
            lines = partials + tl.program_id(0) * tl.num_programs(1) * SIZE + lanes * (DIM + 4)
            tl.store(lines + part * SIZE + dims, mixed, tokens < count)
            tl.store(lines + part * SIZE + DIM, peak[:, None], tokens < count)
            tl.store(lines + part * SIZE + DIM + 1, mass[:, None], tokens < count)
            tl.debug_barrier()  # every warp has stored before one thread announces it
            if tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") < parts - 1:
                return
            tl.store(arrivals + tl.program_id(0), 0)
            mass, mixed = _join_parts(lines, tokens < count, parts, SIZE, DIM)
    if cache_scales is not None:
        mixed *= tl.load(cache_scales + 1)
    if out is not None:
        heads = (start.to(tl.int64) + tokens) * HEADS + kv_head * GROUP + lanes % GROUP
        addresses, real = out + heads * VALUE_DIM + dims, real & (dims < VALUE_DIM)
    tl.store(addresses, mixed * (1 / mass)[:, None], real)
