"""Matrix products with the norm before them, and the bias, gate and residual after, fused in.

Weights are [N, K]. A gated weight alternates gate and up rows, and gives N / 2 outputs. An
argument that is None switches its stage off.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs


@triton.jit
def _gate(y: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _target(
    out: tl.tensor,
    rows: tl.tensor,
    num_rows: tl.tensor,
    tile: tl.tensor,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where the results of the `tile`-th run of weight rows go, and which of them exist."""
    SHRINK: tl.constexpr = 2 if GATED else 1
    columns = tile * (BLOCK_N // SHRINK) + tl.arange(0, BLOCK_N // SHRINK)[None, :]
    addresses = out + rows.to(tl.int64)[:, None] * (N // SHRINK) + columns
    return addresses, (rows < num_rows)[:, None] & (columns < N // SHRINK)


@triton.jit
def _activate(y: tl.tensor, bias: tl.tensor, features: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    if bias is not None:
        y += tl.load(bias + features).to(tl.float32)[None, :]
    return _gate(y) if GATED else y


@triton.jit
def _load_columns(addresses: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(addresses) if EVEN else tl.load(addresses, inside, 0.0)


@triton.jit
def matvec(
    x: tl.tensor,
    weight: tl.tensor,
    norm: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token. EARLY runs of columns are in registers before the previous kernel has ended."""
    tile = tl.program_id(0)
    features = tl.minimum(tile * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    k = tl.arange(0, BLOCK_K)[None, :]
    weights = weight + features.to(tl.int64)[:, None] * K + k
    EVEN: tl.constexpr = K % BLOCK_K == 0
    early = ()
    for at in tl.static_range(0, min(K, EARLY * BLOCK_K), BLOCK_K):
        early += (tl.load(weights + at, k + at < K, 0.0, eviction_policy="evict_first"),)
    if norm is not None:
        gain = _load_columns(norm + k, k < K, EVEN)
    await_inputs(PDL)

    addresses, inside = _target(out, tl.arange(0, 1), 1, tile, N, BLOCK_N, GATED)
    residual = tl.load(addresses, inside, 0.0) if ACCUMULATE else 0.0
    y = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for at in tl.static_range(0, K, BLOCK_K):
        if at < EARLY * BLOCK_K:
            w = early[at // BLOCK_K]
        else:
            w = tl.load(weights + at, k + at < K, 0.0, eviction_policy="evict_first")
        v = _load_columns(x + at + k, k + at < K, EVEN).to(tl.float32)
        if norm is not None:
            if at > 0:
                gain = _load_columns(norm + at + k, k + at < K, EVEN)
            squares += v * v
            v *= gain.to(tl.float32)
        y += w.to(tl.float32) * v
    total = tl.sum(y, 1)[None, :]
    if norm is not None:
        total *= tl.rsqrt(tl.sum(squares, 1) / K + eps)[:, None]
    tl.store(addresses, _activate(total, bias, features, GATED) + residual, inside)


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # Programs that run together share a few row tiles and weight tiles, which L2 then holds.
    GROUP: tl.constexpr = 8
    NUM_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    group, within = tl.program_id(0) // (GROUP * NUM_TILES), tl.program_id(0) % (GROUP * NUM_TILES)
    group_size = tl.minimum(tl.cdiv(num_rows, BLOCK_M) - group * GROUP, GROUP)
    row_tile, tile = group * GROUP + within % group_size, within // group_size

    rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    features = tl.minimum(tile * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    k = tl.arange(0, BLOCK_K)
    inputs = x + rows.to(tl.int64)[:, None] * K + k[None, :]
    weights = weight + features.to(tl.int64)[None, :] * K + k[:, None]
    EVEN: tl.constexpr = K % BLOCK_K == 0
    await_inputs(PDL)

    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for at in range(0, K, BLOCK_K):
        inside = k + at < K
        present = (rows < num_rows)[:, None]
        v = tl.load(inputs + at, present if EVEN else present & inside[None, :], 0.0)
        y = tl.dot(v, _load_columns(weights + at, inside[:, None], EVEN), y)
    addresses, real = _target(out, rows, num_rows, tile, N, BLOCK_N, GATED)
    result = _activate(y, bias, features, GATED)
    if ACCUMULATE:
        result += tl.load(addresses, real, 0.0)
    tl.store(addresses, result, real)


@triton.jit
def rms_norm(
    x: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    k = tl.arange(0, BLOCK)
    gain = tl.load(norm + k, k < K).to(tl.float32)
    offsets = tl.program_id(0).to(tl.int64) * K + k
    await_inputs(PDL)
    v = tl.load(x + offsets, k < K, 0.0).to(tl.float32)
    tl.store(out + offsets, v * tl.rsqrt(tl.sum(v * v) / K + eps) * gain, k < K)


@triton.jit
def silu_gate(
    y: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0), tl.program_id(1)
    features = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    await_inputs(PDL)
    values = tl.load(y + row.to(tl.int64) * N + features, features < N, 0.0).to(tl.float32)
    addresses, real = _target(out, row + tl.arange(0, 1), row + 1, tile, N, BLOCK, True)
    tl.store(addresses, _gate(values), real)
