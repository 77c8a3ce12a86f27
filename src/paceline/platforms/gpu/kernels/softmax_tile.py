"""The inner loop that the attention kernels share: an online softmax over cached positions.

All attention kernels give its state the same names. For each query, `peak` is the top score so far,
`mass` is the sum of exp2(score - peak), and `mixed` is the sum of the values with those weights. So
the result is mixed / mass. A partial result's `log_masses` are peak + log2(mass).
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF, prefetch, soft_cap
from paceline.platforms.gpu.kernels.rotary import cache_offset


@triton.jit
def cap_scores(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """SOFTCAP is for scores that are not yet scaled."""
    return scores if SOFTCAP is None else soft_cap(scores, SOFTCAP)


@triton.jit
def load_sinks(sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """As scores in base 2, and finite, so that they can start a running softmax."""
    return tl.maximum(tl.load(sinks + heads) * 1.4426950408889634, -1e30)


@triton.jit
def first_tile(position: tl.tensor, WINDOW: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Where the earliest tile that `position` can see starts."""
    return 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // TILE * TILE


@triton.jit
def prefetch_pages(
    cache: tl.tensor,
    blocks: tl.tensor,
    kv_head: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    GAP: tl.constexpr,
) -> None:
    """Start bringing the keys and values of positions [begin, end) into L2."""
    PAGE_BYTES: tl.constexpr = 2 * PAGE * DIM * cache.dtype.element_ty.primitive_bitwidth // 8
    for at in range(begin, end, PAGE):
        page = cache_offset(tl.load(blocks + at // PAGE), kv_head, KV_HEADS, PAGE, DIM, GAP)
        prefetch(cache + page, PAGE_BYTES)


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
    own: tl.tensor,
    first_own: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    GAP: tl.constexpr,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SEES_AHEAD: tl.constexpr = False,
    reach: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold positions [begin, end) into each query's top score, mass and weighted values.

    Scores are in base 2, and `peak` starts finite. `begin` is a multiple of TILE. With `own`
    None, so is `end`, and all is visible. Otherwise a query sees WINDOW positions up to its `own`,
    of which `first_own` is the least, and with SEES_AHEAD all after it, or else those up to its
    `reach`. Slots from `end` on, and those before every query's window, are not loaded: they may
    hold NaN, which a zero would not cancel.
    """
    DIM: tl.constexpr = q.shape[1]
    lanes, dims = tl.arange(0, TILE), tl.arange(0, DIM)
    IS_FP8: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth == 8
    if IS_FP8 and q.dtype == tl.bfloat16:  # FP8 widens to float16 in one step, and to this in three
        q = q.to(tl.float16)
    # For few queries, values are transposed on their way to registers, which is fast only for
    # 16-bit elements. So FP8 values travel in pairs, and even and odd dimensions are mixed apart.
    IN_PAIRS: tl.constexpr = IS_FP8 and q.shape[0] < 64
    if IN_PAIRS:
        mixed, mixed_odd = tl.split(tl.reshape(mixed, (q.shape[0], DIM // 2, 2)))
    # Looked up a turn ahead, so that every pipeline stage goes to keys and values.
    ahead = 0 if TILE <= PAGE else lanes[:, None]
    pages = tl.load(blocks + (begin + ahead) // PAGE, begin + ahead < end, 0)
    slots = lanes[:, None] % PAGE
    for at in range(begin, end, TILE):
        positions = at + lanes
        starts = cache + cache_offset(pages, kv_head, KV_HEADS, PAGE, DIM, GAP) + at % PAGE * DIM
        pages = tl.load(blocks + (at + TILE + ahead) // PAGE, at + TILE + ahead < end, 0)
        keys = starts + (slots * DIM + dims[None, :])
        values = keys + PAGE * DIM
        if IN_PAIRS:
            pairs = (starts + PAGE * DIM).to(tl.pointer_type(tl.int16))
            values = pairs + (slots * (DIM // 2) + tl.arange(0, DIM // 2)[None, :])
        if own is None:
            k, v = tl.load(keys), tl.load(values)
        else:
            stored = (positions < end)[:, None]
            if WINDOW is not None:
                stored &= (positions > first_own - WINDOW)[:, None]
            k, v = tl.load(keys, stored, 0.0), tl.load(values, stored, 0.0)
        k = k.to(q.dtype)
        scores = cap_scores(tl.dot(q, tl.trans(k), input_precision="ieee"), SOFTCAP)
        if own is not None:
            last = own if reach is None else reach
            visible = positions[None, :] <= (end - 1 if SEES_AHEAD else tl.minimum(last, end - 1))
            if WINDOW is not None:
                visible &= positions[None, :] > own - WINDOW
            scores = tl.where(visible, scores, MINUS_INF)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        weights = weights.to(q.dtype)
        if IN_PAIRS:
            odd = (v >> 8).to(tl.int8).to(cache.dtype.element_ty, bitcast=True).to(q.dtype)
            mixed_odd = tl.dot(weights, odd, mixed_odd * decay[:, None], input_precision="ieee")
            v = v.to(tl.int8).to(cache.dtype.element_ty, bitcast=True)
        mixed = tl.dot(weights, v.to(q.dtype), mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    if IN_PAIRS:
        mixed = tl.interleave(mixed, mixed_odd)
    return peak, mass, mixed
