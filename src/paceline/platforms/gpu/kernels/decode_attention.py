"""All of attention for sequences with one token: norm, rotation, cache write and split-KV."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import (
    MINUS_INF,
    await_inputs,
    await_previous,
    exit_early,
    join_previous,
)
from paceline.platforms.gpu.kernels.inputs import ITEM_WIDTH
from paceline.platforms.gpu.kernels.rotary import (
    cache_offset,
    load_rotated,
    load_rotation,
    load_values,
    scale_keys,
)
from paceline.platforms.gpu.kernels.softmax_tile import (
    attend,
    cap_scores,
    load_sinks,
    prefetch_pages,
)


@triton.jit(do_not_specialize=["block_width", "follows_shared"])
def decode_attention(
    qkv: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    items: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    arrivals: tl.tensor,
    rotary: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    v_norm: tl.tensor,
    cache_scales: tl.tensor,
    query_scales: tl.tensor,
    sinks: tl.tensor,
    block_width: tl.tensor,
    follows_shared: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    GAP: tl.constexpr,
    ROTATED: tl.constexpr,
    WIDTH: tl.constexpr,
    STORES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    TILE: tl.constexpr,
    PREFETCH: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per KV head and span of earlier positions, for all the head's queries.

    A sequence's first span also takes the sinks, and the new token, straight from registers.
    `qkv` has WIDTH columns. Without STORES, the new key and value are already in the cache.
    `follows_shared` is 1 if the kernel before this one is `shared_attention`.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, index = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    item = items + index * ITEM_WIDTH
    row, token, count = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    position, begin, end = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    first, parts = tl.load(item + 6), tl.load(item + 7)
    first_partial, num_partials = tl.load(item + 8), tl.load(item + 9)
    if count == 0:
        exit_early(PDL)
        return

    blocks += row * block_width
    if PDL:
        ahead = tl.minimum(end, begin + PREFETCH)
        prefetch_pages(cache, blocks, kv_head, begin, ahead, KV_HEADS, PAGE, DIM, GAP)
    rotary_row = token if BY_TOKEN else position
    q_own, q_other = load_rotation(rotary, rotary_row, q_norm, HEAD_DIM, ROTATED, DIM)
    k_own, k_other = load_rotation(rotary, rotary_row, k_norm, HEAD_DIM, ROTATED, DIM)
    if cache_scales is not None:
        q_own, q_other, k_own, k_other = scale_keys(cache_scales, q_own, q_other, k_own, k_other)
    if query_scales is not None:
        factor = tl.load(query_scales + position)
        q_own, q_other = q_own * factor, q_other * factor
    newest = cache_offset(tl.load(blocks + position // PAGE), kv_head, KV_HEADS, PAGE, DIM, GAP)
    if follows_shared:
        join_previous(PDL)
    else:
        await_inputs(PDL)

    members, dims = tl.arange(0, GROUP_TILE)[:, None], tl.arange(0, DIM)[None, :]
    heads, real = kv_head * GROUP + members, members < GROUP
    source = qkv + token.to(tl.int64) * WIDTH
    keys = source + (HEADS + kv_head) * HEAD_DIM
    queries = source + heads * HEAD_DIM
    q = load_rotated(queries, real, q_own, q_other, q_norm, eps, HEAD_DIM, ROTATED)
    if STORES:
        k = load_rotated(keys, True, k_own, k_other, k_norm, eps, HEAD_DIM, ROTATED)
        values = keys + KV_HEADS * HEAD_DIM
        if VALUE_DIM < HEAD_DIM:
            values -= kv_head * (HEAD_DIM - VALUE_DIM)
        v = load_values(values, True, v_norm, eps, VALUE_DIM, VALUE_SCALE, DIM)
        q, k = q.to(v.dtype), k.to(v.dtype)
        if cache_scales is not None:
            v = (v.to(tl.float32) / tl.load(cache_scales + 1)).to(q.dtype)
    is_first = index == first
    target = cache + newest + position % PAGE * DIM + dims
    if STORES:
        tl.store(target, k, is_first)
        tl.store(target + PAGE * DIM, v, is_first)
    else:
        q, k, v = q.to(qkv.dtype.element_ty), tl.load(target), tl.load(target + PAGE * DIM)

    own_scores = cap_scores(tl.sum(q.to(tl.float32) * k.to(tl.float32), 1), SOFTCAP)
    peak = tl.where(is_first, own_scores * scale, -1e30)
    mass = tl.where(is_first, tl.full((GROUP_TILE,), 1, tl.float32), 0.0)
    mixed = mass[:, None] * v.to(tl.float32)
    if sinks is not None:
        sink = load_sinks(sinks, kv_head * GROUP + tl.minimum(tl.arange(0, GROUP_TILE), GROUP - 1))
        new_peak = tl.where(is_first, tl.maximum(peak, sink), peak)
        decay = tl.exp2(peak - new_peak)
        mass = tl.where(is_first, decay + tl.exp2(tl.minimum(sink - new_peak, 0.0)), 0.0)
        peak, mixed = new_peak, mixed * decay[:, None]
    peak, mass, mixed = attend(
        q, peak, mass, mixed, cache, blocks, kv_head, begin, end, position, position,
        scale, KV_HEADS, PAGE, GAP, TILE, WINDOW, SOFTCAP,
    )  # fmt: skip
    mass = tl.maximum(mass, 1e-30)  # a span can be empty
    mixed *= (1 / mass)[:, None]
    if cache_scales is not None:
        mixed *= tl.load(cache_scales + 1)

    await_previous(PDL)  # `shared_attention` reads its queries from `out`, and writes partials
    out += token.to(tl.int64) * (HEADS * VALUE_DIM)
    if num_partials == 1:
        tl.store(out + heads * VALUE_DIM + dims, mixed, real & (dims < VALUE_DIM))
    else:
        lines = (first_partial + index - first) * HEADS + heads
        tl.store(partials + lines * DIM + dims, mixed, real)
        tl.store(log_masses + lines, (peak + tl.log2(mass))[:, None], real)
        tl.debug_barrier()  # every warp has stored before one thread announces it
        counter = arrivals + first * KV_HEADS + kv_head
        if tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1:
            tl.store(counter, 0)
            _merge(
                partials, log_masses, out, first_partial, num_partials, kv_head,
                HEADS, GROUP, VALUE_DIM, DIM,
            )  # fmt: skip


@triton.jit
def _merge(
    partials: tl.tensor,
    log_masses: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    parts: tl.tensor,
    kv_head: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """The last span to arrive joins them all, and a shared prefix's, in a fixed order."""
    MEMBERS: tl.constexpr = triton.next_power_of_2(GROUP)
    AT_ONCE: tl.constexpr = max(32 // MEMBERS, 1)
    members, dims = tl.arange(0, MEMBERS)[:, None], tl.arange(0, DIM)[None, :]
    heads = kv_head * GROUP + tl.minimum(members, GROUP - 1)
    peak = tl.full((MEMBERS, 1), -1e30, tl.float32)
    mass = tl.zeros((MEMBERS, 1), tl.float32)
    mixed = tl.zeros((MEMBERS, DIM), tl.float32)
    for at in range(0, parts, AT_ONCE):
        spans = at + tl.arange(0, AT_ONCE)[:, None, None]
        lines = (first + spans) * HEADS + heads[None, :, :]
        logs = tl.load(log_masses + lines, spans < parts, MINUS_INF, cache_modifier=".cg")
        values = tl.load(
            partials + lines * DIM + dims[None, :, :], spans < parts, 0.0, cache_modifier=".cg"
        )
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        weights, decay = tl.exp2(logs - new_peak[None, :, :]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 0)
        mixed = mixed * decay + tl.sum(weights * values, 0)
        peak = new_peak
    tl.store(out + heads * VALUE_DIM + dims, mixed / mass, (members < GROUP) & (dims < VALUE_DIM))
