"""Multiplies activations by gates that another product has computed."""

from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

import torch
from torch.nn import functional

from paceline.ops.op import Case, op

GateFunction: TypeAlias = Literal["sigmoid", "softplus", "identity", "gelu_tanh"]
_FUNCTIONS: dict[GateFunction, Callable[[torch.Tensor], torch.Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "identity": torch.positive,
    "gelu_tanh": lambda x: x * torch.sigmoid(1.5957691216 * (x + 0.044715 * x**3)),
}


def _cases() -> Iterator[Case]:
    """Multiples of 1/4, which every type holds exactly. Gates from -6 keep float16 normal."""
    for function in _FUNCTIONS:
        for columns, start, run in ((1100, 8, 1), (66, 3, 22)):
            x = (torch.arange(3 * columns).reshape(3, -1) * 37 % 65 - 32) / 4
            gates = (torch.arange(3 * 1120).reshape(3, -1) * 29 % 421 - 24) / 4
            gates[:, ::2] = gates[:, ::2] % 8 - 4
            if function == "gelu_tanh":  # which falls much faster
                gates.clamp_(min=-3)
            yield Case((x, gates), {"start": start, "run": run, "function": function})


@op(cases=_cases)
def apply_gates(
    x: torch.Tensor, gates: torch.Tensor, *, start: int, run: int, function: GateFunction
) -> None:
    """x[t, c] *= function(gates[t, start + c // run]). `run` divides the width of `x`."""
    own = gates[:, start : start + x.shape[1] // run]
    runs = x.view(len(x), -1, run)
    runs.copy_(runs.float() * _FUNCTIONS[function](own.float())[:, :, None])
