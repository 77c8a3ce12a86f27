"""Runs one procedure on a platform's ops and on the reference's."""

import numpy as np
import torch

from paceline.messages import SamplingSpec
from paceline.platforms.reference import ReferenceOps
from paceline.platforms.weights import Quantized
from paceline.worker.protocol import NewRow, StepPlan
from paceline.worker.rows import RowWriter

# Relative error allowed for a result that passes through values of each type.
_TOLERANCE = {torch.bfloat16: 1.2e-2, torch.float16: 2e-3, torch.float32: 2e-5}


class Rig:
    def __init__(self, name, ops, dtype):
        self.name, self.ops, self.dtype = name, ops, dtype

    def both(self, procedure):
        """`procedure(ops)` returns tensors; this returns the platform's, then the reference's."""
        return [ops.fetch(*procedure(ops))() for ops in (self.ops, ReferenceOps(self.dtype))]

    def assert_close(self, procedure, quantized=False):
        """Row by row, so that one wrong token cannot hide among many right ones."""
        narrowest = self.dtype
        if self.name == "cpu" and self.dtype == torch.bfloat16:
            narrowest = torch.float16  # activations are float32, and the cache is finer than this
        if self.name == "cpu" and quantized:
            narrowest = torch.bfloat16  # integer products may round activations as much
        for actual, expected in zip(*self.both(procedure), strict=True):
            assert actual.shape == expected.shape
            error = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
            assert error.max() < _TOLERANCE[narrowest], f"row {error.argmax()}: {error.max()}"

    def assert_equal(self, procedure):
        for actual, expected in zip(*self.both(procedure), strict=True):
            np.testing.assert_array_equal(actual, expected)

    def random(self, *shape, seed, scale=1.0, mean=0.0):
        """Values that the platform's type holds exactly."""
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return (values * scale + mean).to(self.dtype)

    def weights(self, ops, outputs, inputs, form, seed):
        """A matrix of unit gain. `form` is None, or (kind, group, scales' type, has zeros)."""
        if form is None:
            return self.random(outputs, inputs, seed=seed, scale=inputs**-0.5).to(ops.load_device)
        kind, group, scale_type, has_zeros = form
        generator, groups = torch.Generator().manual_seed(seed), inputs // (group or inputs)
        limit = {"int4": 8, "int8": 128, "fp8": 128}[kind]
        values = torch.randint(-limit, limit, (outputs, inputs), generator=generator).char()
        if kind == "fp8":  # every bit pattern but NaN
            values = values.where(values & 127 != 127, 0).view(torch.float8_e4m3fn)
        scales = (torch.rand(outputs, groups, generator=generator) + 1) / limit * inputs**-0.5
        scales[::3, ::2] *= -1
        zeros = torch.randint(-limit // 2, limit // 2, scales.shape, generator=generator).char()
        parts = values, scales.to(scale_type), *([zeros] if has_zeros else [])
        return Quantized(kind, *(part.to(ops.load_device) for part in parts))


def tables_at_draw(ops, specs, histories=None, prompt_len=3):
    """Row tables as a forward pass leaves them, with the rows in reverse order."""
    histories = histories or [[0] * (4 + seq) for seq in range(len(specs))]
    writer = RowWriter(ops, len(specs) + 1, max(map(len, histories)), 16)
    new_rows = [
        NewRow(len(specs) - seq, tokens, prompt_len, len(tokens), [0], spec)
        for seq, (spec, tokens) in enumerate(zip(specs, histories, strict=True))
    ]
    writer.apply(StepPlan([new.row for new in new_rows], [1] * len(specs), new_rows))
    return writer.tables


def spec(**settings):
    return SamplingSpec(**{"seed": 0, "max_tokens": 1, **settings})
