"""Matrices in the block formats of GGUF files that have no equal among the other kinds."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from paceline.platforms.weights import Kind, Quantized


class GroupSize(NamedTuple):
    weights: int
    bytes: int


GGML_GROUPS: dict[Kind, GroupSize] = {
    "Q4_1": GroupSize(32, 20),
    "Q5_0": GroupSize(32, 22),
    "Q5_1": GroupSize(32, 24),
    "IQ4_NL": GroupSize(32, 18),
    "Q4_K": GroupSize(256, 144),
    "Q5_K": GroupSize(256, 176),
    "Q6_K": GroupSize(256, 210),
    "IQ4_XS": GroupSize(256, 136),
}
_NOISE_SCALES: dict[Kind, tuple[float, float]] = {  # a group's scale, and any minimum
    "Q4_1": (4e-3, -3e-2),
    "Q5_0": (2e-3, 0),
    "Q5_1": (2e-3, -3.1e-2),
    "IQ4_NL": (3e-4, 0),
    "Q4_K": (8e-5, 6e-4),
    "Q5_K": (4e-5, 6.2e-4),
    "Q6_K": (1.5e-5, 0),
    "IQ4_XS": (1.6e-5, 0),
}


@dataclass(frozen=True)
class GgmlMatrix(Quantized):
    """`values` are each row's bytes as a file has them, scales and all. `scales` is empty."""

    @classmethod
    def of(cls, kind: Kind, rows: torch.Tensor) -> Self:
        return cls(kind, rows, rows.new_empty(len(rows), 0, dtype=torch.float16))

    @classmethod
    def of_noise(cls, kind: Kind, rows: torch.Tensor) -> Self:
        """From random bytes, which get scales that make the weights about 0.02 in size."""
        groups = rows.clone().view(len(rows), -1, GGML_GROUPS[kind].bytes).view(torch.float16)
        scale, minimum = _NOISE_SCALES[kind]
        gains = 0.5 + groups.view(torch.uint8)[..., -1 if kind == "Q6_K" else 0] / 256
        groups[..., -1 if kind == "Q6_K" else 0] = scale * gains
        if minimum:
            groups[..., 1] = minimum * gains
        return cls.of(kind, groups.view(torch.uint8).flatten(1))

    @property
    def shape(self) -> torch.Size:
        groups = self.values.shape[1] // GGML_GROUPS[self.kind].bytes
        return torch.Size((len(self.values), groups * self.group_size))

    @property
    def group_size(self) -> int:
        return GGML_GROUPS[self.kind].weights

    def dequantize(self) -> torch.Tensor:
        from paceline.config.gguf.library import GGMLQuantizationType, dequantize

        rows = self.values.cpu().contiguous().numpy()
        floats = torch.from_numpy(dequantize(rows, GGMLQuantizationType[self.kind]))
        return floats.to(self.values.device)


@dataclass(frozen=True)
class UnroundedMatrix(GgmlMatrix):
    """`values` are floats, which the platform rounds to Q4_K, Q5_0 or Q6_K as it packs them."""

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantize(self) -> torch.Tensor:
        return self.values.float()
