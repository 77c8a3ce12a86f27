"""What a split model needs of the CPU."""

import torch

from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.memory import Array, view_of
from paceline.platforms.split_ops import SplitOps


class CpuSplitOps(SplitOps):
    _device: Device

    def view_in_torch(self, x: Array) -> torch.Tensor:
        self._device.synchronize()
        return view_of(x)

    def empty_like(self, x: Array, *shape: int) -> Array:
        return self._device.empty(*shape, dtype=x.dtype)
