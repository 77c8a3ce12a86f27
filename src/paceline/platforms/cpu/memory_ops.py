"""Packing, transfers and graphs on the CPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from paceline.platforms.copier import Span
from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.layouts import Cache, Format, PackedExperts, PackedWeight
from paceline.platforms.cpu.memory import Array, ScratchPool, WordType
from paceline.platforms.cpu.packing import Packer
from paceline.platforms.mixture import Mixture
from paceline.platforms.ops import Fetch, MemoryOps, Region
from paceline.platforms.pieces import Graph
from paceline.platforms.tensors import Activation, AttentionSpec
from paceline.platforms.weights import Weights
from paceline.process.host import HostMemory, MemoryUsage


class CpuMemoryOps(MemoryOps):
    load_device = torch.device("cpu")
    can_sleep = True
    _splits_attention = False

    def __init__(
        self, device: Device, dtype: torch.dtype, in_twins: bool = False, keeps_types: bool = False
    ) -> None:
        """With `keeps_types`, no matrix of floats is rounded to `dtype`."""
        self._device, rounded_to = device, None if keeps_types else dtype
        self._packer = Packer(device, rounded_to, in_twins)
        self._router_packer = Packer(device, rounded_to)  # rounding would tip near-ties
        self._float32_packer = Packer(device, torch.float32)
        self._cache_format = Format.FLOAT32 if dtype == torch.float32 else Format.INT16
        self._graph_pool = ScratchPool(device.arena)
        self._memory = HostMemory()
        self._spans: dict[Region | None, list[tuple[int, int]]] = defaultdict(list)

    def pack_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> PackedWeight:
        return self._packer.pack([weight], bias, activation)

    def pack_encoder_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> PackedWeight:
        return self._packer.pack([weight], bias, activation, as_shorts=True)

    def repack_linear(
        self,
        packed: PackedWeight,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        """Not through a new copy, since the arena never takes memory back."""
        as_shorts = packed.matrix.format is Format.INT16_TWINS
        self._packer.pack([weight], bias, activation, packed, as_shorts)

    def pack_experts(self, mixture: Mixture, into: PackedExperts | None = None) -> PackedExperts:
        router, pack = mixture.router, self._packer.pack
        router_packer = self._float32_packer if router.routing.sigmoid else self._router_packer
        old_router, old_ups, old_downs = into[:3] if into else (None, None, None)
        vectors = router.selection_bias, router.factors
        return PackedExperts(
            router_packer.pack([router.matrix], router.bias, into=old_router),
            pack(mixture.ups, mixture.up_biases, mixture.activation, into=old_ups),
            pack(mixture.downs, mixture.down_biases, into=old_downs),
            router.routing,
            *(None if vector is None else self.pack_vector(vector) for vector in vectors),
        )

    def repack_experts(self, packed: PackedExperts, mixture: Mixture) -> None:
        new = self.pack_experts(mixture, into=packed)
        self.overwrite(packed.selection_bias, new.selection_bias)
        self.overwrite(packed.factors, new.factors)

    def overwrite(self, target: Any, source: Any) -> None:
        if isinstance(target, Array):
            self._device.launch("copy", 1, target.address, source.address, source.nbytes)
        else:
            super().overwrite(target, source)

    def pack_vector(self, values: torch.Tensor) -> Array:
        return self.pack_activations(values)

    def pack_activations(self, values: torch.Tensor) -> Array:
        return self.upload(values.detach().float().numpy())

    def to_torch(self, x: Array) -> torch.Tensor:
        return torch.from_numpy(self._device.read(x, self._device.queue.ticket()))

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        if spec.is_latent and self._cache_format is Format.INT16:
            return 2 * spec.head_dim + 8  # with two scales: see csrc/kernels/latent.h
        if spec.is_plain:
            return 4 * spec.head_dim
        head_and_scale = spec.head_dim * self._cache_format.bits // 8 + 4
        return 2 * spec.num_kv_heads * head_and_scale

    def new_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> Cache | Array:
        return self.new_overlaid_caches([[spec]], num_blocks, block_size)[0][0]

    def new_overlaid_caches(
        self, bundles: Sequence[Sequence[AttentionSpec]], num_blocks: int, block_size: int
    ) -> list[list[Cache | Array]]:
        def size(specs: Sequence[AttentionSpec]) -> int:
            return block_size * sum(map(self.cache_bytes_per_token, specs))

        stride = max(map(size, bundles))
        start = self._sparse(num_blocks * stride)

        def cache(spec: AttentionSpec, before: Sequence[AttentionSpec]) -> Cache | Array:
            if spec.is_plain:
                shape = num_blocks, block_size, self.cache_bytes_per_token(spec) // 4
                gap = (stride - size([spec])) // 4
                return Array(start + size(before), shape, np.float32, gap=gap)
            sizes = block_size, spec.num_kv_heads, spec.head_dim, stride
            return Cache(start + size(before), self._cache_format, *sizes)

        return [[cache(spec, one[:at]) for at, spec in enumerate(one)] for one in bundles]

    def block_spans(self, memory: Any, num_blocks: int) -> list[Span]:
        if isinstance(memory, Cache):
            return [Span(memory.address, memory.block_bytes)]
        if isinstance(memory, Array):
            return [Span(memory.address, memory.nbytes // num_blocks + 4 * memory.gap)]
        return super().block_spans(memory, num_blocks)

    def zeros(self, shape: tuple[int, ...], dtype: WordType) -> Array:
        return Array(self._sparse(4 * math.prod(shape)), shape, dtype)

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
        return Graph(*self._device.record(step, self._graph_pool), step)

    def capture_pieces(self, step: Callable[[], Array]) -> Callable[[], Array]:
        try:
            self._splits_attention = True
            graph = self.capture(step)
            self._splits_attention = False
        except BaseException:  # an interrupt could land inside a `finally`, and skip it
            self._splits_attention = False
            raise
        return graph

    def outside_graph(self, call: Callable[..., object], *tensors: Array) -> None:
        # Copies that own nothing, so that later calls of the recording can reuse the memory.
        borrowed = [Array(x.address, x.shape, x.dtype, gap=x.gap) for x in tensors]
        self._device.call_on_host(partial(call, *borrowed))

    @contextmanager
    def holding(self, region: Region | None) -> Iterator[None]:
        first = len(self._packer.spans)
        with super().holding(region):
            yield
        self._spans[region] += self._packer.spans[first:]
        del self._packer.spans[first:]

    def release_region(self, region: Region, *, keeps_contents: bool) -> None:
        """What is to be kept in the host's memory is there already."""
        if not keeps_contents:
            self.synchronize()
            for span in self._spans[region]:
                self._device.arena.give_back(*span)

    def restore_region(self, region: Region) -> None:
        """Pages come back as they are touched."""

    def _sparse(self, size: int) -> int:
        address = self._device.arena.sparse(size)
        if self.region is Region.CACHE:
            self._spans[Region.CACHE].append((address, size))
        return address

    def synchronize(self) -> None:
        self._device.synchronize()

    def close(self) -> None:
        self._device.close()
