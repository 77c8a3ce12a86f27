"""A matrix on its way from a checkpoint to a platform: plain floats, or quantized."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch

QUANTUM = 32  # a quantized matrix's inputs and groups are multiples of this


@dataclass(frozen=True)
class Quantized:
    """Element [n, k] is `scales[n, g] * (values[n, k] - zeros[n, g])`, for k in group g.

    Groups are equal runs of inputs; there may be just one. Every checkpoint format maps to this.
    """

    kind: Literal["int4", "int8", "fp8"]
    values: torch.Tensor  # [outputs, inputs]: int8 (-8 to 7 for int4), or float8_e4m3fn
    scales: torch.Tensor  # [outputs, groups]: float16, bfloat16 or float32, of either sign
    zeros: torch.Tensor | None = None  # int8 [outputs, groups], in the values' range; not for fp8

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def __getitem__(self, rows: slice | torch.Tensor) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[rows]
        values = self.values.view(torch.int8)[rows].view(self.values.dtype)
        return replace(self, values=values, scales=self.scales[rows], zeros=zeros)

    def dequantize(self) -> torch.Tensor:
        groups = self.values.float().reshape(*self.scales.shape, -1)
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        return groups.mul_(self.scales[..., None]).reshape(self.shape)


Weights: TypeAlias = torch.Tensor | Quantized  # [outputs, inputs]


def as_floats(weights: Weights) -> torch.Tensor:
    return weights.dequantize() if isinstance(weights, Quantized) else weights


def format_of(weights: Weights) -> object:
    """Equal for matrices that one kernel reads alike."""
    if isinstance(weights, Quantized):
        return weights.kind, weights.group_size, weights.scales.dtype, weights.zeros is None
    return None


def stack_rows(parts: Sequence[Weights]) -> Weights:
    """One matrix with all the parts' rows. Parts of different formats are widened to floats."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if not isinstance(first, Quantized) or len(set(map(format_of, parts))) > 1:
        return torch.cat([as_floats(part) for part in parts])
    quantized = [part for part in parts if isinstance(part, Quantized)]
    zeros = [part.zeros for part in quantized if part.zeros is not None]
    return Quantized(
        first.kind,
        torch.cat([part.values.view(torch.int8) for part in quantized]).view(first.values.dtype),
        torch.cat([part.scales for part in quantized]),
        torch.cat(zeros) if zeros else None,
    )
