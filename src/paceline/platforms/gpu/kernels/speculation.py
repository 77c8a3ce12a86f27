"""Kernels that make and check drafts. `SpeculationOps` says what each one does."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import (
    COUNT,
    INTS_WIDTH,
    KNOWN_LEN,
    MINUS_INF,
    ROW,
    SCHEDULE_WIDTH,
    START,
    await_inputs,
    position_of,
)


@triton.jit(do_not_specialize=["token_width"])
def following_tokens(
    schedule: tl.tensor,
    computed: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    token_width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    line = schedule + tl.program_id(0) * SCHEDULE_WIDTH
    row, start, count = tl.load(line + ROW), tl.load(line + START), tl.load(line + COUNT)
    source = tokens + row.to(tl.int64) * token_width + (tl.load(computed + row) - count + 1)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(out + start + at, tl.load(source + at, at < count), at < count)


@triton.jit(do_not_specialize=["start"])
def copy_columns(
    buffer: tl.tensor,
    x: tl.tensor,
    start: tl.tensor,
    BUFFER_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    values = tl.load(x + token * WIDTH + k, k < WIDTH)
    tl.store(buffer + token * BUFFER_WIDTH + start + k, values, k < WIDTH)


@triton.jit
def spread_logits(
    logits: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    seq, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    columns = tl.load(sources + ids, ids < VOCAB, -1)
    values = tl.load(logits + seq * WIDTH + columns, columns >= 0, MINUS_INF)
    tl.store(out + seq * VOCAB + ids, values, ids < VOCAB)


@triton.jit
def seek(schedule: tl.tensor, computed: tl.tensor, source: tl.tensor, offsets: tl.tensor) -> None:
    seq = tl.program_id(0)
    row = tl.load(schedule + seq * SCHEDULE_WIDTH + ROW)
    tl.store(computed + row, position_of(source, offsets, row, seq))


@triton.jit
def accept_drafts(
    drawn: tl.tensor, drafted: tl.tensor, schedule: tl.tensor, computed: tl.tensor, out: tl.tensor
) -> None:
    line = schedule + tl.program_id(0) * SCHEDULE_WIDTH
    row, start, num_drafts = tl.load(line + ROW), tl.load(line + START), tl.load(line + COUNT) - 1
    at = tl.arange(0, 64)  # more than any draft's length
    real = at < num_drafts
    matches = tl.load(drawn + start + at, real, 0) == tl.load(drafted + start + at, real, 0)
    holds = real & matches & (tl.load(drawn + start + at + 1, real, 0) >= 0)
    accepted = tl.min(tl.where(holds, num_drafts, at))
    done = tl.load(computed + row)
    tl.debug_barrier()
    tl.store(computed + row, done - num_drafts + accepted)
    tl.store(out + tl.program_id(0), start + accepted)


@triton.jit(do_not_specialize=["token_width"])
def look_up(
    schedule: tl.tensor,
    computed: tl.tensor,
    ints: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    token_width: tl.tensor,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.load(schedule + tl.program_id(0) * SCHEDULE_WIDTH + ROW)
    position = tl.load(computed + row)
    history = tokens + row.to(tl.int64) * token_width
    best = tl.zeros((BLOCK,), tl.int64)  # a match's length in the high half, its end in the low
    for first in range(0, position, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        alive = ends < position
        sizes = tl.zeros((BLOCK,), tl.int64)
        for back in range(LONGEST):
            alive = alive & (ends >= back)
            wanted = tl.load(history + tl.maximum(position - back, 0))
            alive = alive & (tl.load(history + ends - back, alive, -1) == wanted)
            sizes += alive.to(tl.int64)
        best = tl.maximum(best, (sizes << 32) + ends)

    winner = tl.max(best)
    is_found = (winner >> 32) >= SHORTEST
    end = winner.to(tl.int32)
    at = tl.arange(0, triton.next_power_of_2(LENGTH + 1))
    source = history + end + 1 + at % tl.maximum(position - end, 1)
    drafts = tl.load(source, (at < LENGTH) & is_found, 0)
    line = out + tl.program_id(0) * (1 + LENGTH)
    tl.store(line, is_found.to(tl.int32))
    tl.store(line + 1 + at, drafts, at < LENGTH)
    is_new = position >= tl.load(ints + row * INTS_WIDTH + KNOWN_LEN)
    fits = (at < LENGTH) & (position + 1 + at < token_width)
    tl.store(history + position + 1 + at, drafts, fits & is_new)


@triton.jit
def _best_match(
    text: tl.tensor,
    last: tl.tensor,
    history: tl.tensor,
    position: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The score and the end of the best match before `text[last]`."""
    best = tl.zeros((BLOCK,), tl.int64)  # the score in the high half, the end in the low
    for first in range(0, last, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        is_match = tl.load(text + ends, ends < last, -1) == tl.load(history + position)
        is_run = is_match
        scores = 2 * is_match.to(tl.int32)
        for back in range(1, DEPTH):
            wanted = tl.load(history + position - back, position >= back, -2)
            is_same = tl.load(text + ends - back, is_match & (ends >= back), -1) == wanted
            is_run = is_run & is_same
            scores += is_same.to(tl.int32) + is_run.to(tl.int32)
        best = tl.maximum(best, (scores.to(tl.int64) << 32) + ends)
    winner = tl.max(best)
    return (winner >> 32).to(tl.int32), winner.to(tl.int32)


@triton.jit(do_not_specialize=["token_width"])
def match_suffix(
    out: tl.tensor,
    schedule: tl.tensor,
    computed: tl.tensor,
    ints: tl.tensor,
    tokens: tl.tensor,
    excerpts: tl.tensor,
    token_width: tl.tensor,
    EXCERPT_WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """See `paceline.ops.match_suffix`."""
    row = tl.load(schedule + tl.program_id(0) * SCHEDULE_WIDTH + ROW)
    position = tl.load(computed + row)
    history = tokens + row.to(tl.int64) * token_width
    excerpt = excerpts + row * EXCERPT_WIDTH + 1
    size = tl.load(excerpt - 1)
    own_score, own_end = _best_match(history, position, history, position, DEPTH, BLOCK)
    score, end = _best_match(
        excerpt, size - 1, history, position, DEPTH, triton.next_power_of_2(EXCERPT_WIDTH)
    )

    at = tl.arange(0, triton.next_power_of_2(LENGTH + 1))
    is_draft, is_own = at < LENGTH, own_score > score
    source = history + own_end + 1 + at % tl.maximum(position - own_end, 1)
    in_excerpt = is_draft & (score > 0) & (end + 1 + at < size)
    drafts = tl.where(
        is_own,
        tl.load(source, is_draft & is_own, 0),
        tl.load(excerpt + end + 1 + at, in_excerpt, 0),
    )
    line = out + tl.program_id(0) * (1 + LENGTH)
    tl.store(line, tl.maximum(own_score, score))
    tl.store(line + 1 + at, drafts, is_draft)
    is_new = position >= tl.load(ints + row * INTS_WIDTH + KNOWN_LEN)
    fits = is_draft & (position + 1 + at < token_width)
    tl.store(history + position + 1 + at, drafts, fits & is_new)
