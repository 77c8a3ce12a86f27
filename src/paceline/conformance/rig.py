"""Runs one procedure on a platform's ops and on the reference's."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch

from paceline.messages import SamplingSpec
from paceline.platforms.cpu import CpuOps
from paceline.platforms.ggml import GGML_GROUPS, GgmlMatrix
from paceline.platforms.ops import Ops
from paceline.platforms.reference import ReferenceOps
from paceline.platforms.schedule import shape_of
from paceline.platforms.tensors import BatchShape, RowTables, Tensor
from paceline.platforms.weights import FP4_GROUPS, Kind, Quantized, Weights
from paceline.worker.protocol import NewRow, StepPlan
from paceline.worker.rows import RowWriter

# Relative error allowed for a result that passes through values of each type.
_TOLERANCE = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3, torch.float32: 2e-5}

Case: TypeAlias = partial[None]  # a check that lacks only its rig
Procedure: TypeAlias = Callable[[Ops], Sequence[Tensor]]
WeightForm: TypeAlias = tuple[Kind, int | None, torch.dtype, bool]


class RoundingOracle(ReferenceOps):
    """Rounds rotated queries and keys: sharp scores magnify that beyond any kernel's own error."""

    def _rotated(self, x: torch.Tensor, angles: torch.Tensor | None) -> torch.Tensor:
        return super()._rotated(x, angles).to(self._dtype).float()


class Rig:
    prompt_lengths = 1500, 131, 63  # for attention: a long prompt, a further chunk, a short one

    def __init__(self, name: str, ops: Ops, dtype: torch.dtype) -> None:
        self.name, self.ops, self.dtype = name, ops, dtype

    @property
    def tolerance(self) -> float:
        return _TOLERANCE[self.dtype]

    def both(
        self, procedure: Procedure, oracle: type[ReferenceOps] = ReferenceOps
    ) -> list[list[np.ndarray]]:
        """`procedure(ops)` returns tensors; this returns the platform's, then the reference's."""
        return [ops.fetch(*procedure(ops))() for ops in (self.ops, oracle(self.dtype))]

    def attention_oracle(self) -> type[ReferenceOps]:
        """The reference, which rounds queries and keys if the platform rounds its activations."""
        fine = self.ops.pack_activations(torch.full((1, 16), 1 + 2**-20))
        return RoundingOracle if self.ops.fetch(fine)()[0][0, 0] == 1 else ReferenceOps

    def assert_close(
        self,
        procedure: Procedure,
        quantized: bool = False,
        oracle: type[ReferenceOps] = ReferenceOps,
    ) -> None:
        """Row by row, so that one wrong token cannot hide among many right ones."""
        narrowest = self.dtype
        if isinstance(self.ops, CpuOps) and self.dtype == torch.bfloat16:
            narrowest = torch.float16  # activations are float32, and the cache is finer than this
        if isinstance(self.ops, CpuOps) and quantized:
            narrowest = torch.bfloat16  # integer products may round activations as much
        for actual, expected in zip(*self.both(procedure, oracle), strict=True):
            assert actual.shape == expected.shape
            error = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
            assert error.max() < _TOLERANCE[narrowest], f"row {error.argmax()}: {error.max()}"

    def assert_equal(self, procedure: Procedure) -> None:
        for actual, expected in zip(*self.both(procedure), strict=True):
            np.testing.assert_array_equal(actual, expected)

    def random(self, *shape: int, seed: int, scale: float = 1.0, mean: float = 0.0) -> torch.Tensor:
        """Values that the platform's type holds exactly."""
        return _normal(shape, seed, scale, mean, self.dtype).clone()

    def weights(
        self, ops: Ops, outputs: int, inputs: int, form: WeightForm | None, seed: int
    ) -> Weights:
        """A matrix of near unit gain. `form` is None, or (kind, group, scales' type, has zeros)."""
        if form is None:
            return self.random(outputs, inputs, seed=seed, scale=inputs**-0.5).to(ops.load_device)
        kind, group, scale_type, has_zeros = form
        generator, groups = torch.Generator().manual_seed(seed), inputs // (group or inputs)
        if size := GGML_GROUPS.get(kind):
            noise = torch.randint(256, (outputs, groups * size.bytes), generator=generator)
            return GgmlMatrix.of_noise(kind, noise.byte()).to(ops.load_device)
        if kind in FP4_GROUPS:
            return _random_fp4(kind, outputs, inputs, generator).to(ops.load_device)
        limit = {"int4": 8, "int8": 128, "fp8": 128}[kind]
        values = torch.randint(-limit, limit, (outputs, inputs), generator=generator).char()
        if kind == "fp8":  # every bit pattern but NaN
            values = values.where(values & 127 != 127, 0).view(torch.float8_e4m3fn)
        scales = (torch.rand(outputs, groups, generator=generator) + 1) / limit * inputs**-0.5
        scales[::3, ::2] *= -1
        zeros = torch.randint(-limit // 2, limit // 2, scales.shape, generator=generator).char()
        matrix = Quantized(kind, values, scales.to(scale_type), zeros if has_zeros else None)
        return matrix.to(ops.load_device)


def _random_fp4(kind: Kind, outputs: int, inputs: int, generator: torch.Generator) -> Quantized:
    """Every value, with scales that span several binades, and groups that are all zeros."""

    def draw(low: int, high: int, columns: int) -> torch.Tensor:
        return torch.randint(low, high, (outputs, columns), generator=generator).byte()

    values, groups = draw(0, 256, inputs // 2), inputs // FP4_GROUPS[kind]
    if kind == "mxfp4":
        scales = draw(119, 122, groups) + draw(0, 2, 1) - round(math.log2(inputs / 256) / 2)
        scales[::5, 1::4] = 0
        return Quantized(kind, values, scales)
    scales = draw(0, 32, groups) + draw(0, 2, 1) * 95  # some rows' are subnormal, or reach 448
    scales[::3, ::2] += 128
    scales = scales.view(torch.float8_e4m3fn)
    gains = (torch.rand(outputs, generator=generator) + 1) / 3 * inputs**-0.5
    return Quantized(kind, values, scales, None, gains / scales.float().abs().amax(1))


@lru_cache(maxsize=32)  # each procedure runs twice, and neighbouring cases share their inputs
def _normal(
    shape: tuple[int, ...], seed: int, scale: float, mean: float, dtype: torch.dtype
) -> torch.Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.mul_(scale).add_(mean).to(dtype)


def padded_shape(counts: list[int], padding: int) -> BatchShape:
    """As in a graph, with room for `padding` more tokens and sequences than the step has."""
    tokens, seqs, prefills, *_ = shape = shape_of(counts)
    if not padding:
        return shape
    return BatchShape(tokens + padding, seqs + padding, prefills and prefills + padding)


def tables_at_draw(
    ops: Ops,
    specs: list[SamplingSpec],
    histories: list[list[int]] | None = None,
    prompt_len: int = 3,
) -> RowTables:
    """Row tables as a forward pass leaves them, with the rows in reverse order."""
    histories = histories or [[0] * (4 + seq) for seq in range(len(specs))]
    writer = RowWriter(ops, len(specs) + 1, max(map(len, histories)), 16)
    new_rows = [
        NewRow(len(specs) - seq, tokens, prompt_len, len(tokens), spec)
        for seq, (spec, tokens) in enumerate(zip(specs, histories, strict=True))
    ]
    writer.apply(StepPlan([new.row for new in new_rows], [1] * len(specs), new_rows))
    return writer.tables


def spec(**settings: Any) -> SamplingSpec:
    return SamplingSpec(**{"seed": 0, "max_tokens": 1, **settings})
