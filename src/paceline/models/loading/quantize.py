"""Quantizes a matrix as it loads, for the `quantization` option."""

import re
from typing import Literal, NamedTuple, TypeAlias

import torch

from paceline.platforms.ggml import GGML_GROUPS, UnroundedMatrix
from paceline.platforms.weights import QUANTUM, Quantized, Weights

RoundedKind: TypeAlias = Literal["int4", "int8", "fp8"]
ROUNDED_BITS = {"int4": 4.5, "int8": 8.5, "fp8": 8.0}  # for each weight, with the scales

_LARGEST_FP8 = 448
# Elements at a time. On a CPU, the float32 copies then stay in the cache and add no peak memory.
_CPU_PIECE, _DEVICE_PIECE = 1 << 19, 1 << 26
# The projections that write values or end an MLP, with their block's number.
_SENSITIVE = re.compile(r"\.(\d+)\..*\b(v_proj|down_proj|w2|output_linear|mlp\.c_proj)\b")


class BitBudget(NamedTuple):
    """Which matrices get more than four bits from `int4`, on a platform with GGUF's formats.

    They are those that llama.cpp's Q4_K_M favours, so that the two are of one size.
    """

    num_blocks: int = 0
    has_tied_head: bool = False

    def quantize(self, weight: torch.Tensor, name: str, is_vocabulary: bool) -> Weights:
        """Rows that do not divide into large groups get the next wider format of small ones."""
        is_favoured, inputs = self._favours(name, is_vocabulary), weight.shape[1]
        if inputs % GGML_GROUPS["Q4_K"].weights == 0:
            return UnroundedMatrix.of("Q6_K" if is_favoured else "Q4_K", weight)
        if is_favoured or inputs % QUANTUM:
            return quantize(weight, "int8")
        return UnroundedMatrix.of("Q5_0", weight)

    def _favours(self, name: str, is_vocabulary: bool) -> bool:
        """The head; and in the first and last eighth of the blocks, and every third between."""
        if is_vocabulary:
            return self.has_tied_head or "lm_head" in name
        if not (match := _SENSITIVE.search(name)):
            return False
        index, first, last = int(match[1]), self.num_blocks // 8, 7 * self.num_blocks // 8
        return not first <= index < last or (index - first) % 3 == 2


def rounded_kind(kind: RoundedKind, is_vocabulary: bool) -> RoundedKind:
    """`is_vocabulary` marks an embedding or an output head, which suffer most from 4 bits."""
    return "int8" if kind == "int4" and is_vocabulary else kind


def quantize(weight: torch.Tensor, kind: RoundedKind, *, is_vocabulary: bool = False) -> Weights:
    outputs, inputs = weight.shape
    if inputs % QUANTUM:
        return weight
    kind = rounded_kind(kind, is_vocabulary)
    if kind == "fp8":
        values = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
        scales = weight.new_empty(outputs, 1, dtype=torch.float32)
    else:
        values = weight.new_empty(weight.shape, dtype=torch.int8)
        scales = weight.new_empty(outputs, inputs // QUANTUM, dtype=torch.float16)
    rows = max((_CPU_PIECE if weight.is_cpu else _DEVICE_PIECE) // inputs, 1)
    for start in range(0, outputs, rows):
        piece = slice(start, start + rows)
        groups = weight[piece].float().reshape(-1, inputs // scales.shape[1])
        rounded, group_scales = _ROUNDERS[kind](groups)
        values[piece] = rounded.reshape(-1, inputs)
        scales[piece] = group_scales.reshape(-1, scales.shape[1])
    return Quantized(kind, values, scales)


def _round_fp8(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = groups.abs().amax(1, keepdim=True).clamp_(min=1e-30) / _LARGEST_FP8
    return groups / scales, scales


def _round_int8(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = _extremes(groups).div_(-128).half().float()
    return _nearest(groups, scales, 128), scales


def _round_int4(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds once, fits the scale to those levels by least squares, and rounds again."""
    levels = _nearest(groups, _extremes(groups).div_(-8), 8)
    overlaps = (levels * groups).sum(1, keepdim=True)
    scales = overlaps.div_(levels.square_().sum(1, keepdim=True).clamp_(min=1)).half().float()
    return _nearest(groups, scales, 8), scales


def _extremes(groups: torch.Tensor) -> torch.Tensor:
    """Each group's element of greatest magnitude, which gets the one unpaired, negative level."""
    lowest, highest = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    return highest.where(highest > -lowest, lowest)


def _nearest(groups: torch.Tensor, scales: torch.Tensor, limit: int) -> torch.Tensor:
    inverses = scales.reciprocal().nan_to_num_(0, 0, 0)
    return (groups * inverses).round_().clamp_(-limit, limit - 1)


_ROUNDERS = {"fp8": _round_fp8, "int8": _round_int8, "int4": _round_int4}
