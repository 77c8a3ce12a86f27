"""A scheme for each of GGUF's quantized types. No value changes on the way."""

from dataclasses import replace
from functools import partial

import torch

from paceline.models.loading.readers import Scheme, StoredMatrix
from paceline.platforms.ggml import GGML_GROUPS, GgmlMatrix, GroupSize
from paceline.platforms.weights import Kind, Quantized, Weights

# The types that equal one of the kinds which every platform has.
_COMMON: dict[str, tuple[Kind, GroupSize]] = {
    "Q8_0": ("int8", GroupSize(32, 34)),
    "Q4_0": ("int4", GroupSize(32, 18)),
    "MXFP4": ("mxfp4", GroupSize(32, 17)),
}
_TYPES = _COMMON | {str(kind): (kind, size) for kind, size in GGML_GROUPS.items()}


def _read(stored_type: str, scheme: Scheme, matrix: StoredMatrix) -> Weights | None:
    if not matrix.has("weight_packed"):
        return None
    if matrix.stack is not None:  # outputs come first, however floats are stored
        matrix = replace(matrix, stack=matrix.stack._replace(transposed=False))
    size = _TYPES[stored_type][1]
    in_bytes = matrix.columns.per(size.weights).times(size.bytes)
    rows = matrix.read("weight_packed", matrix.rows, in_bytes, types=(stored_type,))
    if stored_type in _COMMON:
        return matrix.own_columns(_unpack(scheme.kind, rows.view(len(rows), -1, size.bytes)))
    return matrix.own_columns(GgmlMatrix.of(scheme.kind, rows))


def _unpack(kind: Kind, groups: torch.Tensor) -> Quantized:
    """A group is a scale and 32 values. Of 4-bit values, the first 16 are the low nibbles."""
    scales, codes = groups.tensor_split([1 if kind == "mxfp4" else 2], dim=2)
    scales = scales.flatten(1).clone(memory_format=torch.contiguous_format)
    if kind == "mxfp4":
        even, odd = codes[..., ::2], codes[..., 1::2]
        pairs = torch.cat([even & 15 | odd << 4, even >> 4 | odd & 0xF0], dim=2)
        return Quantized(kind, pairs.flatten(1), scales)
    if kind == "int4":
        codes = codes.contiguous().view(torch.int64)  # eight at a time
        nibbles = torch.cat([codes, codes >> 4], dim=2).bitwise_and_(0x0F0F0F0F0F0F0F0F)
        codes = nibbles.view(torch.int8).sub_(8)
    return Quantized(kind, codes.flatten(1).view(torch.int8), scales.view(torch.float16))


GGUF_SCHEMES = {
    name: Scheme(kind, partial(_read, name), size.weights, scale_type=torch.float16)
    for name, (kind, size) in _TYPES.items()
}
