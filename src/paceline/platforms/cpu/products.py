"""Matrix products as calls to the C kernels."""

import math

import numpy as np

from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.layouts import (
    Format,
    Matrix,
    PackedWeight,
    address_of,
    norm_fields,
    workspace_fields,
)
from paceline.platforms.cpu.memory import Array
from paceline.platforms.tensors import Norm

_RUN_BYTES = 128 << 10  # activations that stay in a core's own cache while weights stream by
_MIN_RUN_ROWS = 24  # enough work per weight to hide reading it from memory


class Products:
    def __init__(self, device: Device, activation_bytes: int) -> None:
        """Integer weights multiply activations rounded to `activation_bytes`: 1 or 2."""
        self._device = device
        self._terms = activation_bytes

    def prepare(self, x: Array, matrix: Matrix, norm: Norm | None = None) -> Array:
        """norm(x), in the form that `matrix` multiplies."""
        device, (rows, width), terms = self._device, x.shape, self._terms_for(matrix)
        if matrix.format.takes_blocks:
            words = width // device.kernels.block_inputs * terms * device.kernels.block_words
        elif matrix.format in (Format.BFLOAT16_TWINS, Format.INT16_TWINS):
            words = matrix.row_bytes // 4  # activations are stored as the weights are
        else:
            return x if norm is None else normalize(device, x, norm)
        out = device.empty(rows, words, dtype=np.int32)
        workspace = device.workspace(4 * width)
        device.launch(
            "round_rows",
            rows,
            *(out.address, x.address, width, matrix.format, terms),
            *norm_fields(norm),
            *workspace_fields(workspace),
        )
        return out

    def multiply(
        self,
        prepared: Array,
        weight: PackedWeight,
        *,
        residual: Array | None = None,
        softcap: float | None = None,
        runs: Array | None = None,
    ) -> Array:
        """See csrc/kernels/linear.h."""
        rows, words = prepared.shape
        out = self._device.empty(rows, weight.matrix.outputs)
        run_rows = max(_RUN_BYTES // (4 * words), _MIN_RUN_ROWS)
        num_runs = math.ceil(rows / run_rows) if runs is None else runs.shape[0]
        self._device.launch(
            "linear",
            num_runs * weight.panels,
            *(out.address, prepared.address, self._terms_for(weight.matrix)),
            *(rows, num_runs, address_of(runs)),
            *weight.matrix,
            *(weight.bias_address, address_of(residual), weight.function),
            double_bits(softcap or 0),
            *map(double_bits, weight.clamps or ()),
        )
        return out

    def _terms_for(self, matrix: Matrix) -> int:
        """FP4's shorts take the room of two terms. GGUF's formats were made for one."""
        if matrix.format.is_ggml:
            return 1
        return 2 if matrix.format is Format.FLOAT4 else self._terms


def normalize(
    device: Device, x: Array, norm: Norm, start: int = 0, residual: Array | None = None
) -> Array:
    rows, width = x.shape
    out = device.empty(rows, width)
    device.launch(
        "normalize_rows",
        rows,
        *(out.address, x.address, address_of(residual), width, start, norm.weight.shape[0]),
        *norm_fields(norm),
    )
    return out


def take(device: Device, x: Array, indices: Array) -> Array:
    (count,), row_shape = indices.shape, x.shape[1:]
    out = device.empty(count, *row_shape, dtype=x.dtype)
    device.launch("take", count, out.address, x.address, indices.address, math.prod(row_shape))
    return out
