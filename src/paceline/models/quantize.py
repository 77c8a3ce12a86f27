"""Quantizes a matrix as it loads, for the `quantization` option."""

from typing import Literal

import torch

from paceline.platforms.weights import QUANTUM, Quantized, Weights


def quantize(
    weight: torch.Tensor, kind: Literal["int4", "int8", "fp8"], *, is_vocabulary: bool = False
) -> Weights:
    """`is_vocabulary` marks an embedding or an output head, which suffer most from 4 bits."""
    outputs, inputs = weight.shape
    if inputs % QUANTUM:
        return weight
    if kind == "int4" and not is_vocabulary:
        groups = weight.float().reshape(outputs, -1, QUANTUM)
        extreme = groups.gather(2, groups.abs().argmax(2, keepdim=True))
        scales = (extreme / -8).half()
        values = (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-8, 7)
        return Quantized(kind, values.char().reshape(outputs, inputs), scales[..., 0])
    largest = weight.abs().amax(1, keepdim=True).float().clamp_(min=1e-30)
    if kind == "fp8":
        return Quantized(kind, (weight / (largest / 448)).to(torch.float8_e4m3fn), largest / 448)
    return Quantized("int8", (weight / (largest / 127)).round_().char(), largest / 127)
