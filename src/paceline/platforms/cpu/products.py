"""Matrix products as calls to the C kernels: one matrix, or a mixture of experts."""

import math

import numpy as np

from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.layouts import (
    CHOICE_WORDS,
    ROW_RUN_WORDS,
    Format,
    Matrix,
    PackedExperts,
    PackedWeight,
    address_of,
    norm_fields,
    workspace_fields,
)
from paceline.platforms.cpu.memory import Array
from paceline.platforms.split_ops import Routed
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
        if not matrix.format.is_integer and matrix.format is not Format.BFLOAT16_TWINS:
            return x if norm is None else normalize(self._device, x, norm)
        device, (rows, width) = self._device, x.shape
        blocks = width // device.kernels.block_inputs * self._terms
        words = blocks * device.kernels.block_words if matrix.format.is_integer else width // 2
        out = device.empty(rows, words, dtype=np.int32)
        workspace = device.workspace(4 * width)
        device.launch(
            "round_rows",
            rows,
            *(out.address, x.address, width, matrix.format, self._terms),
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
            *(out.address, prepared.address, self._terms, rows, num_runs, address_of(runs)),
            *weight.matrix,
            *(weight.bias_address, address_of(residual), weight.function),
            double_bits(softcap or 0),
        )
        return out

    def mix_experts(self, x: Array, experts: PackedExperts, norm: Norm, residual: Array) -> Array:
        """See csrc/routing.c."""
        x = normalize(self._device, x, norm)
        choices = self._choose(x, experts)
        return self._answer(x, choices, experts, experts.router.matrix.outputs, residual)

    def route(self, x: Array, experts: PackedExperts, norm: Norm) -> Routed:
        device, shape = self._device, (x.shape[0], experts.routing.top_k)
        x = normalize(device, x, norm)
        choices = self._choose(x, experts)
        chosen, shares = device.empty(*shape, dtype=np.int32), device.empty(*shape)
        device.launch(
            "export_choices", 1, choices.address, math.prod(shape), chosen.address, shares.address
        )
        return Routed(x, chosen, shares)

    def apply_experts(
        self, routed: Routed, experts: PackedExperts, held: range, residual: Array | None
    ) -> Array:
        count = math.prod(routed.chosen.shape)
        choices = self._device.empty(count, CHOICE_WORDS)
        self._device.launch(
            "import_choices",
            1,
            *(choices.address, count, routed.chosen.address, routed.shares.address),
            *(held.start, len(held)),
        )
        return self._answer(routed.x, choices, experts, len(held), residual)

    def _choose(self, x: Array, experts: PackedExperts) -> Array:
        top_k, logits = experts.routing.top_k, self.multiply(x, experts.router)
        tokens, count = logits.shape
        choices = self._device.empty(tokens * top_k, CHOICE_WORDS)
        self._device.launch(
            "choose_experts",
            tokens,
            *(choices.address, logits.address, count, top_k, experts.routing.renormalize),
        )
        return choices

    def _answer(
        self, x: Array, choices: Array, experts: PackedExperts, count: int, residual: Array | None
    ) -> Array:
        """`count` experts are packed. Each gets a run of rows, and each row a token."""
        device, (tokens, width), top_k = self._device, x.shape, experts.routing.top_k
        runs = device.empty(min(count, tokens * top_k), ROW_RUN_WORDS)
        row_tokens, scratch = device.empty(tokens * top_k, dtype=np.int32), device.empty(count)
        device.launch(
            "group_choices",
            1,
            *(choices.address, tokens * top_k, top_k, count),
            *(runs.address, row_tokens.address, scratch.address),
        )
        rows = take(device, self.prepare(x, experts.gate_ups.matrix), row_tokens)
        rows = self.multiply(rows, experts.gate_ups, runs=runs)
        rows = self.multiply(self.prepare(rows, experts.downs.matrix), experts.downs, runs=runs)
        out = device.empty(tokens, width)
        device.launch(
            "sum_experts",
            tokens,
            *(out.address, address_of(residual), rows.address),
            *(width, top_k, choices.address),
        )
        return out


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
