"""What a split model needs of a GPU."""

from collections.abc import Sequence

import torch

from paceline.platforms.gpu.kernels import split_norm
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.split_ops import SplitNorm, SplitOps


class GpuSplitOps(SplitOps):
    _launcher: Launcher

    def mean_squares(self, x: torch.Tensor, norms: Sequence[SplitNorm]) -> torch.Tensor:
        (first, first_divisor), (second, second_divisor) = norms[0], norms[-1]
        means = x.new_empty((len(x), len(norms)), dtype=torch.float32)
        sizes = x.shape[1], len(first.weight), len(second.weight), first_divisor, second_divisor
        self._launcher.chain(split_norm.mean_squares, tuple(means.shape), x, means, *sizes)
        return means

    def normalize_by(
        self, x: torch.Tensor, norms: Sequence[SplitNorm], means: torch.Tensor
    ) -> torch.Tensor:
        gains = norms[0].norm.weight, norms[-1].norm.weight
        args = x, means, *gains, norms[0].norm.eps, x.shape[1], *map(len, gains)
        self._launcher.chain(split_norm.normalize_by, tuple(means.shape), *args)
        return x
