"""See ops/timestamps.py."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF


@triton.jit
def prefer_timestamps(
    logits: tl.tensor,
    seqs: tl.tensor,
    FIRST: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program per listed sequence."""
    logits += tl.load(seqs + tl.program_id(0)).to(tl.int64) * VOCAB
    stamps, lanes = FIRST + tl.arange(0, triton.next_power_of_2(VOCAB - FIRST)), tl.arange(0, BLOCK)
    values = tl.load(logits + stamps, stamps < VOCAB, MINUS_INF)
    peak = tl.maximum(tl.max(values), -1e30)
    mass = tl.sum(tl.exp(values - peak))
    best = tl.full((BLOCK,), MINUS_INF, tl.float32)
    for at in range(0, FIRST, BLOCK):
        best = tl.maximum(best, tl.load(logits + at + lanes, at + lanes < FIRST, MINUS_INF))
    # The mass is at least 1, unless no timestamp is allowed.
    if (mass > 0) & (peak + tl.log(tl.maximum(mass, 1.0)) > tl.max(best)):
        for at in range(0, FIRST, BLOCK):
            tl.store(logits + at + lanes, MINUS_INF, at + lanes < FIRST)
