"""Per-head norm, rotation and the cache write.

A layer's cache is [blocks, kv_heads, 2 (keys, values), PAGE, DIM], where DIM is HEAD_DIM
rounded up to a power of two and padded with zeros. A head's first ROTATED dimensions rotate.
Between one block and the next lie GAP elements, which are other layers'.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs


@triton.jit
def cache_offset(
    block: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    GAP: tl.constexpr,
) -> tl.tensor:
    """Where a block's keys start for one head. Its values start PAGE * DIM later."""
    offset = (block.to(tl.int64) * KV_HEADS + kv_head) * (2 * PAGE * DIM)
    return offset + block.to(tl.int64) * GAP if GAP else offset


@triton.jit
def _partner_dims(ROTATED: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """The dimension that each one rotates with."""
    dims = tl.arange(0, DIM)
    partners = tl.where(dims < ROTATED // 2, dims + ROTATED // 2, dims - ROTATED // 2)
    if ROTATED == DIM:
        partners = tl.max_contiguous(tl.multiple_of(partners, DIM // 2), DIM // 2)
    return partners[None, :]


@triton.jit
def load_rotation(
    rotary: tl.tensor,
    position: tl.tensor,
    norm: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Factors [1, DIM] for each dimension and for its partner, with the norm's gain folded in."""
    dims = tl.arange(0, DIM)[None, :]
    own, other = tl.full((1, DIM), 1, tl.float32), tl.zeros((1, DIM), tl.float32)
    if rotary is not None:
        cosines = rotary + position * ROTATED + dims % (ROTATED // 2)
        own = tl.load(cosines, dims < ROTATED, 1.0)
        other = tl.load(cosines + ROTATED // 2, dims < ROTATED, 0.0)
        other *= tl.where(dims < ROTATED // 2, -1.0, 1.0)
    if norm is not None:
        own *= tl.load(norm + dims, dims < HEAD_DIM, 0.0).to(tl.float32)
        other *= tl.load(norm + _partner_dims(ROTATED, DIM), dims < ROTATED, 0.0).to(tl.float32)
    return own, other


@triton.jit
def scale_keys(
    cache_scales: tl.tensor,
    q_own: tl.tensor,
    q_other: tl.tensor,
    k_own: tl.tensor,
    k_other: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Factors that divide keys by the cache's scale and multiply queries by it: scores stay."""
    scale = tl.load(cache_scales)
    return q_own * scale, q_other * scale, k_own / scale, k_other / scale


@triton.jit
def load_values(
    heads: tl.tensor,
    wanted: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    VALUE_DIM: tl.constexpr,
    VALUE_SCALE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """[n, DIM] in the activations' type, from the addresses `heads` [n, 1]."""
    dims = tl.arange(0, DIM)[None, :]
    v = tl.load(heads + dims, wanted & (dims < VALUE_DIM), 0.0)
    if norm is not None or VALUE_SCALE != 1:
        x = v.to(tl.float32)
        if norm is not None:
            x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE_DIM + eps)[:, None]
            x *= tl.load(norm + dims, dims < VALUE_DIM, 0.0).to(tl.float32)
        v = (x * VALUE_SCALE).to(v.dtype)
    return v


@triton.jit
def load_rotated(
    heads: tl.tensor,
    wanted: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
) -> tl.tensor:
    """float32 [n, DIM] from the addresses `heads` [n, 1]; zeros where not `wanted`."""
    DIM: tl.constexpr = own.shape[1]
    dims = tl.arange(0, DIM)[None, :]
    x = tl.load(heads + dims, wanted & (dims < HEAD_DIM), 0.0).to(tl.float32)
    partner = tl.load(heads + _partner_dims(ROTATED, DIM), wanted & (dims < ROTATED), 0.0)
    rotated = x * own + partner.to(tl.float32) * other
    if norm is not None:
        rotated *= tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
    return rotated


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    v_norm: tl.tensor,
    cache_scales: tl.tensor,
    query_scales: tl.tensor,
    eps: tl.tensor,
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
    BLOCK_HEADS: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token: rotated queries go to `queries`, keys and values to the cache.

    `qkv` has WIDTH columns. Without STORES, it has no keys and values.
    """
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    rotary_row = token if BY_TOKEN else position
    q_own, q_other = load_rotation(rotary, rotary_row, q_norm, HEAD_DIM, ROTATED, DIM)
    k_own, k_other = load_rotation(rotary, rotary_row, k_norm, HEAD_DIM, ROTATED, DIM)
    if cache_scales is not None:
        q_own, q_other, k_own, k_other = scale_keys(cache_scales, q_own, q_other, k_own, k_other)
    if query_scales is not None:
        factor = tl.load(query_scales + position)
        q_own, q_other = q_own * factor, q_other * factor
    source = qkv + token * WIDTH
    dims = tl.arange(0, DIM)[None, :]
    await_inputs(PDL)

    for first in tl.static_range(0, HEADS, BLOCK_HEADS):
        heads = first + tl.arange(0, BLOCK_HEADS)[:, None]
        wanted = heads < HEADS
        q = load_rotated(
            source + heads * HEAD_DIM, wanted, q_own, q_other, q_norm, eps, HEAD_DIM, ROTATED
        )
        tl.store(queries + (token * HEADS + heads) * HEAD_DIM + dims, q, wanted & (dims < HEAD_DIM))
    for first in tl.static_range(0, KV_HEADS if STORES else 0, BLOCK_HEADS):
        heads = first + tl.arange(0, BLOCK_HEADS)[:, None]
        wanted = (heads < KV_HEADS) & (slot >= 0)
        keys = source + (HEADS + heads) * HEAD_DIM
        k = load_rotated(keys, wanted, k_own, k_other, k_norm, eps, HEAD_DIM, ROTATED)
        values = keys + KV_HEADS * HEAD_DIM
        if VALUE_DIM < HEAD_DIM:
            values -= heads * (HEAD_DIM - VALUE_DIM)
        v = load_values(values, wanted, v_norm, eps, VALUE_DIM, VALUE_SCALE, DIM)
        if cache_scales is not None:
            v = v.to(tl.float32) / tl.load(cache_scales + 1)
        target = (
            cache + cache_offset(slot // PAGE, heads, KV_HEADS, PAGE, DIM, GAP) + slot % PAGE * DIM
        )
        tl.store(target + dims, k, wanted)
        tl.store(target + PAGE * DIM + dims, v, wanted)
