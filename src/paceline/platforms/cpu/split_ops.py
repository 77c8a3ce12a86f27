"""What a split model needs of the CPU."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.memory import Array, view_of
from paceline.platforms.split_ops import SplitNorm, SplitOps


class CpuSplitOps(SplitOps):
    _device: Device

    def view_in_torch(self, x: Array) -> torch.Tensor:
        self._device.synchronize()
        return view_of(x)

    def empty_like(self, x: Array, *shape: int) -> Array:
        return self._device.empty(*shape, dtype=x.dtype)

    def empty_indices(self, x: Array, *shape: int) -> Array:
        return self._device.empty(*shape, dtype=np.int32)

    def reshaped(self, x: Array, *shape: int) -> Array:
        return Array(x.address, shape, x.dtype, base=x)

    def mean_squares(self, x: Array, norms: Sequence[SplitNorm]) -> Array:
        means = self._device.empty(x.shape[0], len(norms))
        self._device.launch("mean_squares", x.shape[0], *_fields(x, norms, means))
        return means

    def normalize_by(self, x: Array, norms: Sequence[SplitNorm], means: Array) -> Array:
        self._device.launch("normalize_by", x.shape[0], *_fields(x, norms, means))
        return x


def _fields(x: Array, norms: Sequence[SplitNorm], means: Array) -> tuple[int, ...]:
    """See csrc/kernels/split_norm.h."""
    runs = ((norm.weight.address, norm.weight.shape[0], divisor) for norm, divisor in norms)
    eps = double_bits(norms[0].norm.eps)
    return x.address, x.shape[1], means.address, eps, len(norms), *chain.from_iterable(runs)
