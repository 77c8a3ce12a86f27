"""Matrices as the kernels take them. `kernels/weights.py` gives the layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from paceline.platforms.ggml import GGML_GROUPS
from paceline.platforms.gpu.ggml import split_rows
from paceline.platforms.mixture import Mixture, Routing
from paceline.platforms.tensors import Activation, is_gated
from paceline.platforms.weights import Quantized, Weights, powers_of_two, stack_rows

_RUNS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class GpuWeight:
    matrix: torch.Tensor  # if gated, gate and up rows alternate
    scales: torch.Tensor | None
    zeros: torch.Tensor | None
    bias: torch.Tensor | None
    activation: Activation | None
    rows: int  # for each expert, where several are stacked
    inputs: int
    global_scales: torch.Tensor | None = None  # for FP4
    rounds_inputs: bool = False  # see `Quantized`
    ggml_bytes: int = 0  # of a group in its GGUF file: see `kernels/ggml.py`
    in_blocks: bool = False  # in each 128 rows, the even ones share their scales, and so do the odd

    @property
    def outputs(self) -> int:
        return self.rows // 2 if is_gated(self.activation) else self.rows

    @property
    def bits(self) -> int:
        return 8 * self.matrix.element_size() * self.matrix.shape[1] // self.inputs

    @property
    def tensors(self) -> tuple[torch.Tensor | None, ...]:
        return self.matrix, self.scales, self.zeros, self.global_scales

    @property
    def has_groups(self) -> bool:
        """Whether a row has several scales."""
        return self.layout["GROUP"] < self.inputs

    @property
    def layout(self) -> dict[str, int]:
        groups = 1 if self.scales is None else self.scales.shape[1]
        return {"K": self.inputs, "GROUP": self.ggml_bytes or self.inputs // groups}

    def epilogue(self, softcap: float | None = None) -> dict[str, Any]:
        function: object = softcap
        if isinstance(self.activation, str):
            function = self.activation.removesuffix("_gate")
        elif self.activation is not None:
            function = tuple(map(float, self.activation))
        return {"N": self.rows, "FUNCTION": function, "GATED": is_gated(self.activation)}


@dataclass(frozen=True)
class GpuExperts:
    router: GpuWeight
    up: GpuWeight
    down: GpuWeight
    routing: Routing
    selection_bias: torch.Tensor | None = None
    factors: torch.Tensor | None = None
    router_terms: int = 1  # the router is the sum of this many matrices, one below the other

    @property
    def count(self) -> int:
        """Over all ranks."""
        return self.router.rows // self.router_terms - self.routing.gates_shared


def pack_experts(mixture: Mixture, device: torch.device, dtype: torch.dtype) -> GpuExperts:
    router = mixture.router
    matrix, bias, terms = router.matrix, router.bias, 1
    if router.routing.sigmoid and dtype != torch.float32:
        # A float32 product would be slow. Two 16-bit terms are as exact as its own sum would be.
        matrix, terms = _in_two_terms(matrix, dtype), 2
        bias = None if bias is None else _in_two_terms(bias, dtype)
    return GpuExperts(
        pack([matrix], bias, None, device, dtype),
        pack(mixture.ups, mixture.up_biases, mixture.activation, device, dtype),
        pack(mixture.downs, mixture.down_biases, None, device, dtype),
        router.routing,
        None if router.selection_bias is None else router.selection_bias.to(device),
        None if router.factors is None else router.factors.to(device),
        terms,
    )


def _in_two_terms(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values rounded to `dtype`, and below them what that rounding lost."""
    rounded = values.to(dtype)
    return torch.cat([rounded, (values.float() - rounded).to(dtype)])


def pack(
    parts: Sequence[Weights],
    bias: torch.Tensor | None,
    activation: Activation | None,
    device: torch.device,
    dtype: torch.dtype,
) -> GpuWeight:
    """`parts` are one matrix, or one for each expert. `bias` has a row for each."""
    (rows, inputs), whole = parts[0].shape, stack_rows(parts)

    def place(tensor: torch.Tensor) -> torch.Tensor:
        if is_gated(activation):
            tensor = tensor.reshape(len(parts), 2, rows // 2, -1).transpose(1, 2)
        return tensor.to(device).reshape(len(parts) * rows, -1).contiguous()

    bias = None if bias is None else place(bias.to(dtype)).flatten()
    if not isinstance(whole, Quantized):
        return GpuWeight(place(whole.to(dtype)), None, None, bias, activation, rows, inputs)
    matrix = place(whole.values.view(torch.int8)).view(whole.values.dtype)
    if size := GGML_GROUPS.get(whole.kind):
        nibbles, headers = split_rows(whole.kind, matrix)
        return GpuWeight(
            nibbles, headers, None, bias, activation, rows, inputs, ggml_bytes=size.bytes
        )
    if whole.is_fp4:
        scales, factors = map(place, _fp4_scales(whole))
        words = _to_words(matrix)
        return GpuWeight(words, scales, None, bias, activation, rows, inputs, factors.flatten())
    if whole.kind == "int4":
        halves = (matrix + 8).view(torch.uint8)
        matrix = _to_words(halves[:, 0::2] | halves[:, 1::2] << 4)
    zeros = None if whole.zeros is None else place(whole.zeros)
    sizes = rows, inputs, None, whole.rounds_inputs
    in_blocks = whole.block_rows % 128 == 0 and rows % 128 == 0
    scales = place(whole.scales)
    return GpuWeight(matrix, scales, zeros, bias, activation, *sizes, in_blocks=in_blocks)


def _to_words(matrix: torch.Tensor) -> torch.Tensor:
    """Reorders the nibbles of each run, a piece at a time so that the copies stay small."""
    runs = matrix.view(torch.uint8).view(-1, 4, 4)  # [run, i, t], with h within a byte
    words = runs.new_empty((len(runs), 4, 2, 2))  # [run, t, h, i / 2], with i % 2 within a byte
    for start in range(0, len(runs), _RUNS_AT_ONCE):
        piece = slice(start, start + _RUNS_AT_ONCE)
        even, odd = runs[piece, 0::2].mT, runs[piece, 1::2].mT
        words[piece, :, 0] = even & 15 | odd << 4
        words[piece, :, 1] = even >> 4 | odd & 0xF0
    return words.view(len(matrix), -1).view(torch.int32)


def _fp4_scales(weight: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
    """The bits of the groups' scales, and the factor for each row that the kernels leave out."""
    if weight.global_scales is not None:
        return weight.scales.view(torch.int8), weight.global_scales * 256
    # A row's largest exponent becomes that of 2^126, so that none overflows. 0 stays 0.
    largest = weight.scales.amax(1, keepdim=True).clamp_(max=253)
    raised = weight.scales.clamp(max=253) + (253 - largest)
    return raised.masked_fill_(weight.scales == 0, 0), powers_of_two(largest)
