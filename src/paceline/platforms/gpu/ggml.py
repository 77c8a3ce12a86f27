"""Sorts the bytes of GGUF's block formats into the two tensors that `kernels/ggml.py` reads."""

import torch

from paceline.platforms.ggml import GGML_GROUPS
from paceline.platforms.weights import Kind

_BYTES_AT_ONCE = 1 << 26  # so that the copies stay small


def split_rows(kind: Kind, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The nibbles and the headers, from each row's bytes as a file has them."""
    size = GGML_GROUPS[kind].bytes
    runs = torch.split(rows.view(-1, size), _BYTES_AT_ONCE // size)
    pieces = [_split(kind, groups) for groups in runs]
    nibbles, headers = (torch.cat(each).view(len(rows), -1) for each in zip(*pieces, strict=True))
    return nibbles, headers.view(torch.int16)


def _split(kind: Kind, groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if kind == "Q6_K":
        low, high, subscales, scale = groups.split_with_sizes([128, 64, 16, 2], 1)
        codes, header = _fields(low, 4, 64), [scale, subscales, _pack(_fields(high, 2, 32), 2)]
    elif kind in ("Q4_K", "Q5_K"):
        scales, six_bits, high, low = groups.tensor_split([4, 16, -128], 1)
        codes, header = _fields(low, 4, 32), [scales, *_subscales_and_minimums(six_bits)]
        if kind == "Q5_K":
            header.append(_pack(_fields(high, 1, 32), 1))
    elif kind == "IQ4_XS":
        scale, upper, lower, low = groups.split_with_sizes([2, 2, 4, 128], 1)
        subscales = (_fields(lower, 4, 1) | _fields(upper, 2, 1) << 4) - 32
        codes, header = _fields(low, 4, 16), [scale, subscales]
    else:  # what precedes the nibbles is in order already
        codes, header = _fields(groups[:, -16:], 4, 16), [groups[:, :-16]]
    return _pack(codes, 4), torch.cat(header, 1)


def _fields(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """A byte for each field. Each `run` of bytes gives all its lowest fields, then its next."""
    runs = data.view(len(data), -1, run)
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.cat(fields, 2).flatten(1)


def _pack(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """Neighbours share a byte, with the first in its lowest bits."""
    packed, *others = fields.view(len(fields), -1, 8 // bits).unbind(2)
    for index, other in enumerate(others, 1):
        packed = packed | other << index * bits
    return packed


def _subscales_and_minimums(six_bits: torch.Tensor) -> list[torch.Tensor]:
    """Four of each have a byte. The others are a nibble, and the two bits spare in such a byte."""
    scales, minimums, nibbles = six_bits.split_with_sizes([4, 4, 4], 1)
    later_scales, later_minimums = (
        nibbles & 15 | scales >> 6 << 4,
        nibbles >> 4 | minimums >> 6 << 4,
    )
    return [scales & 63, later_scales, minimums & 63, later_minimums]
