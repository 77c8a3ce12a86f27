"""Matrices as the kernels take them. `kernels/weights.py` gives the layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from paceline.platforms.tensors import Activation, Routing, is_gated
from paceline.platforms.weights import Quantized, Weights, stack_rows


@dataclass(frozen=True)
class GpuWeight:
    matrix: torch.Tensor  # if gated, gate and up rows alternate
    scales: torch.Tensor | None
    zeros: torch.Tensor | None
    bias: torch.Tensor | None
    activation: Activation | None
    rows: int  # for each expert, where several are stacked
    inputs: int

    @property
    def outputs(self) -> int:
        return self.rows // 2 if is_gated(self.activation) else self.rows

    @property
    def bits(self) -> int:
        return 8 * self.matrix.element_size() * self.matrix.shape[1] // self.inputs

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        return self.matrix, self.scales, self.zeros

    @property
    def layout(self) -> dict[str, int]:
        groups = 1 if self.scales is None else self.scales.shape[1]
        return {"K": self.inputs, "GROUP": self.inputs // groups}

    def epilogue(self, softcap: float | None = None) -> dict[str, Any]:
        function = self.activation.removesuffix("_gate") if self.activation else softcap
        return {"N": self.rows, "FUNCTION": function, "GATED": is_gated(self.activation)}


@dataclass(frozen=True)
class GpuExperts:
    router: GpuWeight
    gate_up: GpuWeight
    down: GpuWeight
    routing: Routing


def pack(
    parts: Sequence[Weights],
    bias: torch.Tensor | None,
    activation: Activation | None,
    device: torch.device,
    dtype: torch.dtype,
) -> GpuWeight:
    """`parts` are one matrix, or one for each expert."""
    (rows, inputs), whole = parts[0].shape, stack_rows(parts)

    def place(tensor: torch.Tensor) -> torch.Tensor:
        if is_gated(activation):
            tensor = tensor.reshape(len(parts), 2, rows // 2, -1).transpose(1, 2)
        return tensor.to(device).reshape(len(parts) * rows, -1).contiguous()

    bias = None if bias is None else place(bias.to(dtype)).flatten()
    if not isinstance(whole, Quantized):
        return GpuWeight(place(whole.to(dtype)), None, None, bias, activation, rows, inputs)
    matrix = place(whole.values.view(torch.int8)).view(whole.values.dtype)
    if whole.kind == "int4":
        halves = (matrix + 8).view(torch.uint8)
        matrix = halves[:, 0::2] | halves[:, 1::2] << 4
    zeros = None if whole.zeros is None else place(whole.zeros)
    return GpuWeight(matrix, place(whole.scales), zeros, bias, activation, rows, inputs)
