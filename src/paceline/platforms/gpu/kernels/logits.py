"""Masks, penalties and scores, over float32 logits [S, VOCAB]."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import (
    FLOATS_WIDTH,
    FREQUENCY_PENALTY,
    INTS_WIDTH,
    MINUS_INF,
    PRESENCE_PENALTY,
    PROMPT_LEN,
    REPETITION_PENALTY,
    ROW,
    SCHEDULE_WIDTH,
    ordered_bits,
    position_of,
)

_LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def mask(
    logits: tl.tensor,
    seqs: tl.tensor,
    bitmasks: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    line = tl.program_id(0)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(bitmasks + line * tl.cdiv(VOCAB, 32) + ids // 32, ids < VOCAB, -1)
    banned = (words >> (ids % 32)) & 1 == 0
    tl.store(logits + tl.load(seqs + line).to(tl.int64) * VOCAB + ids, MINUS_INF, banned)


@triton.jit(do_not_specialize=["token_width"])
def penalize(
    logits: tl.tensor,
    seqs: tl.tensor,
    tallies: tl.tensor,
    schedule: tl.tensor,
    computed: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    ints: tl.tensor,
    floats: tl.tensor,
    token_width: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program per sequence. `tallies` starts as zeros: bit 0 is "seen", the rest a count."""
    seq = tl.load(seqs + tl.program_id(0))
    row = tl.load(schedule + seq * SCHEDULE_WIDTH + ROW)
    length = position_of(computed, offsets, row, seq)
    prompt_len = tl.load(ints + row * INTS_WIDTH + PROMPT_LEN)
    logits += seq.to(tl.int64) * VOCAB
    tallies += tl.program_id(0).to(tl.int64) * VOCAB
    tokens += row.to(tl.int64) * token_width
    for at in range(0, length, BLOCK):
        positions = at + tl.arange(0, BLOCK)
        real = positions < length
        ids = tl.load(tokens + positions, real, 0)
        tl.atomic_or(tallies + ids, 1, real & (positions < prompt_len), sem="relaxed")
        tl.atomic_add(tallies + ids, 2, real & (positions >= prompt_len), sem="relaxed")
    tl.debug_barrier()

    settings = floats + row * FLOATS_WIDTH
    repetition = tl.load(settings + REPETITION_PENALTY)
    for at in range(0, length, BLOCK):
        positions = at + tl.arange(0, BLOCK)
        real = positions < length
        ids = tl.load(tokens + positions, real, 0)
        # Of a token's occurrences, the one that takes its tally applies the penalties.
        tally = tl.atomic_and(tallies + ids, tl.zeros_like(ids), real, sem="relaxed")
        owner, count = real & (tally != 0), tally >> 1
        x = tl.load(logits + ids, owner, 0.0)
        y = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
        y = tl.minimum(tl.maximum(y, -_LARGEST), _LARGEST)
        y -= tl.load(settings + FREQUENCY_PENALTY) * count
        y -= tl.load(settings + PRESENCE_PENALTY) * (count > 0)
        tl.store(logits + ids, y, owner & (tl.abs(x) <= _LARGEST))


@triton.jit(do_not_specialize=["num_ids"])
def score(
    logits: tl.tensor,
    ids: tl.tensor,
    temperatures: tl.tensor,
    ranks: tl.tensor,
    normalizers: tl.tensor,
    num_ids: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program per row and id, for its rank. A row's first also stores (max, log of the mass)."""
    line, column = tl.program_id(0), tl.program_id(1)
    logits += line.to(tl.int64) * VOCAB
    own = tl.load(logits + tl.load(ids + line * num_ids + column))
    lanes = tl.arange(0, BLOCK)
    greater = tl.zeros((BLOCK,), tl.int32)
    maxima = tl.full((BLOCK,), MINUS_INF, tl.float32)
    for at in range(0, VOCAB, BLOCK):
        x = tl.load(logits + at + lanes, at + lanes < VOCAB, MINUS_INF)
        greater += (x > own).to(tl.int32)
        maxima = tl.maximum(maxima, x)
    tl.store(ranks + line * num_ids + column, 1 + tl.sum(greater))
    if column == 0:
        top, sharpness = tl.max(maxima), 1 / tl.load(temperatures + line)
        masses = tl.zeros((BLOCK,), tl.float32)
        for at in range(0, VOCAB, BLOCK):
            x = tl.load(logits + at + lanes, at + lanes < VOCAB, MINUS_INF)
            masses += tl.exp((x - top) * sharpness)
        tl.store(normalizers + 2 * line, top)
        tl.store(normalizers + 2 * line + 1, tl.log(tl.sum(masses)))


@triton.jit(do_not_specialize=["count"])
def find_top(
    logits: tl.tensor, top: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program per row lists the ids of its `count` best, the lower id first among equals.

    One pass finds the best of each lane. Only the lane that gave an id is then read again.
    """
    logits += tl.program_id(0).to(tl.int64) * VOCAB
    lanes = tl.arange(0, BLOCK)
    best, best_ids = tl.full((BLOCK,), MINUS_INF, tl.float32), tl.minimum(lanes, VOCAB)
    for at in range(0, VOCAB, BLOCK):
        x = tl.load(logits + at + lanes, at + lanes < VOCAB, MINUS_INF)
        best, best_ids = tl.where(x > best, x, best), tl.where(x > best, at + lanes, best_ids)
    for place in range(count):
        value = tl.max(best)
        chosen = tl.min(tl.where(best == value, best_ids, VOCAB))
        tl.store(top + tl.program_id(0) * count + place, chosen)
        ids = chosen % BLOCK + tl.arange(0, triton.next_power_of_2(VOCAB // BLOCK + 1)) * BLOCK
        column = tl.load(logits + ids, ids < VOCAB, MINUS_INF)
        column = tl.where(column == column, column, MINUS_INF)
        is_left = (column < value) | ((column == value) & (ids > chosen))
        next_value = tl.max(tl.where(is_left, column, MINUS_INF))
        next_id = tl.min(tl.where(is_left & (column == next_value), ids, VOCAB))
        best = tl.where(lanes == chosen % BLOCK, next_value, best)
        best_ids = tl.where(lanes == chosen % BLOCK, next_id, best_ids)


@triton.jit
def sort_keys(logits: tl.tensor, keys: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Distinct int64 keys that order by logit, and by lower id among equals."""
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * VOCAB + ids
    x = tl.load(logits + at, ids < VOCAB, 0.0)
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))  # -0.0 equals 0.0
    tl.store(keys + at, (ordered_bits(bits).to(tl.int64) << 32) + (VOCAB - ids), ids < VOCAB)
