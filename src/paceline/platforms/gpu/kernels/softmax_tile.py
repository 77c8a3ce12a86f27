"""The inner loop that both attention kernels share: a running softmax over cached positions."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF
from paceline.platforms.gpu.kernels.rotary import cache_offset


@triton.jit
def attend(
    q: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    last_visible: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold positions [begin, end) into each query's top score, mass and weighted values.

    Scores are in base 2, and `peak` starts finite. `begin` is a multiple of TILE. With
    `last_visible` None, so is `end`, and all is visible. Otherwise slots from `end` on are
    never loaded: they may hold NaN, which a weight of zero would not cancel.
    """
    DIM: tl.constexpr = q.shape[1]
    lanes, dims = tl.arange(0, TILE), tl.arange(0, DIM)
    # Looked up a turn ahead, so that every pipeline stage goes to keys and values.
    next_block = tl.load(blocks + begin // PAGE, begin < end, 0)
    for at in range(begin, end, TILE):
        positions = at + lanes
        if TILE <= PAGE:
            page = cache_offset(next_block, kv_head, KV_HEADS, PAGE, DIM)
            next_block = tl.load(blocks + (at + TILE) // PAGE, at + TILE < end, 0)
            keys = cache + page + at % PAGE * DIM + (lanes[:, None] * DIM + dims[None, :])
        else:
            pages = tl.load(blocks + positions // PAGE, positions < end, 0)
            starts = cache_offset(pages, kv_head, KV_HEADS, PAGE, DIM) + lanes % PAGE * DIM
            keys = cache + starts[:, None] + dims[None, :]
        if last_visible is None:
            k, v = tl.load(keys), tl.load(keys + PAGE * DIM)
        else:
            stored = (positions < end)[:, None]
            k, v = tl.load(keys, stored, 0.0), tl.load(keys + PAGE * DIM, stored, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if last_visible is not None:
            scores = tl.where(positions[None, :] <= last_visible, scores, MINUS_INF)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, mass, mixed
