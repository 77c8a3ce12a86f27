"""A matrix on its way from a checkpoint to a platform: plain floats, or quantized."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, groupby
from typing import Any, Literal, TypeAlias, get_args

import torch

_Plain: TypeAlias = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]
_Ggml: TypeAlias = Literal["Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
Kind: TypeAlias = _Plain | _Ggml
KINDS: tuple[Kind, ...] = get_args(_Plain)
GGML_KINDS: tuple[Kind, ...] = get_args(_Ggml)  # of a `GgmlMatrix`

QUANTUM = 32  # a quantized matrix's inputs are a multiple of this, as are all groups but NVFP4's
FP4_GROUPS: dict[Kind, int] = {"mxfp4": 32, "nvfp4": 16}
_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by a value's low three bits; the fourth negates


@dataclass(frozen=True)
class Quantized:
    """Element [n, k] is `global_scales[n] * scales[n, g] * (values[n, k] - zeros[n, g])`.

    Groups g are equal runs of inputs; there may be just one. Every checkpoint format maps to this.

    | kind       | values                                 | scales                       |
    | int4, int8 | int8 (-8 to 7 for int4)                | floats, of either sign       |
    | fp8        | float8_e4m3fn                          | the same                     |
    | mxfp4      | uint8: two e2m1 values, the first low  | uint8: e for 2 ** (e - 127)  |
    | nvfp4      | the same                               | float8_e4m3fn                |
    """

    kind: Kind
    values: torch.Tensor  # [outputs, inputs], or [outputs, inputs / 2] for FP4
    scales: torch.Tensor  # [outputs, groups]
    zeros: torch.Tensor | None = None  # int8 [outputs, groups], in the values' range; for integers
    # float32 [outputs], for NVFP4. A checkpoint has one for a module, and modules get stacked.
    global_scales: torch.Tensor | None = None
    rounds_inputs: bool = False  # whether it was made for activations that are of its kind too
    block_rows: int = 1  # by its format, each run of so many rows has the same scales

    @property
    def is_fp4(self) -> bool:
        return self.kind in FP4_GROUPS

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.values), self.values.shape[1] * (2 if self.is_fp4 else 1)))

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def __getitem__(self, rows: slice | torch.Tensor) -> "Quantized":
        run = 1
        if isinstance(rows, slice) and rows.step is None:
            run = math.gcd(self.block_rows, *rows.indices(len(self.values))[:2])
        return _combine([self], lambda tensors: tensors[0][rows], block_rows=run)

    def to(self, device: torch.device) -> "Quantized":
        return _combine([self], lambda tensors: tensors[0].to(device))

    def dequantize(self) -> torch.Tensor:
        """float32"""
        if self.is_fp4:
            pairs = _e2m1_pairs(self.values.device).index_select(0, self.values.flatten().int())
            groups = pairs.view(*self.scales.shape, -1)
        else:
            groups = self.values.float().reshape(*self.scales.shape, -1)
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        scales = powers_of_two(self.scales) if self.kind == "mxfp4" else self.scales.float()
        matrix = groups.mul_(scales[..., None]).reshape(self.shape)
        return matrix if self.global_scales is None else matrix.mul_(self.global_scales[:, None])


Weights: TypeAlias = torch.Tensor | Quantized  # [outputs, inputs]


@dataclass(frozen=True)
class Mixed:
    """A matrix whose runs of rows differ in format. Each is packed and multiplied by itself."""

    parts: tuple[Weights, ...]

    @property
    def heights(self) -> list[int]:
        return [part.shape[0] for part in self.parts]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((sum(self.heights), self.parts[0].shape[1]))

    def __getitem__(self, rows: slice | torch.Tensor) -> "Weights | Mixed":
        wanted = torch.arange(self.shape[0])[rows if isinstance(rows, slice) else rows.cpu()]
        starts = torch.tensor([0, *accumulate(self.heights)])
        owners, counts = torch.unique_consecutive(
            torch.bucketize(wanted, starts[1:], right=True), return_counts=True
        )
        runs = zip(owners.tolist(), wanted.split_with_sizes(counts.tolist()), strict=True)
        return join_rows([self.parts[owner][run - starts[owner]] for owner, run in runs])


def as_floats(weights: Weights | Mixed) -> torch.Tensor:
    if isinstance(weights, Mixed):
        return torch.cat([as_floats(part) for part in weights.parts])
    return weights.dequantize() if isinstance(weights, Quantized) else weights


def format_of(weights: Weights | Mixed) -> object:
    """Equal for matrices that one kernel reads alike."""
    if isinstance(weights, Mixed):
        return tuple((part.shape[0], format_of(part)) for part in weights.parts)
    if isinstance(weights, Quantized):
        return weights.kind, weights.group_size, weights.scales.dtype, weights.zeros is None
    return None


def stack_rows(parts: Sequence[Weights]) -> Weights:
    """One matrix with all the parts' rows. Parts of different formats are widened to floats."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if quantized and len(set(map(format_of, parts))) == 1:
        rounds_inputs = all(part.rounds_inputs for part in quantized)
        run = math.gcd(*(part.block_rows for part in quantized))
        return _combine(quantized, torch.cat, rounds_inputs=rounds_inputs, block_rows=run)
    return torch.cat([as_floats(part) for part in parts])


def join_rows(parts: Sequence[Weights]) -> Weights | Mixed:
    """As `stack_rows`, but every part keeps its format."""
    runs = tuple(stack_rows(list(run)) for _, run in groupby(parts, format_of))
    return runs[0] if len(runs) == 1 else Mixed(runs)


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """e8m0 bytes as float32. The least, 2 ** -127, is subnormal there, and is taken as 0."""
    return (exponents.int() << 23).view(torch.float32)


@cache
def _e2m1_pairs(device: torch.device) -> torch.Tensor:
    """[256, 2]: the two values in each byte."""
    values = torch.tensor([*_E2M1_MAGNITUDES, *(-one for one in _E2M1_MAGNITUDES)], device=device)
    return torch.cartesian_prod(values, values).flip(1)


def _combine(
    parts: Sequence[Quantized],
    function: Callable[[list[torch.Tensor]], torch.Tensor],
    **fields: Any,
) -> Quantized:
    """Applies a function of rows to each field. FP8 goes as bytes, which more ops can take."""
    for name, first in vars(parts[0]).items():
        if isinstance(first, torch.Tensor):
            as_type = torch.uint8 if first.element_size() == 1 else first.dtype
            tensors = [getattr(part, name).view(as_type) for part in parts]
            fields[name] = function(tensors).view(first.dtype)
    return replace(parts[0], **fields)
