"""Packing, transfers and graphs on the CPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.layouts import NULL, Cache, Format, Matrix, PackedWeight
from paceline.platforms.cpu.memory import Array, ScratchPool, WordType
from paceline.platforms.host import HostMemory
from paceline.platforms.ops import Fetch, MemoryOps
from paceline.platforms.tensors import Activation, AttentionSpec, MemoryUsage

_FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.float16: Format.FLOAT16,
    torch.bfloat16: Format.BFLOAT16,
}


@dataclass(frozen=True)
class _Graph:
    device: Device
    calls: bytes
    result: Array
    step: Callable[[], Array]  # keeps the arrays that it closes over in use

    def __call__(self) -> Array:
        self.device.queue.submit(self.calls)
        return self.result


class CpuMemoryOps(MemoryOps):
    load_device = torch.device("cpu")

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._cache_format = Format.FLOAT32 if dtype == torch.float32 else Format.INT16
        self._graph_pool = ScratchPool(device.arena)
        self._memory = HostMemory()
        self._being_packed: list[torch.Tensor] = []  # outlives a wait that is interrupted

    def pack_linear(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> PackedWeight:
        gated = activation == "silu_gate"
        panels = math.ceil(len(weight) / self._device.kernels.panel_width)
        matrix = self._pack_matrix(weight.to(self._dtype), panels, gated)
        if bias is None:
            return PackedWeight(matrix, panels, NULL)
        packed_bias = self._pack_matrix(bias.to(self._dtype).float()[:, None], panels, gated)
        return PackedWeight(matrix, panels, packed_bias.address)

    def _pack_matrix(self, source: torch.Tensor, panels: int, gated: bool) -> Matrix:
        device, source = self._device, source.contiguous()
        rows, inputs = source.shape
        size = panels * device.kernels.panel_width * inputs * source.element_size()
        outputs = rows // 2 if gated else rows
        matrix = Matrix(device.arena.dense(size), _FORMATS[source.dtype], inputs, outputs, gated)
        self._being_packed.append(source)
        device.launch("pack", panels, *matrix, source.data_ptr())
        device.synchronize()
        self._being_packed.clear()
        return matrix

    def pack_vector(self, values: torch.Tensor) -> Array:
        return self.pack_activations(values.to(self._dtype))

    def pack_activations(self, values: torch.Tensor) -> Array:
        return self.upload(values.detach().float().numpy())

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        head_and_scale = spec.head_dim * self._cache_format.element_size + 4
        return 2 * spec.num_kv_heads * head_and_scale

    def new_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> Cache:
        size = num_blocks * block_size * self.cache_bytes_per_token(spec)
        address = self._device.arena.sparse(size)
        return Cache(address, self._cache_format, block_size, spec.num_kv_heads, spec.head_dim)

    def zeros(self, shape: tuple[int, ...], dtype: WordType) -> Array:
        return Array(self._device.arena.sparse(4 * math.prod(shape)), shape, dtype)

    def upload(self, values: np.ndarray) -> Array:
        dtype: WordType = np.float32 if values.dtype.kind == "f" else np.int32
        words = self._device.upload(values, dtype)
        return Array(words.address, values.shape, dtype, base=words)

    def write(self, table: Array, indices: np.ndarray, values: np.ndarray) -> None:
        device = self._device
        where, what = device.upload(indices, np.int64), device.upload(values, table.dtype)
        device.launch("scatter", indices.size, table.address, where.address, what.address)

    def fetch(self, *tensors: Array) -> Fetch:
        device = self._device
        copies = [device.empty(*tensor.shape, dtype=tensor.dtype) for tensor in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            device.launch("copy", 1, copy.address, tensor.address, tensor.nbytes)
        ticket = device.queue.ticket()
        return lambda: [device.read(copy, ticket) for copy in copies]

    def memory_usage(self) -> MemoryUsage:
        return self._memory.usage()

    def peak_bytes(self, step: Callable[[], object]) -> int:
        pool = ScratchPool(self._device.arena)
        self._device.record(step, pool)
        return 2 * pool.nbytes  # smaller steps use buffers of half the size, a quarter, and so on

    def capture(self, step: Callable[[], Array]) -> Callable[[], Array]:
        self._graph_pool.release_all()
        calls, result = self._device.record(step, self._graph_pool)
        return _Graph(self._device, calls, result, step)

    def synchronize(self) -> None:
        self._device.synchronize()

    def close(self) -> None:
        self._device.close()
