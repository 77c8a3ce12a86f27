"""The op `attend_entries`. Each token has entries of its own, so a tile holds one token's heads."""

from typing import NamedTuple

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF, await_inputs
from paceline.platforms.gpu.kernels.entries import entry_offsets
from paceline.platforms.gpu.kernels.softmax_tile import load_sinks


class Shape(NamedTuple):
    """A layer's heads and their tiles, which kernels take as the constant S."""

    heads: int
    members: int  # the heads of a group, which share keys and values
    key_dim: int
    value_dim: int
    first_value: int
    value_tile: int  # `value_dim`, padded
    rest_tile: int  # a key's dimensions past `value_dim`, padded; 0 if it has none
    member_tile: int
    tile: int  # entries at a time


@triton.jit
def _num_seen(count: tl.tensor, BUDGET: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Of `count` entries, how many are in a chosen run or in the incomplete one."""
    return tl.minimum(count // RUN, BUDGET) * RUN + count % RUN


@triton.jit
def _seen_entries(
    chosen: tl.tensor, places: tl.tensor, count: tl.tensor, BUDGET: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """The entries at these places among those. The chosen runs come first."""
    is_chosen = places // RUN < tl.minimum(count // RUN, BUDGET)
    runs = tl.load(chosen + places // RUN, is_chosen, 0)
    return tl.where(is_chosen, runs, count // RUN) * RUN + places % RUN


@triton.jit
def list_positions(
    listed: tl.tensor,
    chosen: tl.tensor,
    positions: tl.tensor,
    BUDGET: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token and BLOCK places."""
    WIDTH: tl.constexpr = (BUDGET + 1) * RUN - 1
    token, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    count = tl.load(positions + token) + 1
    seen = _seen_entries(chosen + token * BUDGET, places, count, BUDGET, RUN)
    seen = tl.where(places < _num_seen(count, BUDGET, RUN), seen, -1)
    tl.store(listed + token * WIDTH + places, seen, places < WIDTH)


@triton.jit
def _fold(
    state: tl.tuple,
    q: tl.tensor,
    q_rest: tl.tensor,
    entries: tl.tensor,
    real: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """Fold the entries at these addresses into a running softmax, in base 2."""
    peak, mass, mixed = state
    dims = tl.arange(0, S.value_tile)[None, :]
    keys, wanted = entries[:, None] + group * S.key_dim, real[:, None] & (dims < S.value_dim)
    k = tl.load(keys + dims, wanted, 0.0)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if S.rest_tile > 0:
        rest = S.value_dim + tl.arange(0, S.rest_tile)[None, :]
        k_rest = tl.load(keys + rest, real[:, None] & (rest < S.key_dim), 0.0)
        scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
    v = k
    if S.first_value > 0:
        v = tl.load(entries[:, None] + S.first_value + group * S.value_dim + dims, wanted, 0.0)
    scores = tl.where(real[None, :], scores * scale, MINUS_INF)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mixed = tl.dot(shares.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return new_peak, mass * decay + tl.sum(shares, 1), mixed


@triton.jit(
    do_not_specialize=["block_width", "near_block_width"],
    do_not_specialize_on_alignment=["blocks", "near_blocks"],
)
def attend_entries(
    out: tl.tensor,
    log_masses: tl.tensor,
    queries: tl.tensor,
    chosen: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    near: tl.tensor,
    near_blocks: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    sinks: tl.tensor,
    block_width: tl.tensor,
    near_block_width: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BUDGET: tl.constexpr,
    PAGES: tl.constexpr,
    NEAR: tl.constexpr,
    RATIO: tl.constexpr,
    RUN: tl.constexpr,
    WINDOW: tl.constexpr,
    S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token, tile of a group's heads, and part of the entries.

    With `log_masses` [T, parts, heads], `out` is [T, parts, heads, value_dim], for `merge_parts`.
    """
    TILES: tl.constexpr = (S.members + S.member_tile - 1) // S.member_tile
    PER_TOKEN: tl.constexpr = S.heads // S.members * TILES  # neighbours, so that they share L2
    token, group = tl.program_id(0) // PER_TOKEN, tl.program_id(0) % PER_TOKEN // TILES
    part, parts = tl.program_id(1), tl.num_programs(1)
    members = tl.program_id(0) % TILES * S.member_tile + tl.arange(0, S.member_tile)
    heads, is_member = group * S.members + tl.minimum(members, S.members - 1), members < S.members
    dims, lanes = tl.arange(0, S.value_tile)[None, :], tl.arange(0, S.tile)
    await_inputs(PDL)
    row = tl.load(rows + token)
    length = tl.where(row >= 0, tl.load(positions + token) + 1, 0)

    own = queries + token.to(tl.int64) * WIDTH + heads[:, None] * S.key_dim
    q, q_rest = tl.load(own + dims, dims < S.value_dim, 0.0), None
    if S.rest_tile > 0:
        rest = S.value_dim + tl.arange(0, S.rest_tile)[None, :]
        q_rest = tl.load(own + rest, rest < S.key_dim, 0.0)
    peak, mass = (
        tl.full((S.member_tile,), -1e30, tl.float32),
        tl.full((S.member_tile,), 0, tl.float32),
    )
    if sinks is not None:
        peak = tl.where(part == 0, load_sinks(sinks, heads), peak)
        mass = tl.where(part == 0, 1.0, mass)
    state = peak, mass, tl.full((S.member_tile, S.value_tile), 0, tl.float32)

    if cache is not None:
        count = length // RATIO
        end = count if chosen is None else _num_seen(count, BUDGET, RUN)
        for at in range(part * S.tile, end, parts * S.tile):
            entries = at + lanes
            real = entries < end
            if chosen is not None:
                own_runs = chosen + token.to(tl.int64) * BUDGET
                entries = _seen_entries(own_runs, entries, count, BUDGET, RUN)
            offsets = entry_offsets(blocks + row * block_width, entries, real, PAGES)
            state = _fold(state, q, q_rest, cache + offsets, real, group, scale, S)
    if near is not None:  # from the last part down, since the first ones may have had more to do
        start = tl.maximum(length - WINDOW, 0) + (parts - 1 - part) * S.tile
        for at in range(start, length, parts * S.tile):
            seen = at + lanes
            places = entry_offsets(near_blocks + row * near_block_width, seen, seen < length, NEAR)
            state = _fold(state, q, q_rest, near + places, seen < length, group, scale, S)

    peak, mass, mixed = state
    mass = tl.maximum(mass, 1e-30)  # a part can be empty
    lines = (token.to(tl.int64) * parts + part) * S.heads + heads
    wanted = is_member[:, None] & (dims < S.value_dim)
    tl.store(out + lines[:, None] * S.value_dim + dims, mixed * (1 / mass)[:, None], wanted)
    if log_masses is not None:
        tl.store(log_masses + lines, peak + tl.log2(mass), is_member)


@triton.jit(do_not_specialize=["parts"])
def merge_parts(
    out: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token, head and BLOCK dimensions."""
    token, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    each, dims = tl.arange(0, MOST_PARTS)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    lines = (token.to(tl.int64) * parts + each) * HEADS + head
    await_inputs(PDL)
    logs = tl.load(log_masses + lines, each < parts, MINUS_INF)
    values = tl.load(
        partials + lines * DIM + dims[None, :], (each < parts) & (dims[None, :] < DIM), 0.0
    )
    shares = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(shares * values, 0) / tl.sum(shares)
    tl.store(out + tl.program_id(0).to(tl.int64) * DIM + dims, mixed, dims < DIM)
