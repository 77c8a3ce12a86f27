"""Matrix products, for weights of any format. An argument that is None switches its stage off.

Experts' weights and biases are stacked, N rows for each. A pair is a token and one of its experts,
and FANOUT pairs in a row read the same input.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs
from paceline.platforms.gpu.kernels.epilogue import load_addends, load_residual, store_activated
from paceline.platforms.gpu.kernels.weights import load_stored, row_scales, split_runs, widen


@triton.jit
def _load_columns(addresses: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(addresses) if EVEN else tl.load(addresses, inside, 0.0)


@triton.jit
def matvec(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    experts: tl.tensor,
    FANOUT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token, or a few pairs, with an RMS norm fused in.

    EARLY runs of columns are in registers before the previous kernel has ended.
    """
    tile, row = tl.program_id(0), tl.zeros((1, 1), tl.int64)
    features = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    lines = tl.minimum(features, N - 1).to(tl.int64)
    if experts is not None:
        await_inputs(PDL)
        first_line = tl.load(experts + tl.program_id(1)) * N
        lines += first_line
        if bias is not None:
            bias += first_line
        row += tl.program_id(1)
        x += tl.program_id(1) // FANOUT * K
    k = tl.arange(0, BLOCK_K)[None, :]
    EVEN: tl.constexpr = K % BLOCK_K == 0
    early = ()  # type: tuple[tl.tensor, ...]
    for at in tl.static_range(0, min(K, EARLY * BLOCK_K), BLOCK_K):
        early += (load_stored(weight, lines, at, K, BLOCK_K, "evict_first"),)
    if norm is not None:
        gain = _load_columns(norm + k, k < K, EVEN)
    factors = row_scales(scales, global_scales, lines[None, :], K, GROUP)
    if experts is None:
        await_inputs(PDL)

    addends = load_addends(bias, residual, row, True, features[None, :], N, GATED)
    y = 0.0
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for at in tl.static_range(0, K, BLOCK_K):
        if at < EARLY * BLOCK_K:
            w = early[at // BLOCK_K]
        else:
            w = load_stored(weight, lines, at, K, BLOCK_K, "evict_first")
        v = _load_columns(x + at + k, k + at < K, EVEN).to(tl.float32)
        if norm is not None:
            if at > 0:
                gain = _load_columns(norm + at + k, k + at < K, EVEN)
            squares += v * v
            v *= gain.to(tl.float32)
        if scales is None:
            y += w.to(tl.float32) * v
        else:
            runs, run_factors = split_runs(w, scales, zeros, lines, at, K, GROUP)
            y += tl.sum(runs * tl.reshape(v, (1, runs.shape[1], runs.shape[2])), 2) * run_factors
    total = tl.sum(y, 1)[None, :] * factors
    if norm is not None:
        total *= tl.rsqrt(tl.sum(squares, 1) / K + eps)[:, None]
    store_activated(total + addends, out, row, True, tile, N, FUNCTION, GATED)


@triton.jit
def _multiply(
    inputs: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scales: tl.tensor,
    lines: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The rows that start at `inputs` [m, 1], by the weight's `lines` [n]."""
    k = tl.arange(0, BLOCK_K)[None, :]
    y = tl.zeros((inputs.shape[0], lines.shape[0]), tl.float32)
    AS_STORED: tl.constexpr = inputs.dtype == weight.dtype
    if not AS_STORED:  # widened weights are in registers, where only a left operand can be
        y = tl.trans(y)
    for at in range(0, K, BLOCK_K):
        v = tl.load(inputs + k + at, real if K % BLOCK_K == 0 else real & (k + at < K), 0.0)
        stored = load_stored(weight, lines, at, K, BLOCK_K, "")
        if AS_STORED:
            y = tl.dot(v, tl.trans(stored), y, input_precision="ieee")
        else:
            w = widen(stored, scales, zeros, lines, at, K, GROUP, v.dtype)
            y = tl.dot(w.to(v.dtype), tl.trans(v), y, input_precision="ieee")
    if not AS_STORED:
        y = tl.trans(y)
    return y * row_scales(scales, global_scales, lines[None, :], K, GROUP)


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`x_tiles` and `weight_tiles` describe `x` and `weight` to the copy engine, or are None."""
    # Programs that run together share a band of row tiles and a few weight tiles, which L2 holds.
    BAND: tl.constexpr = 8
    NUM_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    band, within = tl.program_id(0) // (BAND * NUM_TILES), tl.program_id(0) % (BAND * NUM_TILES)
    height = tl.minimum(tl.cdiv(num_rows, BLOCK_M) - band * BAND, BAND)
    row_tile, tile = band * BAND + within % height, within // height
    first_row = row_tile * BLOCK_M
    if x_tiles is not None:  # rows past the end are slow to copy, so the last tile steps back
        first_row = tl.minimum(first_row, num_rows - BLOCK_M)
    rows = (first_row + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    real = (rows >= row_tile * BLOCK_M) & (rows < num_rows)
    features = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    lines = tl.minimum(features, N - 1).to(tl.int64)
    await_inputs(PDL)
    # A small tile has the registers to load its residual while it multiplies.
    HOLDS_RESIDUAL: tl.constexpr = residual is not None and BLOCK_M * BLOCK_N <= 4096
    if HOLDS_RESIDUAL:
        held = load_residual(residual, rows, real, features[None, :], N, GATED)
    if x_tiles is None:
        y = _multiply(
            x + rows * K, real, weight, scales, zeros, global_scales, lines, K, GROUP, BLOCK_K
        )
    else:
        y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for at in range(0, K, BLOCK_K):  # past an edge, the copies give zeros
            w = weight_tiles.load([tile * BLOCK_N, at])
            y = tl.dot(x_tiles.load([first_row, at]), tl.trans(w), y)
        y *= row_scales(scales, global_scales, lines[None, :], K, GROUP)
    if x_scales is not None:
        y *= tl.load(x_scales + rows, real, 0.0)
    if HOLDS_RESIDUAL:
        y += load_addends(bias, None, rows, real, features[None, :], N, GATED) + held.to(tl.float32)
    else:
        y += load_addends(bias, residual, rows, real, features[None, :], N, GATED)
    store_activated(y, out, rows, real, tile, N, FUNCTION, GATED)


@triton.jit
def grouped_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    groups: tl.tensor,
    FANOUT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per tile of the weight and line of `groups`: see `experts.sort_pairs`."""
    NUM_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    line, tile = groups + tl.program_id(0) // NUM_TILES * 3, tl.program_id(0) % NUM_TILES
    await_inputs(PDL)
    expert, start, count = tl.load(line), tl.load(line + 1), tl.load(line + 2)
    if count > 0:
        lanes = tl.arange(0, BLOCK_M)[:, None]
        real = lanes < count
        pairs = tl.load(order + start + lanes, real, 0).to(tl.int64)
        lines = tl.minimum(tile * BLOCK_N + tl.arange(0, BLOCK_N), N - 1).to(tl.int64) + expert * N
        y = _multiply(
            x + pairs // FANOUT * K,
            real,
            weight,
            scales,
            zeros,
            global_scales,
            lines,
            K,
            GROUP,
            BLOCK_K,
        )
        if bias is not None:
            y += tl.load(bias + lines).to(tl.float32)[None, :]
        store_activated(y, out, pairs, real, tile, N, FUNCTION, GATED)
