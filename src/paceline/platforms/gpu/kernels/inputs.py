"""From the row tables to a step's inputs, and to the work lists of its attention kernels."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import COUNT, ROW, SCHEDULE_WIDTH, START

# A line of either work list; the kernels that read them name the columns.
ITEM_WIDTH = tl.constexpr(8)


@triton.jit(do_not_specialize=["token_width", "block_width", "num_seqs", "num_tokens"])
def gather(
    schedule: tl.tensor,
    tokens: tl.tensor,
    blocks: tl.tensor,
    computed: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    last_tokens: tl.tensor,
    token_width: tl.tensor,
    block_width: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,
    PAGE: tl.constexpr,
    MAX_SEQS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program per sequence, and one more to fill in the padding."""
    seq = tl.program_id(0)
    if seq == num_seqs:
        lines = tl.arange(0, MAX_SEQS)
        used = tl.sum(tl.load(schedule + lines * SCHEDULE_WIDTH + COUNT, lines < num_seqs, 0))
        for first in range(used, num_tokens, BLOCK):
            padding = first + tl.arange(0, BLOCK)
            tl.store(token_ids + padding, 0, padding < num_tokens)
            tl.store(positions + padding, 0, padding < num_tokens)
            tl.store(slots + padding, -1, padding < num_tokens)
    else:
        line = schedule + seq * SCHEDULE_WIDTH
        row, start, count = tl.load(line + ROW), tl.load(line + START), tl.load(line + COUNT)
        done = tl.load(computed + row)
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            real, position = at < count, done + at
            token = tl.load(tokens + row.to(tl.int64) * token_width + position, real)
            block = tl.load(blocks + row * block_width + position // PAGE, real)
            tl.store(token_ids + start + at, token, real)
            tl.store(positions + start + at, position, real)
            tl.store(slots + start + at, block * PAGE + position % PAGE, real)
        tl.debug_barrier()  # every warp has read `computed`
        tl.store(computed + row, done + count, count > 0)
        tl.store(last_tokens + seq, tl.where(count > 0, start + count - 1, 0))


@triton.jit(do_not_specialize=["num_seqs", "num_decode_items", "target_items", "min_span"])
def plan_attention(
    schedule: tl.tensor,
    computed: tl.tensor,
    items: tl.tensor,
    arrivals: tl.tensor,
    num_seqs: tl.tensor,
    num_decode_items: tl.tensor,
    target_items: tl.tensor,
    min_span: tl.tensor,
    KV_HEADS: tl.constexpr,
    DECODE_TILE: tl.constexpr,
    PREFILL_TILE: tl.constexpr,
    MAX_SEQS: tl.constexpr,
) -> None:
    """A program per line of the work lists: decode items first, then prefill tiles.

    Decode contexts are cut into about `target_items` equal spans, however uneven they are,
    which takes at most `target_items + num_seqs` lines. Spare lines have no tokens.
    """
    line = tl.program_id(0)
    seqs = tl.arange(0, MAX_SEQS)
    rows = tl.load(schedule + seqs * SCHEDULE_WIDTH + ROW, seqs < num_seqs, 0)
    counts = tl.load(schedule + seqs * SCHEDULE_WIDTH + COUNT, seqs < num_seqs, 0)
    is_decode = line < num_decode_items
    if is_decode:
        index = line
        lengths = tl.load(computed + rows, counts == 1, 0)
        all_parts = tl.cdiv(lengths, tl.maximum(tl.cdiv(tl.sum(lengths), target_items), min_span))
    else:
        index = line - num_decode_items
        all_parts = tl.where(counts > 1, tl.cdiv(counts, PREFILL_TILE), 0)
    earlier = tl.cumsum(all_parts) <= index
    seq, first = tl.sum(earlier.to(tl.int32)), tl.sum(tl.where(earlier, all_parts, 0))
    real = seq < num_seqs
    parts = tl.maximum(tl.sum(tl.where(seqs == seq, all_parts, 0)), 1)
    row = tl.load(schedule + seq * SCHEDULE_WIDTH + ROW, real, 0)
    start = tl.load(schedule + seq * SCHEDULE_WIDTH + START, real, 0)
    count = tl.load(schedule + seq * SCHEDULE_WIDTH + COUNT, real, 0)
    position = tl.load(computed + row, real, 0) - count  # of the sequence's first token

    item = items + line * ITEM_WIDTH
    tl.store(item, row)
    if is_decode:
        span = tl.cdiv(tl.cdiv(position, parts), DECODE_TILE) * DECODE_TILE
        tl.store(item + 1, start)
        tl.store(item + 2, count)
        tl.store(item + 3, position)
        tl.store(item + 4, (index - first) * span)
        tl.store(item + 5, tl.minimum((index - first + 1) * span, position))
        tl.store(item + 6, first)
        tl.store(item + 7, parts)
        heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))
        tl.store(arrivals + line * KV_HEADS + heads, 0, heads < KV_HEADS)
    else:
        skipped = (
            first + parts - 1 - index
        ) * PREFILL_TILE  # late tiles cost most: start them first
        tl.store(item + 1, start + skipped)
        tl.store(item + 2, tl.where(real, tl.minimum(count - skipped, PREFILL_TILE), 0))
        tl.store(item + 3, position + skipped)
