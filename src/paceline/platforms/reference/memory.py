"""Reference tensors: float32 and int32 torch tensors in host memory."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from paceline.platforms.host import HostMemory
from paceline.platforms.ops import Fetch, MemoryOps
from paceline.platforms.tensors import Activation, AttentionSpec, MemoryUsage


@dataclass(frozen=True)
class DenseWeight:
    matrix: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None
    activation: Activation | None


class ReferenceMemoryOps(MemoryOps):
    load_device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._memory = HostMemory()

    def pack_linear(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> DenseWeight:
        packed_bias = None if bias is None else self.pack_vector(bias)
        return DenseWeight(self.pack_vector(weight), packed_bias, activation)

    def pack_vector(self, values: torch.Tensor) -> torch.Tensor:
        return self.pack_activations(values.to(self._dtype))

    def pack_activations(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.float32, copy=True)

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return 2 * spec.num_kv_heads * spec.head_dim * 4

    def new_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> torch.Tensor:
        return torch.empty(num_blocks * block_size, 2, spec.num_kv_heads, spec.head_dim)

    def zeros(
        self, shape: tuple[int, ...], dtype: type[np.int32] | type[np.float32]
    ) -> torch.Tensor:
        return torch.from_numpy(np.zeros(shape, dtype))

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values.copy())

    def write(self, table: torch.Tensor, indices: np.ndarray, values: np.ndarray) -> None:
        table.numpy().reshape(-1)[indices] = values

    def fetch(self, *tensors: torch.Tensor) -> Fetch:
        arrays = [tensor.numpy().copy() for tensor in tensors]
        return lambda: arrays

    def memory_usage(self) -> MemoryUsage:
        return self._memory.usage()

    def peak_bytes(self, step: Callable[[], object]) -> int:
        with _PeakTracker() as tracker:
            step()
        return int(tracker.peak)

    def synchronize(self) -> None:
        """Reference ops finish before they return."""

    def close(self) -> None:
        """Reference tensors go with their last reference."""


class _PeakTracker(TorchFunctionMode):
    """Adds up the tensors that torch functions create, for as long as they live."""

    live = 0
    peak = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_new = isinstance(result, torch.Tensor) and all(result is not arg for arg in args)
        if is_new and result._base is None:
            self._count(result.nbytes)
            weakref.finalize(result, self._count, -result.nbytes)
        return result

    def _count(self, change: int) -> None:
        self.live += change
        self.peak = max(self.peak, self.live)
