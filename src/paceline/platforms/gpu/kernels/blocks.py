"""Gathers whole cache blocks from all of a pool's allocations, or scatters them back."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first", "stride"])
def move_blocks(
    staging: tl.tensor,
    pieces: tl.tensor,
    blocks: tl.tensor,
    first: tl.tensor,
    stride: tl.tensor,
    GATHERS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """A program for each piece of each block. All sizes are in 32-bit words.

    Line i of `staging`, which is `stride` long, is for the block `blocks[first + i]`. A line of
    `pieces` is four int64s: the piece's address in block 0, how far apart its blocks are, its
    place in a line of `staging`, and its length.
    """
    piece, line = pieces + 4 * tl.program_id(0), tl.program_id(1)
    block = tl.load(blocks + first + line).to(tl.int64)
    words = tl.arange(0, PIECE)
    cached = tl.load(piece).to(tl.pointer_type(tl.int32)) + block * tl.load(piece + 1) + words
    staged = staging + line.to(tl.int64) * stride + tl.load(piece + 2) + words
    inside = words < tl.load(piece + 3).to(tl.int32)
    if GATHERS:
        tl.store(staged, tl.load(cached, mask=inside), mask=inside)
    else:
        tl.store(cached, tl.load(staged, mask=inside), mask=inside)
