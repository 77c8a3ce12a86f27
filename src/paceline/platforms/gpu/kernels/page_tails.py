"""For attention libraries that read whole pages: a zero weight does not cancel a stale NaN."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.rotary import cache_offset


@triton.jit(do_not_specialize=["block_width"])
def clear_page_tails(
    cache: tl.tensor,
    blocks: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    block_width: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    GAP: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """A program per sequence and head zeroes the unused end of a page that this step began.

    If the block table has a WINDOW, its stale entries become the first block that is in sight.
    `blocks` is the step's own copy.
    """
    seq, kv_head = tl.program_id(0), tl.program_id(1)
    count = tl.load(starts + seq + 1) - tl.load(starts + seq)
    length = tl.load(lengths + seq)
    if WINDOW is not None:  # noqa: SIM102 (a constant, then a value on the device)
        if kv_head == 0:
            entries = blocks + seq * block_width
            num_stale = tl.maximum(length - count + 1 - WINDOW, 0) // PAGE
            in_sight = tl.load(entries + num_stale)
            for at in range(0, num_stale, 256):
                stale = at + tl.arange(0, 256)
                tl.store(entries + stale, in_sight, stale < num_stale)
    used = length % PAGE
    if used > 0 and used <= count:
        block = tl.load(blocks + seq * block_width + length // PAGE)
        page = cache + cache_offset(block, kv_head, KV_HEADS, PAGE, DIM, GAP)
        for first in range(used, PAGE, 16):
            lines = first + tl.arange(0, 16)[:, None]
            keys = page + lines * DIM + tl.arange(0, DIM)[None, :]
            tl.store(keys, 0.0, lines < PAGE)
            tl.store(keys + PAGE * DIM, 0.0, lines < PAGE)
