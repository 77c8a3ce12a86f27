"""Latent attention's cache write, and the way that reads latents as they are: absorbed weights.

A layer's cache is [blocks, PAGE, RANK + ROPE], and its blocks start STRIDE elements apart.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import (
    MINUS_INF,
    await_inputs,
    exit_early,
    padded,
    prefetch,
)
from paceline.platforms.gpu.kernels.latent_plan import MERGE_WIDTH, SPAN_WIDTH
from paceline.platforms.gpu.kernels.rotary import load_values


@triton.jit
def row_offset(
    slot: tl.tensor, ROW: tl.constexpr, PAGE: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    offset = slot.to(tl.int64) * ROW
    if STRIDE != PAGE * ROW:
        offset += (slot // PAGE).to(tl.int64) * (STRIDE - PAGE * ROW)
    return offset


@triton.jit
def load_rope_part(
    source: tl.tensor, wanted: tl.tensor, rotary: tl.tensor, position: tl.tensor, ROPE: tl.constexpr
) -> tl.tensor:
    """float32 [n, padded(ROPE)] from the addresses `source` [n, 1], rotated for `position`."""
    dims = tl.arange(0, padded(ROPE))[None, :]
    wanted = wanted & (dims < ROPE)
    x = tl.load(source + dims, wanted, 0.0).to(tl.float32)
    if rotary is not None:
        partners = tl.load(source + (dims + ROPE // 2) % ROPE, wanted, 0.0).to(tl.float32)
        cosines = rotary + position * ROPE + dims % (ROPE // 2)
        sines = tl.load(cosines + ROPE // 2, wanted, 0.0) * tl.where(dims < ROPE // 2, -1.0, 1.0)
        x = x * tl.load(cosines, wanted, 0.0) + partners * sines
    return x


@triton.jit
def fold_scores(
    scores: tl.tensor, peak: tl.tensor, mass: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A running softmax's step in base 2: the weights, the old sums' decay, and the new state."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    return weights, decay[:, None], new_peak, mass * decay + tl.sum(weights, 1)


@triton.jit
def store_latents(
    x: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    gain: tl.tensor,
    query_gain: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    LIMIT: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token. LIMIT is the largest magnitude that an FP8 cache holds."""
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    source = x + token * WIDTH + tl.zeros((1, 1), tl.int32)
    target = cache + row_offset(slot, RANK + ROPE, PAGE, STRIDE)
    await_inputs(PDL)

    if query_gain is not None:
        columns = tl.arange(0, padded(START))[None, :]
        normed = load_values(source, True, query_gain, eps, START, 1.0, padded(START))
        tl.store(queries + token * START + columns, normed, columns < START)
    dims = tl.arange(0, padded(RANK))[None, :]
    latent = load_values(source + START, True, gain, eps, RANK, 1.0, padded(RANK))
    tl.store(target + dims, latent, (dims < RANK) & (slot >= 0))
    if ROPE > 0:
        rope_dims = tl.arange(0, padded(ROPE))[None, :]
        key = load_rope_part(source + START + RANK, slot >= 0, rotary, position, ROPE)
        if LIMIT is not None:
            key = tl.where(key > LIMIT, LIMIT, tl.where(key < -LIMIT, -LIMIT, key))
        tl.store(target + RANK + rope_dims, key, (rope_dims < ROPE) & (slot >= 0))


@triton.jit(do_not_specialize=["num_tokens"])
def multiply_heads(
    x: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    are_wanted: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per tile of one head's outputs, and tile of tokens. `matrices` is [HEADS, N, K].

    Tokens that have 0 in `are_wanted`, a part of the step's plan, keep their rows of `out`.
    """
    TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head, first = tl.program_id(0) // TILES, tl.program_id(0) % TILES * BLOCK_N
    tokens = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    real = tokens < num_tokens
    if are_wanted is not None:
        real &= tl.load(are_wanted + tokens, real, 0) != 0
    if tl.max(real.to(tl.int32)) == 0:
        exit_early(PDL)
        return
    matrices += (head * N + first) * K
    if PDL and K % 8 == 0:
        ITEM_BYTES: tl.constexpr = matrices.dtype.element_ty.primitive_bitwidth // 8
        if tl.program_id(1) == 0:
            prefetch(matrices, tl.minimum(N - first, BLOCK_N) * (K * ITEM_BYTES))
    await_inputs(PDL)

    rows, outputs = tokens.to(tl.int64)[:, None], tl.arange(0, BLOCK_N)[None, :]
    x += rows * WIDTH + head * HEAD_STRIDE
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for at in range(0, K, BLOCK_K):
        inputs = at + tl.arange(0, BLOCK_K)
        a = tl.load(x + inputs[None, :], real[:, None] & (inputs < K)[None, :], 0.0)
        stored = (inputs < K)[:, None] & (first + outputs < N)
        b = tl.load(matrices + outputs * K + inputs[:, None], stored, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    out += (rows * HEADS + head) * N + first
    tl.store(out + outputs, total, real[:, None] & (first + outputs < N))


@triton.jit
def _look_up(
    at: tl.tensor,
    end: tl.tensor,
    blocks: tl.tensor,
    chosen: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The slots of a token's entries from `at`: -1 from `end` on, and where none is chosen.

    Without `chosen`, a tile that lies in one block gets only its first, which saves registers.
    """
    if chosen is not None:
        entries = at + tl.arange(0, TILE)
        positions = tl.load(chosen + entries, entries < end, -1)
    else:
        entries = at if TILE <= PAGE else at + tl.arange(0, TILE)
        positions = tl.where(entries < end, entries, -1)
    pages = tl.load(blocks + positions // PAGE, positions >= 0, 0)
    return tl.where(positions >= 0, pages * PAGE + positions % PAGE, -1)


@triton.jit(do_not_specialize=["block_width"])
def attend_latents(
    absorbed: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    chosen: tl.tensor,
    spans: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    rotary: tl.tensor,
    query_scales: tl.tensor,
    block_width: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    CHOSEN: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per tile of one token's heads, and span of its context or of its `chosen`.

    The mixed latents replace the `absorbed` queries [T, HEADS, RANK], or go to `partials` if the
    token has several spans. `queries` has WIDTH columns, and gives the part that rotates.
    """
    HEAD_TILES: tl.constexpr = (HEADS + HEAD_TILE - 1) // HEAD_TILE
    item = spans + tl.program_id(0) // HEAD_TILES * SPAN_WIDTH
    parts, token, row = tl.load(item), tl.load(item + 1).to(tl.int64), tl.load(item + 2)
    position, begin, end = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    partial = tl.load(item + 6)
    if parts == 0:
        exit_early(PDL)
        return
    blocks += row * block_width
    if query_scales is not None:
        scale *= tl.load(query_scales + position)
    await_inputs(PDL)

    heads = tl.program_id(0) % HEAD_TILES * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    dims, lanes = tl.arange(0, padded(RANK))[None, :], tl.arange(0, TILE)
    if chosen is not None:
        chosen += token * CHOSEN
    slots = _look_up(begin, end, blocks, chosen, PAGE, TILE)
    own, real = absorbed + (token * HEADS + heads) * RANK + dims, (heads < HEADS) & (dims < RANK)
    q = tl.load(own, real, 0.0)
    if ROPE > 0:
        source = queries + token * WIDTH + heads * (NOPE + ROPE) + NOPE
        q_rope = load_rope_part(source, heads < HEADS, rotary, position, ROPE).to(q.dtype)

    peak = tl.full((HEAD_TILE,), -1e30, tl.float32)
    mass = tl.zeros((HEAD_TILE,), tl.float32)
    mixed = tl.zeros((HEAD_TILE, padded(RANK)), tl.float32)
    for at in range(begin, end, TILE):
        rows = cache + row_offset(slots, RANK + ROPE, PAGE, STRIDE)
        if chosen is None and TILE <= PAGE:
            rows, is_seen = rows + lanes[:, None] * (RANK + ROPE), at + lanes < end
        else:
            rows, is_seen = rows[:, None], slots >= 0
        # Looked up a turn ahead, so that every pipeline stage goes to the latents.
        slots = _look_up(at + TILE, end, blocks, chosen, PAGE, TILE)
        latents = tl.load(rows + dims, is_seen[:, None] & (dims < RANK), 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(latents), input_precision="ieee")
        if ROPE > 0:
            rope_dims = tl.arange(0, padded(ROPE))[None, :]
            keys = tl.load(rows + RANK + rope_dims, is_seen[:, None] & (rope_dims < ROPE), 0.0)
            scores = tl.dot(q_rope, tl.trans(keys.to(q.dtype)), scores, input_precision="ieee")
        scores = tl.where(is_seen[None, :], scores * scale, MINUS_INF)
        weights, decay, peak, mass = fold_scores(scores, peak, mass)
        mixed = tl.dot(weights.to(q.dtype), latents, mixed * decay, input_precision="ieee")
    mass = tl.where(mass == 0, 1e-30, mass)  # a span can be empty
    mixed *= (1 / mass)[:, None]
    if parts == 1:
        tl.store(own, mixed, real)
    else:
        tl.store(partials + (partial * HEADS + heads) * RANK + dims, mixed, real)
        logs = (peak + tl.log2(mass))[:, None]
        tl.store(log_masses + partial * HEADS + heads, logs, heads < HEADS)


@triton.jit
def merge_latents(
    mixed: tl.tensor,
    merges: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    AT_ONCE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token that has several spans, head, and run of BLOCK dimensions."""
    item, head = merges + tl.program_id(0) * MERGE_WIDTH, tl.program_id(1)
    parts, token = tl.load(item), tl.load(item + 1).to(tl.int64)
    first, step = tl.load(item + 2), tl.load(item + 3)
    if parts == 0:
        exit_early(PDL)
        return
    await_inputs(PDL)

    dims = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    # Each row keeps its own sums, so that threads exchange nothing until the end.
    peak, mass = tl.full((AT_ONCE, 1), -1e30, tl.float32), tl.zeros((AT_ONCE, 1), tl.float32)
    total = tl.zeros((AT_ONCE, BLOCK), tl.float32)
    for at in range(0, parts, AT_ONCE):
        spans = at + tl.arange(0, AT_ONCE)[:, None]
        lines, real = (first + spans * step) * HEADS + head, spans < parts
        logs = tl.load(log_masses + lines, real, MINUS_INF)
        values = tl.load(partials + lines * RANK + dims, real & (dims < RANK), 0.0)
        new_peak = tl.maximum(peak, logs)
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        peak, mass, total = new_peak, mass * decay + weights, total * decay + weights * values
    shares = tl.exp2(peak - tl.max(peak))
    result = tl.sum(total * shares, 0, keep_dims=True) / tl.sum(mass * shares)
    tl.store(mixed + (token * HEADS + head) * RANK + dims, result, dims < RANK)
