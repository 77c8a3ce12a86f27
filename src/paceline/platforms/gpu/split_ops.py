"""What a split model needs of a GPU."""

import torch

from paceline.platforms.gpu.kernels import split_norm
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.split_ops import SplitNorms, SplitOps


class GpuSplitOps(SplitOps):
    _launcher: Launcher

    def mean_squares(self, x: torch.Tensor, norms: SplitNorms) -> torch.Tensor:
        means = x.new_empty((len(x), 2), dtype=torch.float32)
        sizes = x.shape[1], len(norms.first.weight), len(norms.second.weight)
        self._launcher.chain(
            split_norm.mean_squares, (len(x), 2), x, means, *sizes, *norms.divisors
        )
        return means

    def normalize_by(self, x: torch.Tensor, norms: SplitNorms, means: torch.Tensor) -> torch.Tensor:
        gains = norms.first.weight, norms.second.weight
        args = x, means, *gains, norms.first.eps, x.shape[1], *map(len, gains)
        self._launcher.chain(split_norm.normalize_by, (len(x), 2), *args)
        return x
