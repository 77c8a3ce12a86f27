"""Copies weights into the layout of csrc/kernels/matrix.h."""

import math
from collections.abc import Sequence

import torch

from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.layouts import NULL, Format, Function, Matrix, PackedWeight
from paceline.platforms.ggml import UnroundedMatrix
from paceline.platforms.tensors import Activation, ClampedGate, is_gated
from paceline.platforms.weights import GGML_KINDS, Quantized, Weights

_FLOAT_FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.float16: Format.FLOAT16,
    torch.bfloat16: Format.BFLOAT16,
}
_QUANTIZED_FORMATS = {
    "fp8": Format.FLOAT8,
    "int8": Format.INT8,
    "int4": Format.INT4,
    "mxfp4": Format.FLOAT4,
    "nvfp4": Format.FLOAT4,
} | {kind: Format[kind] for kind in GGML_KINDS}
_SCALE_FORMATS = _FLOAT_FORMATS | {torch.float8_e4m3fn: Format.FLOAT8, torch.uint8: Format.EXPONENT}


class Packer:
    def __init__(self, device: Device, dtype: torch.dtype | None, in_twins: bool = False) -> None:
        """Floats are rounded to `dtype`. With none, each matrix keeps its own type."""
        self._device = device
        self._in_twins = in_twins
        self._dtype = dtype
        self.spans: list[tuple[int, int]] = []  # the address and size of all that it has taken
        self._sources: list[torch.Tensor] = []  # outlive a wait that is interrupted

    def pack(
        self,
        stack: Sequence[Weights],
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
        into: PackedWeight | None = None,
        as_shorts: bool = False,
    ) -> PackedWeight:
        """Place matrices of one shape and format end to end. The result describes the first.

        `bias` has a row for each. They go to new memory, or to that of `into`. With
        `as_shorts`, 16-bit floats become INT16_TWINS.
        """
        start, bias_start = (into.matrix.address, into.bias_address) if into else (NULL, NULL)
        gated = is_gated(activation)
        if isinstance(activation, ClampedGate):
            function, clamps = Function.CLAMPED_GATE, activation
        else:
            function = Function[(activation or "identity").removesuffix("_gate").upper()]
            clamps = None
        panels = math.ceil(stack[0].shape[0] / self._device.kernels.panel_width)
        first = stack[0]
        dtype = self._dtype or (torch.float32 if isinstance(first, Quantized) else first.dtype)
        matrix = _describe(first, dtype, gated)
        if as_shorts and matrix.format in (Format.FLOAT16, Format.BFLOAT16):
            group_size = self._device.kernels.short_group
            matrix = matrix._replace(format=Format.INT16_TWINS, group_size=group_size)
        elif self._in_twins and matrix.format is Format.BFLOAT16 and matrix.inputs % 2 == 0:
            matrix = matrix._replace(format=Format.BFLOAT16_TWINS)
        matrix = self._pack_stack(stack, matrix, dtype, panels, start)
        if bias is None:
            return PackedWeight(matrix, panels, NULL, function, clamps)
        columns = bias.to(self._dtype or torch.float32).reshape(len(stack), -1, 1).unbind()
        vector = _describe(columns[0], torch.float32, gated)
        packed_bias = self._pack_stack(columns, vector, torch.float32, panels, bias_start)
        return PackedWeight(matrix, panels, packed_bias.address, function, clamps)

    def _pack_stack(
        self, stack: Sequence[Weights], matrix: Matrix, dtype: torch.dtype, panels: int, start: int
    ) -> Matrix:
        size = panels * self._device.kernels.panel_width * matrix.row_bytes
        if not start:
            start = self._device.arena.dense(len(stack) * size)
            self.spans.append((start, len(stack) * size))
        for index, weights in enumerate(stack):
            self._fill(matrix._replace(address=start + index * size), panels, weights, dtype)
        return matrix._replace(address=start)

    def _fill(self, matrix: Matrix, panels: int, weights: Weights, dtype: torch.dtype) -> None:
        if isinstance(weights, UnroundedMatrix):
            self._device.launch("quantize", panels, *matrix, *self._floats(weights.values))
        elif matrix.format is Format.INT16_TWINS:
            assert isinstance(weights, torch.Tensor)
            self._device.launch("pack_shorts", panels, *matrix, *self._floats(weights.to(dtype)))
        else:
            self._device.launch("pack", panels, *matrix, *self._addresses(weights, dtype))
        self._device.synchronize()
        self._sources.clear()

    def _floats(self, values: torch.Tensor) -> tuple[int, Format]:
        """The source of a kernel that rounds as it packs."""
        values = values.float() if values.dtype == torch.float16 else values
        return self._hold(values), _FLOAT_FORMATS[values.dtype]

    def _addresses(self, weights: Weights, dtype: torch.dtype) -> list[int]:
        parts: list[torch.Tensor | None]
        if isinstance(weights, Quantized):
            zeros = None if weights.zeros is None else weights.zeros.bfloat16()
            factors = weights.global_scales
            if factors is None and weights.is_fp4:
                factors = torch.ones(weights.shape[0])
            parts = [weights.values, weights.scales, zeros, factors]
        else:
            parts = [weights.to(dtype), None, None, None]
        return [NULL if part is None else self._hold(part) for part in parts]

    def _hold(self, source: torch.Tensor) -> int:
        self._sources.append(source.contiguous())
        return self._sources[-1].data_ptr()


def _describe(weights: Weights, dtype: torch.dtype, gated: bool) -> Matrix:
    rows, inputs = weights.shape
    matrix = Matrix(
        NULL, _FLOAT_FORMATS[dtype], inputs, rows // 2 if gated else rows, gated, inputs
    )
    if not isinstance(weights, Quantized):
        return matrix
    return matrix._replace(
        format=_QUANTIZED_FORMATS[weights.kind],
        group_size=weights.group_size,
        scale_format=_SCALE_FORMATS[weights.scales.dtype],
        has_zeros=weights.zeros is not None,
    )
