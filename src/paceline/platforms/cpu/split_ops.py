"""What a split model needs of the CPU."""

import torch

from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.layouts import PackedExperts
from paceline.platforms.cpu.memory import Array, view_of
from paceline.platforms.cpu.products import Products
from paceline.platforms.split_ops import Routed, SplitOps
from paceline.platforms.tensors import Norm


class CpuSplitOps(SplitOps):
    _device: Device
    _products: Products

    def view_in_torch(self, x: Array) -> torch.Tensor:
        self._device.synchronize()
        return view_of(x)

    def empty_like(self, x: Array, *shape: int) -> Array:
        return self._device.empty(*shape, dtype=x.dtype)

    def route(self, x: Array, experts: PackedExperts, *, norm: Norm) -> Routed:
        return self._products.route(x, experts, norm)

    def apply_experts(
        self, routed: Routed, experts: PackedExperts, held: range, *, residual: Array | None
    ) -> Array:
        return self._products.apply_experts(routed, experts, held, residual)
