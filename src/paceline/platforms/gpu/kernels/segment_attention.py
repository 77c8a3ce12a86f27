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
    """SIZE of the DIM dimensions of `heads` [n, 1], or zeros. With `real` None, all heads exist."""
    dims = FIRST + tl.arange(0, SIZE)[None, :]
    if real is not None:
        part = tl.load(heads + dims, real & (dims < DIM), 0.0)
    elif FIRST + SIZE > DIM:
        part = tl.load(heads + dims, dims < DIM, 0.0)
    else:
        part = tl.load(heads + dims)
    return part


@triton.jit
def _fold_tile(
    q: tl.tensor,
    q_rest: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    mixed: tl.tensor,
    mixed_rest: tl.tensor,
    keys: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
    TO_VALUES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    REST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One turn of a running softmax in base 2, over the heads at `keys` [tile, 1]."""
    MAIN: tl.constexpr = q.shape[1]
    k = _load_part(keys, real, 0, MAIN, HEAD_DIM)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if REST:
        k_rest = _load_part(keys, real, MAIN, REST, HEAD_DIM)
        scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
    if real is not None:
        scores = tl.where(tl.trans(real), scores, MINUS_INF)
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    weights = weights.to(q.dtype)
    v = _load_part(keys + TO_VALUES, real, 0, MAIN, HEAD_DIM)
    mixed = tl.dot(weights, v, mixed * decay[:, None], input_precision="ieee")
    if REST:
        v_rest = _load_part(keys + TO_VALUES, real, MAIN, REST, HEAD_DIM)
        mixed_rest = tl.dot(weights, v_rest, mixed_rest * decay[:, None], input_precision="ieee")
    return new_peak, mass, mixed, mixed_rest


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
    lanes, whole = tl.arange(0, TILE)[:, None], length // TILE * TILE
    first_key = qkv + start * WIDTH + (HEADS + head // (HEADS // KV_HEADS)) * HEAD_DIM
    for _ in range(0, whole, TILE):
        peak, mass, mixed, mixed_rest = _fold_tile(
            q, q_rest, peak, mass, mixed, mixed_rest, first_key + lanes * WIDTH, None,
            scale, TO_VALUES, HEAD_DIM, REST,
        )  # fmt: skip
        first_key += TILE * WIDTH
    if whole < length:
        peak, mass, mixed, mixed_rest = _fold_tile(
            q, q_rest, peak, mass, mixed, mixed_rest, first_key + lanes * WIDTH,
            whole + lanes < length, scale, TO_VALUES, HEAD_DIM, REST,
        )  # fmt: skip

    results, share = out + ((start + tokens) * HEADS + head) * HEAD_DIM, (1 / mass)[:, None]
    dims, rest = tl.arange(0, MAIN)[None, :], MAIN + tl.arange(0, SPARE)[None, :]
    tl.store(results + dims, mixed * share, real & (dims < HEAD_DIM))
    if REST:
        tl.store(results + rest, mixed_rest * share, real & (rest < HEAD_DIM))
