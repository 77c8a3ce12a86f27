"""A dense MLP, and the activations that configs name."""

import math

from paceline.models.layers.base import Forward, Layer, Scope
from paceline.models.layers.weights import Norm, from_stream, to_stream
from paceline.platforms.tensors import Activation, ClampedGate, Tensor, is_gated

# The functions that kernels have, by their names in configs.
_FUNCTIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


def read_activation(at: Scope, *allowed: Activation, field: str = "hidden_act") -> Activation:
    """The one of `allowed` whose function the config names; if it names none, the first."""
    by_function = {str(activation).removesuffix("_gate"): activation for activation in allowed}
    names = {name: by_function[one] for name, one in _FUNCTIONS.items() if one in by_function}
    if (named := at.config.get(field)) is not None and str(named) not in names:
        raise at.config.bad_field(field, named, f"one of {', '.join(names)}")
    return names.get(named, allowed[0])


def read_silu_limit(at: Scope, field: str) -> Activation:
    """`field` lists each block's limit on SiLU's result, where 0 is none.

    The kernels limit SiLU's input, so this finds the input that gives that result.
    """
    if not (stated := at.layer_setting(field)):
        return "silu_gate"
    limit = at.config.with_fields(**{field: stated}).number(field)
    low, high = limit, limit + 1  # SiLU is below the identity, by less than 1
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if middle / (1 + math.exp(-middle)) < limit else (low, middle)
    return ClampedGate(high, limit)


class Mlp(Layer):
    """x + output_norm(down(activation(up(norm(x))))). Ranks share out its inner columns."""

    def __init__(
        self,
        at: Scope,
        norm: Norm | None,
        *,
        activation: Activation | None = None,
        inner: int | None = None,
        bias: bool = False,
        output_norm: Norm | None = None,
        up: tuple[str, ...] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
    ) -> None:
        """`up` names the gate and the up projection, or one module, which has the gate first."""
        activation = activation or read_activation(at, "silu_gate", "gelu_tanh_gate")
        inner = inner or at.config.size("intermediate_size")
        own = at.shard.inner(inner)
        self.norm = norm
        self.up = from_stream(at, up, [(inner, own)] * (1 + is_gated(activation)), bias, activation)
        self.down = to_stream(at / down, inner, own, bias)
        self.output_norm = output_norm

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        return self.down.add_to(x, self.up(x, step, self.norm), step, self.output_norm)
