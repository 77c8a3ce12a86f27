"""Allocation, transfers and graphs on a CUDA or HIP device, on the calling thread's stream."""

import functools
import gc
import math
import mmap
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any

import numpy as np
import torch

from paceline.platforms.gpu import weights
from paceline.platforms.gpu.attention import padded_dim
from paceline.platforms.gpu.recorder import Recorder
from paceline.platforms.mixture import Mixture
from paceline.platforms.ops import Fetch, MemoryOps
from paceline.platforms.overlay import overlaid
from paceline.platforms.pieces import Graph
from paceline.platforms.staging import FileReader
from paceline.platforms.tensors import Activation, AttentionSpec, Tensor
from paceline.platforms.weights import Weights
from paceline.process.host import MemoryUsage

# What a profile run does not see: graphs, kernels loaded later, and the allocator's rounding.
_HEADROOM_BYTES = 512 * 2**20
_STAGING_BYTES = 64 * 2**20  # a power of two, since PyTorch rounds pinned memory up to one
_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped: kernels can read it
_TORCH_TYPES = {np.int32: torch.int32, np.int64: torch.int64, np.float32: torch.float32}


class GpuLayoutOps(MemoryOps):
    """How tensors are laid out, which needs no driver."""

    _dtype: torch.dtype
    _cache_dtype: torch.dtype

    @property
    def cache_limit(self) -> float | None:
        return torch.finfo(self._cache_dtype).max if self._cache_dtype.itemsize == 1 else None

    def pack_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> weights.GpuWeight:
        return weights.pack([weight], bias, activation, self.load_device, self._dtype)

    def pack_experts(self, mixture: Mixture) -> weights.GpuExperts:
        return weights.pack_experts(mixture, self.load_device, self._dtype)

    def pack_vector(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.load_device).contiguous()

    def pack_activations(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.load_device, self._dtype, copy=True).contiguous()

    def to_torch(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return math.prod(_block_shape(spec, 1)) * self._cache_dtype.itemsize

    def new_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> torch.Tensor:
        shape = num_blocks, *_block_shape(spec, block_size)
        return torch.empty(shape, dtype=self._cache_dtype, device=self.load_device)

    def new_overlaid_caches(
        self, bundles: Sequence[Sequence[AttentionSpec]], num_blocks: int, block_size: int
    ) -> list[list[torch.Tensor]]:
        shapes = [[_block_shape(spec, block_size) for spec in bundle] for bundle in bundles]
        return overlaid(shapes, num_blocks, self._cache_dtype, self.load_device)

    def zeros(
        self, shape: tuple[int, ...], dtype: type[np.int32] | type[np.float32]
    ) -> torch.Tensor:
        return torch.zeros(shape, dtype=_TORCH_TYPES[dtype], device=self.load_device)

    def write(self, table: torch.Tensor, indices: np.ndarray, values: np.ndarray) -> None:
        """Both travel as the words of one array, since an upload costs far more than its bytes."""
        words = self.upload(np.concatenate([indices.view(np.int32), values.view(np.int32)]))
        places, contents = words.split_with_sizes([2 * len(indices), len(values)])
        table.view(-1).index_copy_(0, places.view(torch.int64), contents.view(table.dtype))


def _block_shape(spec: AttentionSpec, block_size: int) -> tuple[int, ...]:
    if spec.is_plain:
        return block_size, spec.head_dim
    return spec.num_kv_heads, 2, block_size, padded_dim(spec)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Shared by engines: PyTorch keeps a cuBLAS workspace for every stream, for good."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class CudaMemoryOps(GpuLayoutOps):
    compiles_in_background = True
    _recorder: Recorder | None = None

    def __init__(self, dtype: torch.dtype, cache_dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._cache_dtype = cache_dtype
        self.load_device = torch.device("cuda", torch.cuda.current_device())
        self._reserved_at_start = self._reserved_bytes()
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._capture_stream = _capture_stream(self.load_device)
        with torch.cuda.stream(self._capture_stream):  # cuBLAS cannot set up during a capture
            square = torch.ones(16, 16, dtype=dtype, device=self.load_device)
            torch.addmm(square[0], square @ square, square)

    def reading_files(self) -> AbstractContextManager[FileReader]:
        new_buffer = functools.partial(
            torch.empty, _STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True
        )
        return closing(FileReader(self.load_device, new_buffer, torch.cuda.Event))

    def thread_initializer(self) -> Callable[[], None]:
        return functools.partial(torch.cuda.set_stream, torch.cuda.current_stream())  # and device

    def upload(self, values: np.ndarray) -> torch.Tensor:
        staged = torch.empty(values.shape, dtype=_TORCH_TYPES[values.dtype.type], pin_memory=True)
        staged.numpy()[...] = values
        return staged.to(self.load_device, non_blocking=True)

    def host_table(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Pinned where it lies, since PyTorch's allocator would round it up to a power of two."""
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        table = torch.frombuffer(pages, dtype=dtype).view(*shape)
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        torch.cuda.check_error(runtime.cudaHostRegister(table.data_ptr(), table.nbytes, _MAPPED))

        def unpin(address: int, pages: mmap.mmap) -> None:  # which it keeps mapped until then
            torch.cuda.synchronize()
            runtime.cudaHostUnregister(address)

        weakref.finalize(table, unpin, table.data_ptr(), pages).atexit = False
        return table

    def fetch(self, *tensors: torch.Tensor) -> Fetch:
        copies = [
            (tensor.float() if tensor.is_floating_point() else tensor).to("cpu", non_blocking=True)
            for tensor in tensors
        ]
        done = torch.cuda.Event()  # type: ignore[no-untyped-call]
        done.record()

        def wait() -> list[np.ndarray]:
            done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def memory_usage(self) -> MemoryUsage:
        used = self._reserved_bytes() - self._reserved_at_start
        free, total = torch.cuda.mem_get_info()
        return MemoryUsage(total, free, used)

    def peak_bytes(self, step: Callable[[], object]) -> int:
        before = self._reserved_bytes()
        step()
        return torch.cuda.memory_reserved() - before + _HEADROOM_BYTES

    def capture(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        with torch.cuda.stream(self._capture_stream):
            recorder = Recorder(self._graph_pool)
            try:
                self._recorder = recorder
                result = step()
            finally:
                self._recorder = None
                recorder.end_piece()
        return Graph(recorder.parts, result, step)

    def capture_pieces(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        try:
            self._splits_attention = True
            return self.capture(step)
        finally:
            self._splits_attention = False

    def outside_graph(self, call: Callable[..., object], *tensors: Tensor) -> None:
        if self._recorder is None:
            call(*tensors)
        else:
            self._recorder.break_for(call, tensors)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def close(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def _reserved_bytes(self) -> int:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()
