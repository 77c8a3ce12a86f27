"""What follows a matrix product: bias, residual, activation and the store.

A gated weight alternates gate and up rows, and gives N / 2 outputs. `features` [1, n] are a run
of the weight's rows, and `rows` [m, 1] are int64 tokens, of which those in `real` exist.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs, soft_cap


@triton.jit
def load_residual(
    residual: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    features: tl.tensor,
    N: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    columns = features // 2 + features % 2 * (N // 2) if GATED else features
    return tl.load(residual + rows * N + columns, real & (features < N), 0.0)


@triton.jit
def load_addends(
    bias: tl.tensor,
    residual: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    features: tl.tensor,
    N: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    total = 0.0
    if bias is not None:
        total += tl.load(bias + features, features < N, 0.0).to(tl.float32)
    if residual is not None:
        total += load_residual(residual, rows, real, features, N, GATED).to(tl.float32)
    return total


@triton.jit
def _apply(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """FUNCTION is an activation's name, a soft cap, or None."""
    if FUNCTION == "silu":
        x *= tl.sigmoid(x)
    elif FUNCTION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif FUNCTION is not None:
        x = soft_cap(x, FUNCTION)
    return x


@triton.constexpr_function
def _is_clamped(function: object) -> bool:
    """A `ClampedGate` arrives as the tuple of its fields."""
    return not isinstance(function, str)


@triton.jit
def _clamped_gate(gate: tl.tensor, up: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    """NaN passes through the limits."""
    gate = tl.where(gate > FIELDS[0], FIELDS[0], gate)
    up = tl.where(up > FIELDS[1], FIELDS[1], tl.where(up < -FIELDS[1], -FIELDS[1], up))
    return gate * tl.sigmoid(FIELDS[2] * gate) * (up + FIELDS[3])


@triton.jit
def activated(y: tl.tensor, FUNCTION: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    if GATED:
        gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        if _is_clamped(FUNCTION):
            y = _clamped_gate(gate, up, FUNCTION)
        else:
            y = _apply(gate, FUNCTION) * up
    else:
        y = _apply(y, FUNCTION)
    return y


@triton.jit
def store_activated(
    y: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    tile: tl.tensor,
    N: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """`y` is float32, for the `tile`-th run of the weight's rows."""
    WIDTH: tl.constexpr = N // 2 if GATED else N
    y = activated(y, FUNCTION, GATED)
    columns = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + rows * WIDTH + columns, y, real & (columns < WIDTH))


@triton.jit
def activate(
    y: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The epilogue alone, after cuBLAS."""
    row, tile = tl.full((1, 1), tl.program_id(0), tl.int64), tl.program_id(1)
    features = tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    await_inputs(PDL)
    values = tl.load(y + row * N + features, features < N, 0.0).to(tl.float32)
    values += load_addends(bias, residual, row, True, features, N, GATED)
    store_activated(values, out, row, True, tile, N, FUNCTION, GATED)
