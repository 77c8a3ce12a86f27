"""An encoder's attention: both ways inside each segment of the tokens, and with no cache.

A row of `qkv` has HEADS queries, then KV_HEADS keys and as many values. Tensor cores take powers
of two, so a head is read as MAIN dimensions and REST more: 64 and 16 for a head of 72 or 80.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF
from paceline.platforms.gpu.kernels.rotary import load_rotated, load_rotation, load_values


@triton.jit
def rotate_heads(
    qkv: tl.tensor,
    out: tl.tensor,
    rotary: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    v_norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """A program per token and run of heads copies them to `out`, normed and rotated."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    at, real = (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM, dims < HEAD_DIM
    own, other = load_rotation(rotary, token, q_norm, HEAD_DIM, ROTATED, DIM)
    q = load_rotated(qkv + at, heads < HEADS, own, other, q_norm, eps, HEAD_DIM, ROTATED)
    tl.store(out + at + dims, q, (heads < HEADS) & real)
    at, wanted = at + HEADS * HEAD_DIM, heads < KV_HEADS
    own, other = load_rotation(rotary, token, k_norm, HEAD_DIM, ROTATED, DIM)
    k = load_rotated(qkv + at, wanted, own, other, k_norm, eps, HEAD_DIM, ROTATED)
    tl.store(out + at + dims, k, wanted & real)
    at += KV_HEADS * HEAD_DIM
    v = load_values(qkv + at, wanted, v_norm, eps, HEAD_DIM, 1, DIM)
    tl.store(out + at + dims, v, wanted & real)


@triton.jit
def _load_part(
    heads: tl.tensor, real: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """SIZE of the DIM dimensions of the `real` ones of `heads` [n, 1], and zeros for the rest."""
    dims = FIRST + tl.arange(0, SIZE)[None, :]
    return tl.load(heads + dims, real & (dims < DIM), 0.0)


@triton.jit
def segment_attention(
    qkv: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program per head and line of `items`: a segment's start, its length, and a first query."""
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    TO_VALUES: tl.constexpr = KV_HEADS * HEAD_DIM
    SPARE: tl.constexpr = REST if REST else 16  # with no REST, what has this size is not used
    head, item = tl.program_id(0) % HEADS, items + tl.program_id(0) // HEADS * 3
    start, length = tl.load(item).to(tl.int64), tl.load(item + 1)
    tokens = tl.load(item + 2) + tl.arange(0, QUERY_TILE)[:, None]
    queries, real = qkv + (start + tokens) * WIDTH + head * HEAD_DIM, tokens < length
    q = _load_part(queries, real, 0, MAIN, HEAD_DIM)
    q_rest = _load_part(queries, real, MAIN, SPARE, HEAD_DIM)

    peak, mass = tl.full((QUERY_TILE,), -1e30, tl.float32), tl.zeros((QUERY_TILE,), tl.float32)
    mixed = tl.zeros((QUERY_TILE, MAIN), tl.float32)
    mixed_rest = tl.zeros((QUERY_TILE, SPARE), tl.float32)
    first_key = qkv + start * WIDTH + (HEADS + head // (HEADS // KV_HEADS)) * HEAD_DIM
    lanes = tl.arange(0, TILE)
    # The last tile stays in the loop: outside one, ptxas 12.8 miscompiles the narrow product.
    for at in range(0, length, TILE):
        left = length - at
        keys, exist = first_key + lanes[:, None] * WIDTH, lanes[:, None] < left
        k = _load_part(keys, exist, 0, MAIN, HEAD_DIM)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST:
            k_rest = _load_part(keys, exist, MAIN, REST, HEAD_DIM)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        if left < TILE:
            scores = tl.where(lanes[None, :] < left, scores, MINUS_INF)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)  # in base 2
        weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        weights, decay = weights.to(q.dtype), decay[:, None]
        v = _load_part(keys + TO_VALUES, exist, 0, MAIN, HEAD_DIM)
        mixed = tl.dot(weights, v, mixed * decay, input_precision="ieee")
        if REST:
            v_rest = _load_part(keys + TO_VALUES, exist, MAIN, REST, HEAD_DIM)
            mixed_rest = tl.dot(weights, v_rest, mixed_rest * decay, input_precision="ieee")
        first_key += TILE * WIDTH

    results, share = out + ((start + tokens) * HEADS + head) * HEAD_DIM, (1 / mass)[:, None]
    dims, rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, SPARE)[None, :]
    tl.store(results + dims, mixed * share, real & (dims < HEAD_DIM))
    if REST:
        tl.store(results + rest, mixed_rest * share, real & (rest < HEAD_DIM))
