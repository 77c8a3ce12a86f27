"""Allocation, transfers and graphs on an NPU, on the calling thread's stream."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from paceline.platforms.ascend import attention
from paceline.platforms.ascend.device import Npu, aligned, runtime
from paceline.platforms.ascend.experts import Experts, stack_experts
from paceline.platforms.ascend.graphs import Recorder
from paceline.platforms.mixture import Mixture
from paceline.platforms.ops import Fetch, MemoryOps
from paceline.platforms.tensors import Activation, AttentionSpec, Tensor
from paceline.platforms.weights import Weights
from paceline.process.host import MemoryUsage

# What a profile run does not see: graphs, HCCL's buffers, and copies of long contexts.
_HEADROOM_BYTES = 2**30


@dataclass(frozen=True)
class Linear:
    matrix: torch.Tensor
    bias: torch.Tensor | None
    activation: Activation | None


class AscendMemoryOps(MemoryOps):
    def __init__(self, npu: Npu) -> None:
        self._npu = npu
        self._recorder = Recorder()
        self._reserved_at_start = _reserved_bytes()
        # A chip without bfloat16 cannot even convert a checkpoint of it.
        self.load_device = npu.device if "bfloat16" in npu.soc.dtypes else torch.device("cpu")

    def pack_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> Linear:
        packed_bias = None if bias is None else self.pack_activations(bias)
        return Linear(self.pack_activations(_floats(weight)), packed_bias, activation)

    def pack_experts(self, mixture: Mixture) -> Experts:
        return stack_experts(self._npu, mixture)

    def pack_vector(self, values: torch.Tensor) -> torch.Tensor:
        dtype = values.dtype if values.dtype == self._npu.dtype else torch.float32
        return values.to(dtype).to(self._npu.device).contiguous()

    def pack_activations(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._npu.dtype).to(self._npu.device, copy=True).contiguous()

    def to_torch(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self.load_device)

    def cache_bytes_per_token(self, spec: AttentionSpec) -> int:
        return 2 * spec.num_kv_heads * aligned(spec.head_dim) * self._npu.dtype.itemsize

    def new_cache(
        self, spec: AttentionSpec, num_blocks: int, block_size: int
    ) -> attention.PagedCache:
        return attention.new_cache(self._npu, spec, num_blocks, block_size)

    def zeros(
        self, shape: tuple[int, ...], dtype: type[np.int32] | type[np.float32]
    ) -> torch.Tensor:
        return self._npu.new_table(np.zeros(shape, dtype))

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return self._npu.upload(values)

    def write(self, table: torch.Tensor, indices: np.ndarray, values: np.ndarray) -> None:
        self._npu.mirror(table).reshape(-1)[indices] = values
        table.view(-1).index_put_((self.upload(indices),), self.upload(values))

    def fetch(self, *tensors: torch.Tensor) -> Fetch:
        copies = [
            (tensor.float() if tensor.is_floating_point() else tensor).to("cpu", non_blocking=True)
            for tensor in tensors
        ]
        done = runtime().Event()
        done.record()

        def wait() -> list[np.ndarray]:
            done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def memory_usage(self) -> MemoryUsage:
        used = _reserved_bytes() - self._reserved_at_start
        free, total = runtime().mem_get_info()
        return MemoryUsage(total, free, used)

    def peak_bytes(self, step: Callable[[], object]) -> int:
        before = _reserved_bytes()
        step()
        return int(runtime().memory_reserved()) - before + _HEADROOM_BYTES

    def warm_up(self, steps: Callable[[], object]) -> None:
        """Kernels load, and communicators connect, on first use. Neither can in a capture."""
        steps()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._recorder.capture(step, holds_attention=True)

    def capture_pieces(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._recorder.capture(step, holds_attention=False)

    def outside_graph(self, call: Callable[..., object], *tensors: Tensor) -> None:
        if recording := self._recorder.current:
            recording.split(partial(call, *tensors))
        else:
            call(*tensors)

    def synchronize(self) -> None:
        runtime().synchronize()

    def close(self) -> None:
        gc.collect()
        runtime().empty_cache()


def _floats(weight: Weights) -> torch.Tensor:
    assert isinstance(weight, torch.Tensor), "the platform declares no quantized kinds"
    return weight


def _reserved_bytes() -> int:
    runtime().synchronize()
    runtime().empty_cache()
    return int(runtime().memory_reserved())
