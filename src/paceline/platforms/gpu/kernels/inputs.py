"""Fills the row tables, and makes a step's inputs and attention's work lists from them."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import COUNT, ROW, SCHEDULE_WIDTH, START
from paceline.platforms.gpu.kernels.softmax_tile import first_tile

# A line of either work list is: row, first token in the step, tokens (0 if the line is spare),
# first position. A decode line adds: span's begin and end, the sequence's first line, its lines,
# its first partial result, and its partial results. A prefill line adds the sequence's length.
# A line of the list for shared prefixes is: a group's first seq, span's begin and end, its number.
ITEM_WIDTH = tl.constexpr(12)
# A sequence's line of `prefix_groups` has: the length of its group's shared prefix, its place in
# the group, and the index of its partial result for the prefix's first span. The line's second half
# lists the members' seqs, and then -1. See shared_attention.py.
PREFIX_GROUP_WIDTH = tl.constexpr(64)
SHARED, PLACE, FIRST_PARTIAL, MEMBERS = map(tl.constexpr, (0, 1, 2, 32))
SHARED_UNIT = tl.constexpr(128)  # shared spans are multiples of this, and so of every tile
_SIZES = "token_width", "block_width", "num_seqs", "num_tokens", "table_stride", "slot_stride"
_COUNTS = "num_decodes", "num_prefills", "num_shared", "target_spans", "min_span", "shared_target"


@triton.jit
def copy_runs(words: tl.tensor, BLOCK: tl.constexpr) -> None:
    """The int32 `words` start with three int64s for each program.

    They are the address to write to, the index in `words` to copy from, and how many to copy.
    """
    line = words.to(tl.pointer_type(tl.int64)) + 3 * tl.program_id(0)
    target, source = tl.load(line).to(tl.pointer_type(tl.int32)), words + tl.load(line + 1)
    length = tl.load(line + 2).to(tl.int32)
    for first in range(0, length, BLOCK):
        places = first + tl.arange(0, BLOCK)
        tl.store(target + places, tl.load(source + places, places < length), places < length)


@triton.jit(do_not_specialize=_SIZES)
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
    table_stride: tl.tensor,
    slot_stride: tl.tensor,
    TABLES: tl.constexpr,
    PAGE: tl.constexpr,
    MAX_SEQS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program per sequence, and one more to fill in the padding.

    `blocks` and `slots` have a part for each of TABLES block tables, a stride apart.
    """
    seq = tl.program_id(0)
    if seq == num_seqs:
        lines = tl.arange(0, MAX_SEQS)
        used = tl.sum(tl.load(schedule + lines * SCHEDULE_WIDTH + COUNT, lines < num_seqs, 0))
        for first in range(used, num_tokens, BLOCK):
            padding = first + tl.arange(0, BLOCK)
            tl.store(token_ids + padding, 0, padding < num_tokens)
            tl.store(positions + padding, 0, padding < num_tokens)
            for table in range(TABLES):
                tl.store(slots + table * slot_stride + padding, -1, padding < num_tokens)
    else:
        line = schedule + seq * SCHEDULE_WIDTH
        row, start, count = tl.load(line + ROW), tl.load(line + START), tl.load(line + COUNT)
        done = tl.load(computed + row)
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            real, position = at < count, done + at
            token = tl.load(tokens + row.to(tl.int64) * token_width + position, real)
            tl.store(token_ids + start + at, token, real)
            tl.store(positions + start + at, position, real)
            entry, slot = blocks + row * block_width + position // PAGE, slots + start + at
            for _ in range(TABLES):
                tl.store(slot, tl.load(entry, real) * PAGE + position % PAGE, real)
                entry += table_stride
                slot += slot_stride
        tl.debug_barrier()  # every warp has read `computed`
        tl.store(computed + row, done + count, count > 0)
        tl.store(last_tokens + seq, tl.where(count > 0, start + count - 1, 0))


@triton.jit
def lines_before(seq: tl.tensor, costs: tl.tensor, lines: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first line and number of lines, in a list that has the costliest first."""
    seqs = tl.arange(0, costs.shape[0])
    cost = tl.sum(tl.where(seqs == seq, costs, 0))
    earlier = (costs > cost) | ((costs == cost) & (seqs < seq))
    return tl.sum(tl.where(earlier, lines, 0)), tl.sum(tl.where(seqs == seq, lines, 0))


@triton.jit
def _mark_spare(items: tl.tensor, first: tl.tensor, num_items: tl.tensor) -> None:
    for at in range(first, num_items, 128):
        lines = at + tl.arange(0, 128)
        tl.store(items + lines * ITEM_WIDTH + 2, 0, lines < num_items)


@triton.jit(do_not_specialize=_COUNTS)
def plan_attention(
    schedule: tl.tensor,
    computed: tl.tensor,
    decodes: tl.tensor,
    prefills: tl.tensor,
    arrivals: tl.tensor,
    prefix_groups: tl.tensor,
    shared_items: tl.tensor,
    num_decodes: tl.tensor,
    num_prefills: tl.tensor,
    num_shared: tl.tensor,
    target_spans: tl.tensor,
    min_span: tl.tensor,
    shared_target: tl.tensor,
    KV_HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    DECODE_TILE: tl.constexpr,
    PREFILL_TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_SEQS: tl.constexpr,
) -> None:
    """A program per sequence writes its lines of the work lists; one more marks the spare ones.

    Decode contexts are cut into about `target_spans` spans, however uneven they are, which takes
    at most `target_spans + num_seqs` lines. Long work goes first, so that short work fills the end.
    Without SPLITS, a sequence with one token is a prefill like any other.

    If `num_shared` is not 0, the prefixes of `prefix_groups` are left out of those contexts, and
    are cut into at most about `shared_target` spans.
    """
    seq, num_seqs = tl.program_id(0), tl.num_programs(0) - 1
    seqs = tl.arange(0, MAX_SEQS)
    rows = tl.load(schedule + seqs * SCHEDULE_WIDTH + ROW, seqs < num_seqs, 0)
    counts = tl.load(schedule + seqs * SCHEDULE_WIDTH + COUNT, seqs < num_seqs, 0)
    lengths = tl.load(computed + rows, counts > 0, 0)
    DECODE_COUNT: tl.constexpr = 1 if SPLITS else -1
    visible = lengths if WINDOW is None else tl.minimum(lengths, WINDOW)
    is_grouped = (counts == DECODE_COUNT) & (num_shared > 0)
    shared = tl.load(prefix_groups + seqs * PREFIX_GROUP_WIDTH + SHARED, is_grouped, 0)
    leads = tl.load(prefix_groups + seqs * PREFIX_GROUP_WIDTH + PLACE, is_grouped, 1) == 0
    decoding = tl.where(counts == DECODE_COUNT, visible - shared, 0)
    # The two kinds of span run side by side, so prefixes get programs for their share of the bytes.
    prefixes = tl.sum(tl.where(leads, shared, 0))
    wanted = (1.5 * shared_target * prefixes / (prefixes + tl.sum(decoding) + 1)).to(tl.int32)
    wanted = tl.minimum(tl.maximum(wanted, tl.cdiv(shared_target, 4)), shared_target)
    units = tl.cdiv(prefixes, wanted * SHARED_UNIT)
    shared_span = tl.maximum(units, 2) * SHARED_UNIT
    shared_spans = tl.cdiv(shared, shared_span)
    leader_spans = tl.where(leads, shared_spans, 0)
    spans = tl.cdiv(decoding, tl.maximum(tl.cdiv(tl.sum(decoding), target_spans), min_span))
    tiles = tl.where(counts == DECODE_COUNT, 0, tl.cdiv(counts, PREFILL_TILE))
    if seq == num_seqs:
        _mark_spare(decodes, tl.sum(spans), num_decodes)
        _mark_spare(prefills, tl.sum(tiles), num_prefills)
        _mark_spare(shared_items, tl.sum(leader_spans), num_shared)
        return

    line = schedule + seq * SCHEDULE_WIDTH
    row, start, count = tl.load(line + ROW), tl.load(line + START), tl.load(line + COUNT)
    position = tl.load(computed + row) - count  # of the sequence's first token
    if count == DECODE_COUNT:
        costs = decoding // tl.maximum(spans, 1)
        first, parts = lines_before(seq, costs, spans)
        first_partial, num_partials, begin = first, parts, first_tile(position, WINDOW, DECODE_TILE)
        if num_shared > 0:
            first_partial, num_partials = lines_before(seq, costs, spans + shared_spans)
            tl.store(
                prefix_groups + seq * PREFIX_GROUP_WIDTH + FIRST_PARTIAL, first_partial + parts
            )
            begin = tl.load(prefix_groups + seq * PREFIX_GROUP_WIDTH + SHARED)
            first_item, num_items = lines_before(seq, leader_spans, leader_spans)
            _list_spans(shared_items + first_item * ITEM_WIDTH, num_items, seq, shared_span, begin)
        span = tl.cdiv(tl.cdiv(position - begin, parts), DECODE_TILE) * DECODE_TILE
        for at in range(0, parts, 128):
            part = at + tl.arange(0, 128)
            item, real = decodes + (first + part) * ITEM_WIDTH, part < parts
            store_line(item, real, row, start, count, position)
            end = tl.minimum(begin + (part + 1) * span, position)
            store_line(item + 4, real, begin + part * span, end, first, parts)
            store_line(item + 8, real, first_partial, num_partials, 0, 0)
        heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))
        tl.store(arrivals + first * KV_HEADS + heads, 0, heads < KV_HEADS)
    else:
        first, parts = lines_before(seq, lengths, tiles)
        for at in range(0, parts, 128):
            part = at + tl.arange(0, 128)
            item, real = prefills + (first + parts - 1 - part) * ITEM_WIDTH, part < parts
            skipped = part * PREFILL_TILE
            size = tl.minimum(count - skipped, PREFILL_TILE)
            store_line(item, real, row, start + skipped, size, position + skipped)
            tl.store(item + 4, position + count, real)


@triton.jit
def _list_spans(
    items: tl.tensor, count: tl.tensor, seq: tl.tensor, span: tl.tensor, length: tl.tensor
) -> None:
    for at in range(0, count, 128):
        part = at + tl.arange(0, 128)
        end = tl.minimum((part + 1) * span, length)
        store_line(items + part * ITEM_WIDTH, part < count, seq, part * span, end, part)


@triton.jit
def store_line(
    item: tl.tensor, real: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor
) -> None:
    tl.store(item, a, real)
    tl.store(item + 1, b, real)
    tl.store(item + 2, c, real)
    tl.store(item + 3, d, real)


@triton.jit
def take_rows(
    table: tl.tensor, indices: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    line = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = table + tl.load(indices + line).to(tl.int64) * WIDTH
    tl.store(
        out + line * WIDTH + columns, tl.load(source + columns, columns < WIDTH), columns < WIDTH
    )
