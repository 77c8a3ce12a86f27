"""Latent attention for long prefills: a context is expanded to keys and values once a step.

That costs a product for each position, and then a score costs a half to a third as much as with
absorbed weights. A pass takes some of the heads, from `first_head` on. Its scratch has `capacity`
positions for each, which sequences get in whole runs, with zeros after their ends.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF, await_inputs, exit_early, padded
from paceline.platforms.gpu.kernels.latent_absorbed import (
    fold_scores,
    load_rope_part,
    row_offset,
)
from paceline.platforms.gpu.kernels.latent_plan import RUN, RUN_WIDTH, TILE_WIDTH


@triton.jit(do_not_specialize=["block_width", "first_head", "capacity"])
def expand_latents(
    cache: tl.tensor,
    blocks: tl.tensor,
    runs: tl.tensor,
    num_runs: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    shared_keys: tl.tensor,
    block_width: tl.tensor,
    first_head: tl.tensor,
    capacity: tl.tensor,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per tile of one head's outputs, and share of the runs.

    `matrices` is [heads, N, RANK], or TRANSPOSED [heads, RANK, N]. `out` is [the pass's heads,
    capacity, N]. `shared_keys` [capacity, ROPE] may be None, and gets the rest of each row.
    """
    TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    head, count = tl.program_id(0) // TILES, tl.load(num_runs)
    if tl.program_id(1) >= count:
        exit_early(PDL)
        return
    await_inputs(PDL)

    lanes = tl.arange(0, RUN)[:, None]
    outputs = tl.program_id(0) % TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    matrices += (first_head + head) * (N * RANK) + outputs * (1 if TRANSPOSED else RANK)
    out += head.to(tl.int64) * capacity * N
    for run in range(tl.program_id(1), count, tl.num_programs(1)):
        item = runs + run * RUN_WIDTH
        real, row, positions = lanes < tl.load(item), tl.load(item + 1), tl.load(item + 2) + lanes
        pages = tl.load(blocks + row * block_width + positions // PAGE, real, 0)
        rows = cache + row_offset(pages * PAGE + positions % PAGE, RANK + ROPE, PAGE, STRIDE)
        total = tl.zeros((RUN, BLOCK_N), tl.float32)
        for at in range(0, RANK, BLOCK_K):
            dims = at + tl.arange(0, BLOCK_K)
            stored = (dims < RANK)[:, None] & (outputs < N)
            b = tl.load(matrices + dims[:, None] * (N if TRANSPOSED else 1), stored, 0.0)
            a = tl.load(rows + dims[None, :], real & (dims < RANK)[None, :], 0.0)
            total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
        places = (lanes + run * RUN).to(tl.int64)
        tl.store(out + places * N + outputs, total, outputs < N)
        if shared_keys is not None:  # noqa: SIM102  (only the first test is made while compiling)
            if tl.program_id(0) == 0:
                rope_dims = tl.arange(0, padded(ROPE))[None, :]
                keys = tl.load(rows + RANK + rope_dims, real & (rope_dims < ROPE), 0.0)
                keys = keys.to(shared_keys.dtype.element_ty)
                tl.store(shared_keys + places * ROPE + rope_dims, keys, rope_dims < ROPE)


@triton.jit
def _load_columns(
    rows: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, LEAST: tl.constexpr = 16
) -> tl.tensor:
    """From the addresses `rows` [n, 1], padded to at least LEAST columns. `real` may be None."""
    dims = tl.arange(0, max(padded(SIZE), LEAST))[None, :]
    if real is not None:
        x = tl.load(rows + dims, real & (dims < SIZE), 0.0)
    elif dims.shape[1] == SIZE:
        x = tl.load(rows + dims)
    else:
        x = tl.load(rows + dims, dims < SIZE, 0.0)
    return x


@triton.jit(do_not_specialize=["first_head", "num_heads", "capacity"])
def attend_expanded(
    queries: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    shared_keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    rotary: tl.tensor,
    query_scales: tl.tensor,
    first_head: tl.tensor,
    num_heads: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per head of the pass and tile of tokens.

    A score is up to three products, so that a key of 192 + 64 dimensions needs no padding.
    """
    LEADING: tl.constexpr = NOPE if NOPE <= 16 else padded(NOPE + 1) // 2
    VALUES: tl.constexpr = max(padded(VALUE_DIM), 64)  # ptxas miscompiles a chained [64, 32]
    head, item = tl.program_id(0) % num_heads, tiles + tl.program_id(0) // num_heads * TILE_WIDTH
    count, start = tl.load(item), tl.load(item + 1).to(tl.int64)
    position, first = tl.load(item + 2), tl.load(item + 3).to(tl.int64) * RUN
    if count == 0:
        exit_early(PDL)
        return
    await_inputs(PDL)

    tokens, lanes = tl.arange(0, QUERY_TILE)[:, None], tl.arange(0, TILE)
    real, own = tokens < count, position + tokens
    source = queries + (start + tokens) * WIDTH + (first_head + head) * (NOPE + ROPE)
    q = _load_columns(source, real, LEADING)
    if NOPE > LEADING:
        q_rest = _load_columns(source + LEADING, real, NOPE - LEADING)
    if ROPE > 0:
        q_rope = load_rope_part(source + NOPE, real, rotary, own, ROPE).to(q.dtype)
        shared_keys += first * ROPE
    if query_scales is not None:
        scale = scale * tl.load(query_scales + own, real, 1.0)
    keys += (head.to(tl.int64) * capacity + first) * NOPE
    values += (head.to(tl.int64) * capacity + first) * VALUE_DIM

    peak = tl.full((QUERY_TILE,), -1e30, tl.float32)
    mass = tl.zeros((QUERY_TILE,), tl.float32)
    mixed = tl.zeros((QUERY_TILE, VALUES), tl.float32)
    for at in range(0, position + count, TILE):
        places = (at + lanes)[:, None]
        k = _load_columns(keys + places * NOPE, None, LEADING)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if NOPE > LEADING:
            k_rest = _load_columns(keys + places * NOPE + LEADING, None, NOPE - LEADING)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        if ROPE > 0:
            k_rope = _load_columns(shared_keys + places * ROPE, None, ROPE)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
        scores = tl.where((at + lanes)[None, :] <= own, scores * scale, MINUS_INF)
        weights, decay, peak, mass = fold_scores(scores, peak, mass)
        v = _load_columns(values + places * VALUE_DIM, None, VALUE_DIM, VALUES)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay, input_precision="ieee")
    dims = tl.arange(0, VALUES)[None, :]
    out += ((start + tokens) * HEADS + first_head + head) * VALUE_DIM
    tl.store(out + dims, mixed * (1 / mass)[:, None], real & (dims < VALUE_DIM))
