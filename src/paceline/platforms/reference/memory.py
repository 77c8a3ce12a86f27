"""Reference tensors: float32 and int32 torch tensors in host memory."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from paceline.platforms.mixture import Mixture, RouterWeights
from paceline.platforms.ops import Fetch, MemoryOps
from paceline.platforms.overlay import overlaid
from paceline.platforms.tensors import Activation, AttentionSpec
from paceline.platforms.weights import Quantized, Weights
from paceline.process.host import HostMemory, MemoryUsage


@dataclass(frozen=True)
class PlainWeight:
    matrix: Weights
    bias: torch.Tensor | None
    activation: Activation | None


@dataclass(frozen=True)
class Experts:
    router: RouterWeights
    ups: list[PlainWeight]
    downs: list[PlainWeight]


class ReferenceMemoryOps(MemoryOps):
    load_device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._memory = HostMemory()

    def pack_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> PlainWeight:
        matrix = weight if isinstance(weight, Quantized) else self._round(weight)
        return PlainWeight(matrix, None if bias is None else self._round(bias), activation)

    def _round(self, values: torch.Tensor) -> torch.Tensor:
        return self.pack_activations(values.to(self._dtype))

    def pack_experts(self, mixture: Mixture) -> Experts:
        def pack(
            matrices: Sequence[Weights], biases: torch.Tensor | None, activation: Activation | None
        ) -> list[PlainWeight]:
            return [
                self.pack_linear(matrix, None if biases is None else biases[index], activation)
                for index, matrix in enumerate(matrices)
            ]

        router = mixture.router
        keep = self.pack_activations if router.routing.sigmoid else self._round
        bias = None if router.bias is None else keep(router.bias)
        return Experts(
            replace(router, matrix=keep(router.matrix), bias=bias),
            pack(mixture.ups, mixture.up_biases, mixture.activation),
            pack(mixture.downs, mixture.down_biases, None),
        )

    def pack_vector(self, values: torch.Tensor) -> torch.Tensor:
        return self.pack_activations(values)

    def pack_activations(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.float32, copy=True)

    def to_torch(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return 4 * math.prod(_slot_shape(spec))

    def new_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> torch.Tensor:
        return self.new_overlaid_caches([[spec]], num_blocks, block_size)[0][0]

    def new_overlaid_caches(
        self, bundles: Sequence[Sequence[AttentionSpec]], num_blocks: int, block_size: int
    ) -> list[list[torch.Tensor]]:
        shapes = [[_slot_shape(spec) for spec in bundle] for bundle in bundles]
        caches = overlaid(shapes, num_blocks * block_size, torch.float32, self.load_device)
        return [
            [
                cache.view(num_blocks, block_size, spec.head_dim) if spec.is_plain else cache
                for spec, cache in zip(*pair, strict=True)
            ]
            for pair in zip(bundles, caches, strict=True)
        ]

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


def _slot_shape(spec: AttentionSpec) -> tuple[int, ...]:
    return (spec.head_dim,) if spec.is_plain else (2, spec.num_kv_heads, spec.head_dim)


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
