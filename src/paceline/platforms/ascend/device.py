"""One NPU: transfers that never wait, and the host's copies of its tables."""

from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from paceline.platforms.ascend.soc import Soc

kernels: Any = torch.ops.npu  # filled when torch_npu is imported


def runtime() -> Any:
    """`torch.npu`, which exists once torch_npu is imported."""
    return torch.get_device_module("npu")


class Npu:
    def __init__(self, soc: Soc, dtype: torch.dtype) -> None:
        self.soc = soc
        self.dtype = dtype
        self.device = torch.device("npu", runtime().current_device())
        # Attention takes its lengths from the host, which must know them without asking.
        self._mirrors = WeakIdKeyDictionary()

    def new_table(self, zeros: np.ndarray) -> torch.Tensor:
        table = torch.zeros(zeros.shape, dtype=torch.from_numpy(zeros).dtype, device=self.device)
        self._mirrors[table] = zeros
        return table

    def mirror(self, table: torch.Tensor) -> np.ndarray:
        """The table as it will be when the queue has run, but for the tokens drawn into it."""
        values: np.ndarray = self._mirrors[table]
        return values

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return pinned(values).to(self.device, non_blocking=True)

    def arange(self, count: int) -> torch.Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)


def pinned(values: np.ndarray) -> torch.Tensor:
    """A copy that the device can read later, so that the host need not wait."""
    return torch.from_numpy(np.require(values, requirements=["C", "W"])).pin_memory()


def aligned(size: int) -> int:
    """The cube unit works on tiles of 16."""
    return -(-size // 16) * 16
