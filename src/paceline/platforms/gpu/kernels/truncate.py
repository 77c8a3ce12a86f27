"""min_p, top_k and top_p with no sort.

Each is a cutoff on the logits, found by bisection. The maxima of BLOCK strided lanes give a
lower bound on it first, so that the search proper runs over the few logits above that bound.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import (
    FLOATS_WIDTH,
    INTS_WIDTH,
    MIN_P,
    MINUS_INF,
    ROW,
    SCHEDULE_WIDTH,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    ordered_bits,
)


@triton.jit
def _weight_from(
    values: tl.tensor,
    size: tl.tensor,
    cutoff: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Total weight of the values from `cutoff` up: their mass, or at sharpness 0 their count."""
    total = tl.zeros((BLOCK,), tl.float32)
    for at in range(0, size, BLOCK):
        lanes = at + tl.arange(0, BLOCK)
        x = tl.load(values + lanes, lanes < size, MINUS_INF)
        gap = tl.maximum(x - top, -3e38)
        total += tl.where((x >= cutoff) & (x > MINUS_INF), tl.exp(gap * sharpness), 0.0)
    return tl.sum(total)


@triton.jit
def _highest_cutoff(
    values: tl.tensor,
    size: tl.tensor,
    target: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest cutoff that keeps a weight of `target`, or `floor` if none above it does."""
    low = ordered_bits(floor.to(tl.int32, bitcast=True)).to(tl.int64)
    high = ordered_bits(top.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        cutoff = ordered_bits(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        enough = _weight_from(values, size, cutoff, top, sharpness, BLOCK) >= target
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return ordered_bits(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _copy_from(
    logits: tl.tensor, kept: tl.tensor, cutoff: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Pack the logits from `cutoff` up into `kept`, in order, and count them."""
    size = 0
    for at in range(0, VOCAB, BLOCK):
        ids = at + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < VOCAB, MINUS_INF)
        keep = ((x >= cutoff) & (x > MINUS_INF)).to(tl.int32)
        count = tl.sum(keep)
        if count > 0:
            tl.store(kept + size + tl.cumsum(keep) - 1, x, keep > 0)
        size += count
    return size


@triton.jit
def truncate(
    logits: tl.tensor,
    scratch: tl.tensor,
    schedule: tl.tensor,
    ints: tl.tensor,
    floats: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program per sequence. `scratch` is [S, VOCAB + BLOCK]."""
    seq = tl.program_id(0).to(tl.int64)
    row = tl.load(schedule + seq * SCHEDULE_WIDTH + ROW)
    settings = floats + row * FLOATS_WIDTH
    temperature, top_k = tl.load(settings + TEMPERATURE), tl.load(ints + row * INTS_WIDTH + TOP_K)
    top_p, min_p = tl.load(settings + TOP_P), tl.load(settings + MIN_P)
    if (temperature == 0) | ((top_k == 0) & (top_p == 1) & (min_p == 0)):
        return
    logits += seq * VOCAB
    scratch += seq * (VOCAB + BLOCK)
    lanes = tl.arange(0, BLOCK)
    maxima = tl.full((BLOCK,), MINUS_INF, tl.float32)
    for at in range(0, VOCAB, BLOCK):
        x = tl.load(logits + at + lanes, at + lanes < VOCAB, MINUS_INF)
        maxima = tl.where(x > maxima, x, maxima)
    top = tl.max(maxima)
    if tl.abs(top) == -MINUS_INF:
        return

    sharpness = 1 / temperature
    cutoff = top + temperature * tl.log(min_p)
    if (top_k > 0) | (top_p < 1):
        # The first search is for top_k if there is one, else for top_p.
        target, slope = top_k.to(tl.float32), 0.0
        if top_k == 0:
            target = top_p * _weight_from(logits, VOCAB, cutoff, top, sharpness, BLOCK)
            slope = sharpness
        tl.store(scratch + lanes, maxima)
        tl.debug_barrier()
        cutoff = _highest_cutoff(scratch, BLOCK, target, cutoff, top, slope, BLOCK)
        kept = scratch + BLOCK
        size = _copy_from(logits, kept, cutoff, VOCAB, BLOCK)
        tl.debug_barrier()
        cutoff = _highest_cutoff(kept, size, target, cutoff, top, slope, BLOCK)
        if (top_k > 0) & (top_p < 1):
            target = top_p * _weight_from(kept, size, cutoff, top, sharpness, BLOCK)
            cutoff = _highest_cutoff(kept, size, target, cutoff, top, sharpness, BLOCK)
    for at in range(0, VOCAB, BLOCK):
        x = tl.load(logits + at + lanes, at + lanes < VOCAB, 0.0)
        tl.store(logits + at + lanes, tl.where(x < cutoff, MINUS_INF, x), at + lanes < VOCAB)
