"""What a split model needs of a GPU."""

import torch

from paceline.platforms.gpu import experts as mixture
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.weights import GpuExperts
from paceline.platforms.split_ops import Routed, SplitOps
from paceline.platforms.tensors import Norm


class GpuSplitOps(SplitOps):
    _launcher: Launcher

    def route(self, x: torch.Tensor, experts: GpuExperts, *, norm: Norm) -> Routed:
        return mixture.route(self._launcher, x, experts, norm)

    def apply_experts(
        self, routed: Routed, experts: GpuExperts, held: range, *, residual: torch.Tensor | None
    ) -> torch.Tensor:
        return mixture.apply(self._launcher, routed, experts, held, residual)
