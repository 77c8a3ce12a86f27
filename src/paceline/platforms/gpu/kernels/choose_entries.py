"""The op `choose_entries`: one kernel scores the index, and the next keeps each token's best.

Scores pass between them as int32 keys in the same order, in a line of `scratch` for each token.
The best are found with no sort: bisection finds a threshold, and those above it are moved together.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs, ordered_bits
from paceline.platforms.gpu.kernels.entries import entry_offsets

_LOWEST = tl.constexpr(-(2**31))
_HIGHEST = tl.constexpr(2**31 - 1)
_FLOAT_PASSES = tl.constexpr(24)
LONG_LINE = tl.constexpr(3)  # blocks; one program is quick enough for a line of no more


@triton.jit(
    do_not_specialize=["first_token", "end_token", "block_width", "line_blocks"],
    do_not_specialize_on_alignment=["blocks"],
)
def score_entries(
    scratch: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    index: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    block_width: tl.tensor,
    line_blocks: tl.tensor,
    QUERIES_WIDTH: tl.constexpr,
    FIRST_QUERY: tl.constexpr,
    WEIGHTS_WIDTH: tl.constexpr,
    FIRST_WEIGHT: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    RATIO: tl.constexpr,
    PAGES: tl.constexpr,
    BUDGET: tl.constexpr,
    TOKENS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens, one sequence after another, and a share of the entries.

    A line of `scratch` has `line_blocks * BLOCK` words. A token that can keep all is not scored.
    """
    start = first_token + tl.program_id(0) * TOKENS
    tokens, lanes = start + tl.arange(0, TOKENS), tl.arange(0, TOKENS * HEAD_TILE)[None, :]
    owners, heads = (start + lanes // HEAD_TILE).to(tl.int64), lanes % HEAD_TILE
    real, dims = (owners < end_token) & (heads < HEADS), tl.arange(0, DIM_TILE)
    await_inputs(PDL)
    own_rows = tl.load(rows + tokens, tokens < end_token, -1)
    counts = (tl.load(positions + tokens, tokens < end_token, 0) + 1) // RATIO
    waiting = tl.where((own_rows >= 0) & (counts > BUDGET), own_rows, -1)
    row = tl.max(waiting)
    if row < 0:
        return

    columns = FIRST_QUERY + heads * DIM + dims[:, None]
    q = tl.load(queries + owners * QUERIES_WIDTH + columns, real & (dims[:, None] < DIM), 0.0)
    if weights is not None:
        factors = tl.load(weights + owners * WEIGHTS_WIDTH + FIRST_WEIGHT + heads, real, 0.0)
    lines = scratch + (tokens - first_token).to(tl.int64)[None, :] * line_blocks * BLOCK
    while row >= 0:
        ends = tl.where(waiting == row, counts, 0)
        end = tl.max(ends)
        for at in range(tl.program_id(1) * TILE, end, tl.num_programs(1) * TILE):
            entries = at + tl.arange(0, TILE)[:, None]
            offsets = entry_offsets(blocks + row * block_width, entries, entries < end, PAGES)
            k = tl.load(
                index + offsets + dims[None, :], (entries < end) & (dims[None, :] < DIM), 0.0
            )
            scores = tl.maximum(tl.dot(k, q, input_precision="ieee"), 0.0)
            if weights is not None:
                scores *= factors.to(tl.float32)
            totals = tl.sum(tl.reshape(scores, (TILE, TOKENS, HEAD_TILE)), 2)
            keys = tl.where(totals == 0, 0, ordered_bits(totals.to(tl.int32, bitcast=True)))
            tl.store(lines + entries, keys, entries < ends[None, :])
        waiting = tl.where(waiting == row, -1, waiting)
        row = tl.max(waiting)


@triton.jit
def _score_of(key: tl.tensor) -> tl.tensor:
    return ordered_bits(key.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _keep_best(
    keys: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    kept_keys: tl.tensor,
    kept_ids: tl.tensor,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
    first_id: tl.tensor = 0,
) -> tl.tensor:
    """Copy out, in order, from LEAST to MOST of the best of `count` keys, and say how many.

    Without `ids`, ids count up from `first_id`. `keys` can be read up to a multiple of BLOCK.
    """
    lanes = tl.arange(0, BLOCK)
    loaded = tl.load(keys + lanes)
    held = tl.where(lanes < count, loaded, _LOWEST)  # these stay in registers
    lows, highs = tl.where(lanes < count, loaded, _HIGHEST), held
    for at in range(BLOCK, count, BLOCK):
        more = tl.load(keys + at + lanes)
        lows = tl.minimum(lows, tl.where(at + lanes < count, more, _HIGHEST))
        highs = tl.maximum(highs, tl.where(at + lanes < count, more, _LOWEST))

    # At least LEAST keys reach `low`, and fewer reach `high`.
    low, high = tl.min(lows).to(tl.int64), tl.max(highs).to(tl.int64) + 1
    reach_low, reach_high, passes = count, count * 0, count * 0
    while (reach_low > MOST) & (high - low > 1):
        # Halving the range of scores ends sooner than halving that of keys, but need not end.
        mean = _score_of(low) * 0.5 + _score_of(high - 1) * 0.5
        middle = ordered_bits(mean.to(tl.int32, bitcast=True)).to(tl.int64)
        middle = tl.where(passes < _FLOAT_PASSES, middle, (low + high) >> 1)
        middle = tl.minimum(tl.maximum(middle, low + 1), high - 1)
        hits = (held >= middle.to(tl.int32)).to(tl.int32)
        for at in range(BLOCK, count, BLOCK):
            more = tl.load(keys + at + lanes)
            hits += ((more >= middle.to(tl.int32)) & (at + lanes < count)).to(tl.int32)
        reach = tl.sum(hits)
        is_enough = reach >= LEAST
        low, reach_low = tl.where(is_enough, middle, low), tl.where(is_enough, reach, reach_low)
        high, reach_high = tl.where(is_enough, high, middle), tl.where(is_enough, reach_high, reach)
        passes += 1

    # All that reach `high` are kept, and the first of those from `low` on that there is room for.
    room, num_sure, num_close = MOST - reach_high, count * 0, count * 0
    lanes = tl.arange(0, BLOCK // 2)  # a whole block would not fit in registers here
    for at in range(0, count, BLOCK // 2):
        own, real = tl.load(keys + at + lanes), at + lanes < count
        is_sure = real & (own > (high - 1).to(tl.int32))
        is_close = real & (own >= low.to(tl.int32)) & (own <= (high - 1).to(tl.int32))
        marks = is_sure.to(tl.int32) + (is_close.to(tl.int32) << 16)  # both counts, in one sum
        sums, total = tl.cumsum(marks, 0), tl.sum(marks)
        ranks = num_close + (sums >> 16)
        places = num_sure + (sums & 0xFFFF) + tl.minimum(ranks, room) - 1
        is_kept = is_sure | (is_close & (ranks <= room))
        own_ids = first_id + at + lanes if ids is None else tl.load(ids + at + lanes)
        tl.store(kept_ids + places, own_ids, is_kept)
        if kept_keys is not None:
            tl.store(kept_keys + places, own, is_kept)
        num_sure, num_close = num_sure + (total & 0xFFFF), num_close + (total >> 16)
    return tl.minimum(reach_low, MOST)


@triton.jit
def _count_entries(
    positions: tl.tensor, rows: tl.tensor, token: tl.tensor, RATIO: tl.constexpr
) -> tl.tensor:
    return tl.where(tl.load(rows + token) >= 0, (tl.load(positions + token) + 1) // RATIO, 0)


@triton.jit(do_not_specialize=["first_token", "line_blocks", "list_blocks"])
def shortlist_entries(
    shortlists: tl.tensor,
    scratch: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    first_token: tl.tensor,
    line_blocks: tl.tensor,
    list_blocks: tl.tensor,
    RATIO: tl.constexpr,
    BUDGET: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token and BLOCK of a long line keeps the BUDGET best of those.

    `shortlists` is [tokens, 2, list_blocks * BLOCK]: the keys, and then their ids.
    """
    line, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    await_inputs(PDL)
    count = _count_entries(positions, rows, first_token + line, RATIO)
    if (count > LONG_LINE * BLOCK) & (first < count):
        keys, count = scratch + line * line_blocks * BLOCK + first, tl.minimum(count - first, BLOCK)
        kept = shortlists + 2 * line * list_blocks * BLOCK + tl.program_id(1) * BUDGET
        _keep_best(
            keys, None, count, kept, kept + list_blocks * BLOCK, BUDGET, BUDGET, BLOCK, first
        )


@triton.jit(do_not_specialize=["first_token", "line_blocks", "list_blocks"])
def select_entries(
    chosen: tl.tensor,
    shortlists: tl.tensor,
    scratch: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    first_token: tl.tensor,
    line_blocks: tl.tensor,
    list_blocks: tl.tensor,
    RATIO: tl.constexpr,
    BUDGET: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token. A long line is first cut down to one BLOCK, in a few passes over it.

    The last two blocks of the line take those keys and their ids. If there are `shortlists`, the
    passes go over a long line's shortlist instead.
    """
    token = first_token + tl.program_id(0)
    line = scratch + tl.program_id(0).to(tl.int64) * line_blocks * BLOCK
    chosen += token.to(tl.int64) * BUDGET
    await_inputs(PDL)
    count = _count_entries(positions, rows, token, RATIO)
    if count <= BUDGET:
        lanes = tl.arange(0, triton.next_power_of_2(BUDGET))
        tl.store(chosen + lanes, tl.where(lanes < count, lanes, -1), lanes < BUDGET)
    elif count <= BLOCK:
        _keep_best(line, None, count, None, chosen, BUDGET, BUDGET, BLOCK)
    else:
        keys = line + (line_blocks - 2) * BLOCK
        if shortlists is not None and count > LONG_LINE * BLOCK:
            listed = shortlists + 2 * tl.program_id(0).to(tl.int64) * list_blocks * BLOCK
            ids = listed + list_blocks * BLOCK
            length = count // BLOCK * BUDGET + tl.minimum(count % BLOCK, BUDGET)
            kept = _keep_best(listed, ids, length, keys, keys + BLOCK, BUDGET, BLOCK, BLOCK)
        else:
            kept = _keep_best(line, None, count, keys, keys + BLOCK, BUDGET, BLOCK, BLOCK)
        tl.debug_barrier()
        _keep_best(keys, keys + BLOCK, kept, None, chosen, BUDGET, BUDGET, BLOCK)
