"""Weights, caches and tables on an XLA device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from paceline.platforms.mixture import Mixture
from paceline.platforms.ops import Fetch, MemoryOps
from paceline.platforms.tensors import Activation, AttentionSpec
from paceline.platforms.tpu import graph
from paceline.platforms.tpu.buckets import padded
from paceline.platforms.tpu.cells import Cell
from paceline.platforms.tpu.device import Device
from paceline.platforms.tpu.programs import tables
from paceline.platforms.tpu.programs.attention import cache_width
from paceline.platforms.tpu.programs.experts import Experts
from paceline.platforms.tpu.programs.layers import Matrix
from paceline.platforms.weights import Quantized, Weights
from paceline.process.host import MemoryUsage

_TYPES_THAT_NUMPY_LACKS = {
    torch.bfloat16: (torch.int16, jnp.bfloat16),
    torch.float8_e4m3fn: (torch.int8, jnp.float8_e4m3fn),
}


class _Table(Cell):
    """A cell that later calls will update, and so take its array away."""

    __slots__ = ()


class TpuMemoryOps(MemoryOps):
    load_device = torch.device("cpu")
    has_torch_views = False
    _device: Device
    _torch_dtype: torch.dtype
    _cache_dtype: Any

    def pack_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        return self._put(self._host_matrix(weight, bias, activation))

    def overwrite(self, target: Any, source: Any) -> None:
        for old, new in zip(jax.tree.leaves(target), jax.tree.leaves(source), strict=True):
            old.array = new.array

    def pack_experts(self, mixture: Mixture) -> Experts:
        def stacked(
            weights: Sequence[Weights], biases: torch.Tensor | None, activation: Activation | None
        ) -> Matrix:
            matrices = [
                self._host_matrix(weight, None if biases is None else biases[index], activation)
                for index, weight in enumerate(weights)
            ]
            return self._put(jax.tree.map(lambda *parts: np.stack(parts), *matrices))

        router, vectors = mixture.router, (mixture.router.selection_bias, mixture.router.factors)
        dtype = torch.float32 if router.routing.sigmoid else self._torch_dtype
        bias = None if router.bias is None else _to_numpy(router.bias.to(dtype))
        selection_bias, factors = (None if v is None else self.pack_vector(v) for v in vectors)
        return Experts(
            self._put(Matrix(_to_numpy(router.matrix.to(dtype)), bias)),
            stacked(mixture.ups, mixture.up_biases, mixture.activation),
            stacked(mixture.downs, mixture.down_biases, None),
            selection_bias,
            factors,
            router.routing,
        )

    def pack_vector(self, values: torch.Tensor) -> Cell:
        array = _to_numpy(values.float())
        return self._device.put(array) if array.ndim == 1 else self.upload(array)

    def pack_activations(self, values: torch.Tensor) -> Cell:
        return self.upload(_to_numpy(values.to(self._torch_dtype)))

    def to_torch(self, x: Cell) -> torch.Tensor:
        return torch.from_numpy(self.fetch(x)()[0])

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return cache_width(spec) * self._torch_dtype.itemsize

    def new_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> Cell:
        return self._device.zeros((num_blocks, block_size, cache_width(spec)), self._cache_dtype)

    def zeros(self, shape: tuple[int, ...], dtype: type[np.int32] | type[np.float32]) -> Cell:
        return _Table(self._device.zeros(shape, dtype).array)

    def upload(self, values: np.ndarray) -> Cell:
        return self._device.put(padded(values)).showing(len(values))

    def write(self, table: Cell, indices: np.ndarray, values: np.ndarray) -> None:
        for places, part in tables.batches(table.array.shape, indices, values):
            self._device.execute(*self._device.bind(tables.write, table, places, part))

    def fetch(self, *tensors: Cell) -> Fetch:
        if self._device.dry_run is not None:
            return list
        readers = list(map(_start_reading, tensors))
        return lambda: [read() for read in readers]

    def memory_usage(self) -> MemoryUsage:
        return self._device.memory_usage()

    def peak_bytes(self, step: Callable[[], object]) -> int:
        dry_run = self._device.run_dry(step)
        analyses = [each.compiled.memory_analysis() for each in dry_run.executables]
        # Results are allocated at launch, and two steps are in flight.
        return 2 * dry_run.peak_bytes + max(int(a.temp_size_in_bytes) for a in analyses)

    def capture(self, step: Callable[[], Cell]) -> Callable[[], Cell]:
        return graph.capture(self._device, step)

    def synchronize(self) -> None:
        self._device.synchronize()

    def close(self) -> None:
        self._device.close()

    def _host_matrix(
        self, weight: Weights, bias: torch.Tensor | None, activation: Activation | None
    ) -> Matrix:
        host_bias = None if bias is None else _to_numpy(bias.to(self._torch_dtype))
        if not isinstance(weight, Quantized):
            return Matrix(_to_numpy(weight.to(self._torch_dtype)), host_bias, activation)
        values = weight.values
        if weight.kind == "int4":
            low, high = values.chunk(2, dim=1)
            values = low & 15 | high << 4
        scales = weight.scales.float() if weight.scales.dtype == torch.float16 else weight.scales
        zeros = None if weight.zeros is None else _to_numpy(weight.zeros)
        return Matrix(
            _to_numpy(values), host_bias, activation, _to_numpy(scales), zeros, weight.kind
        )

    def _put(self, matrix: Matrix) -> Matrix:
        on_device: Matrix = jax.tree.map(self._device.put, matrix)
        return on_device


def _to_numpy(values: torch.Tensor) -> np.ndarray:
    """A copy, bit for bit."""
    if values.dtype not in _TYPES_THAT_NUMPY_LACKS:
        return values.detach().numpy().copy()
    bits, dtype = _TYPES_THAT_NUMPY_LACKS[values.dtype]
    same_bits: np.ndarray = _to_numpy(values.view(bits)).view(dtype)
    return same_bits


def _start_reading(cell: Cell) -> Callable[[], np.ndarray]:
    if isinstance(cell, _Table):
        return partial(_unpadded, np.array(cell.array), cell.shape)
    cell.array.copy_to_host_async()
    return partial(_unpadded, cell.array, cell.shape)


def _unpadded(array: Any, shape: tuple[int, ...]) -> np.ndarray:
    host: np.ndarray = np.asarray(array)[tuple(map(slice, shape))]
    return host.astype(np.int32 if host.dtype == np.int32 else np.float32)
