"""Embeddings, norms and matrix products. Sums and epilogues are in float32."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from paceline.platforms.tensors import Activation, ClampedGate, Norm, is_gated
from paceline.platforms.tpu.cells import program

jax.tree_util.register_dataclass(Norm, data_fields=["weight", "bias"], meta_fields=["eps"])

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    # As a sigmoid, since 1 + tanh loses the digits of a small result.
    "gelu_tanh": lambda x: x * jax.nn.sigmoid(1.5957691216 * (x + 0.044715 * x**3)),
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "identity": lambda x: x,
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Its parts are cells outside a program, and arrays inside."""

    # [outputs, inputs]. For int4, byte k has input k low and input k + inputs / 2 high.
    values: Any
    bias: Any = None
    activation: Activation | None = field(default=None, metadata={"static": True})
    scales: Any = None  # as in `Quantized`
    zeros: Any = None
    kind: str | None = field(default=None, metadata={"static": True})

    def __getitem__(self, index: Array) -> "Matrix":
        """Some rows, or one of a stack of experts."""
        picked: Matrix = jax.tree.map(lambda part: part[index], self)
        return picked

    def floats(self) -> Array:
        values: Array = self.values
        if self.kind is None:
            return values
        if self.kind == "int4":
            values = jnp.concatenate([values << 4 >> 4, values >> 4], axis=1)
        groups = values.astype(jnp.float32).reshape(*self.scales.shape, -1)
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        return jnp.multiply(groups, self.scales[..., None]).reshape(values.shape)


def matmul(left: Array, right: Array, right_axis: int) -> Array:
    """In float32. Unless told, a TPU would round float32 operands to bfloat16."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((1,), (right_axis,)), ((), ())
    return lax.dot_general(left, right, axes, precision, preferred_element_type=jnp.float32)


def normalized(x: Array, norm: Norm | None) -> Array:
    x = x.astype(jnp.float32)
    if norm is None:
        return x
    if norm.bias is not None:
        x -= x.mean(-1, keepdims=True)
    x = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + norm.eps) * norm.weight
    return _add(x, norm.bias)


def project(x: Array, weight: Matrix, residual: Array | None = None) -> Array:
    y = _add(_add(matmul(x, weight.floats().astype(x.dtype), 1), weight.bias), residual)
    if weight.activation is None:
        return y
    if isinstance(weight.activation, ClampedGate):
        (gate, up), (gate_limit, up_limit, slope, offset) = jnp.split(y, 2, 1), weight.activation
        gate, up = jnp.minimum(gate, gate_limit), jnp.clip(up, -up_limit, up_limit)
        return gate * jax.nn.sigmoid(slope * gate) * (up + offset)
    function = _FUNCTIONS[weight.activation.removesuffix("_gate")]
    if is_gated(weight.activation):
        gate, up = jnp.split(y, 2, axis=1)
        return function(gate) * up
    return function(y)


def capped(x: Array, softcap: float | None) -> Array:
    return x if softcap is None else softcap * jnp.tanh(x / softcap)


def _add(y: Array, other: Array | None) -> Array:
    return y if other is None else y + other


@program()
def embed(
    weight: Matrix, token_ids: Array, residual: Array | None, *, scale: float, dtype: Any
) -> tuple[Array]:
    rows = weight[token_ids].floats().astype(jnp.float32)
    return (_add(rows * scale, residual).astype(dtype),)


@program()
def normalize(x: Array, norm: Norm, residual: Array | None, *, start: int) -> tuple[Array]:
    columns = slice(start, start + len(norm.weight))
    return (x.at[:, columns].set(_add(normalized(x[:, columns], norm), residual).astype(x.dtype)),)


@program()
def linear(x: Array, weight: Matrix, norm: Norm | None, residual: Array | None) -> tuple[Array]:
    return (project(normalized(x, norm).astype(x.dtype), weight, residual).astype(x.dtype),)


@program()
def logits(x: Array, weight: Matrix, norm: Norm | None, *, softcap: float | None) -> tuple[Array]:
    return (capped(project(normalized(x, norm).astype(x.dtype), weight), softcap),)


@program()
def keep_columns(x: Array, choices: Array, *, width: int) -> tuple[Array]:
    choices = jnp.pad(choices[: len(x)], (0, max(len(x) - len(choices), 0)))
    return (jnp.where(jnp.arange(x.shape[1]) // width == choices[:, None], x, 0),)


@program()
def add_branches(
    x: Array, factors: Array, branches: tuple[Array, ...], *, run: int, eps: float
) -> tuple[Array]:
    def norm(y: Array, index: int) -> Array:
        return normalized(y.reshape(-1, run), Norm(factors[index * run : (index + 1) * run], eps))

    y = branches[0] if len(branches) == 1 else norm(branches[0], 1) + norm(branches[1], 2)
    scalar = factors[(2 * len(branches) - 1) * run]
    return (((x + norm(y, 0).reshape(x.shape)) * scalar).astype(x.dtype),)


@program()
def apply_gates(x: Array, gates: Array, *, start: int, run: int, function: str) -> tuple[Array]:
    own = gates[:, start : start + x.shape[1] // run].astype(jnp.float32)
    own = _FUNCTIONS[function](own)
    return ((x * jnp.repeat(own, run, axis=1)).astype(x.dtype),)


@program()
def take(x: Array, indices: Array) -> tuple[Array]:
    return (x[indices],)


@program()
def first_rows(x: Array, *, count: int) -> tuple[Array]:
    return (x[:count],)
