"""Kernels with a program for each token."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs


@triton.jit
def normalize(
    x: tl.tensor,
    norm: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """K columns from START, in rows of WIDTH."""
    k = tl.arange(0, triton.next_power_of_2(K))
    gain = tl.load(norm + k, k < K).to(tl.float32)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + START + k
    await_inputs(PDL)
    v = tl.load(x + offsets, k < K, 0.0).to(tl.float32)
    if bias is not None:
        v = tl.where(k < K, v - tl.sum(v) / K, 0.0)
    v = v * tl.rsqrt(tl.sum(v * v) / K + eps) * gain
    if bias is not None:
        v += tl.load(bias + k, k < K)
    if residual is not None:
        v += tl.load(residual + offsets, k < K)
    tl.store(out + offsets, v, k < K)


@triton.jit
def round_to_bytes(
    x: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each row, after an RMS norm if there is one, as FP8 or int8 times a scale for each group."""
    token, groups = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(K // GROUP))
    k = groups[:, None] * GROUP + tl.arange(0, triton.next_power_of_2(GROUP))[None, :]
    gain = 1.0 if norm is None else tl.load(norm + k, k < K, 0.0).to(tl.float32)
    await_inputs(PDL)
    v = tl.load(x + token * K + k, k < K, 0.0).to(tl.float32)
    squares = tl.sum(v * v)
    v *= gain
    IS_INTEGER: tl.constexpr = out.dtype.element_ty.is_int()
    steps = tl.maximum(tl.max(tl.abs(v), 1), 1e-30) / (127 if IS_INTEGER else 448)
    v *= (1 / steps)[:, None]
    tl.store(out + token * K + k, tl.floor(v + 0.5) if IS_INTEGER else v, k < K)
    if norm is not None:
        steps *= tl.rsqrt(squares / K + eps)
    if IS_INTEGER:  # which has no NaN, and the maximum passed over any
        steps = tl.where(squares == squares, steps, squares)
    tl.store(scales + token * (K // GROUP) + groups, steps, groups < K // GROUP)


@triton.jit
def keep_columns(
    x: tl.tensor, choices: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr, PDL: tl.constexpr
) -> None:
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    await_inputs(PDL)
    tl.store(x + token * WIDTH + k, 0.0, (k < WIDTH) & (k // RUN != tl.load(choices + token)))


@triton.jit
def apply_gates(
    x: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    START: tl.constexpr,
    RUN: tl.constexpr,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A token's row is cut into programs of BLOCK columns."""
    token, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    gate = tl.load(gates + token * GATES_WIDTH + START + k // RUN, k < WIDTH, 0.0).to(tl.float32)
    if FUNCTION == "sigmoid":
        gate = tl.sigmoid(gate)
    elif FUNCTION == "gelu_tanh":
        gate *= tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate))
    elif FUNCTION == "softplus":
        e = tl.exp(-tl.abs(gate))  # where 1 + e would round it away, a series takes over
        series = e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4)))
        gate = tl.maximum(gate, 0.0) + tl.where(e < 0.05, series, tl.log(1 + e))
    own = x + token * WIDTH + k
    tl.store(own, tl.load(own, k < WIDTH).to(tl.float32) * gate, k < WIDTH)


@triton.jit
def _rms_normed(y: tl.tensor, gain: tl.tensor, eps: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return y * tl.rsqrt(tl.sum(y * y) / K + eps) * gain.to(tl.float32)


@triton.jit
def add_branches(
    x: tl.tensor,
    factors: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    eps: tl.tensor,
    K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each run of K columns. `second` may be None."""
    k = tl.arange(0, triton.next_power_of_2(K))
    offsets, gain = tl.program_id(0).to(tl.int64) * K + k, tl.load(factors + k, k < K, 0.0)
    scalar = tl.load(factors + (K if second is None else 3 * K)).to(tl.float32)
    if second is not None:
        first_gain = tl.load(factors + K + k, k < K, 0.0)
        second_gain = tl.load(factors + 2 * K + k, k < K, 0.0)
    await_inputs(PDL)
    residual = tl.load(x + offsets, k < K, 0.0).to(tl.float32)
    y = tl.load(first + offsets, k < K, 0.0).to(tl.float32)
    if second is not None:
        other = tl.load(second + offsets, k < K, 0.0).to(tl.float32)
        y = _rms_normed(y, first_gain, eps, K) + _rms_normed(other, second_gain, eps, K)
    tl.store(x + offsets, (residual + _rms_normed(y, gain, eps, K)) * scalar, k < K)
