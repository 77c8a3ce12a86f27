"""What CUDA and ROCm share. PyTorch calls both `torch.cuda`."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
import triton

from paceline.platforms.base import AttentionBackend, GraphSizes, GraphSupport, Platform
from paceline.platforms.gpu import recurrent, sparse, streams  # noqa: F401  (they add kernels)
from paceline.platforms.gpu.copier import GpuCopier
from paceline.platforms.gpu.latent import GpuLatentOps
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.library_attention import PagedKernel
from paceline.platforms.gpu.media import GpuMediaOps
from paceline.platforms.gpu.memory import CudaMemoryOps
from paceline.platforms.gpu.model import GpuModelOps
from paceline.platforms.gpu.sampling import GpuSamplingOps
from paceline.platforms.ops import Ops
from paceline.platforms.weights import GGML_KINDS, KINDS

TRITON_ATTN = AttentionBackend("TRITON_ATTN", GraphSupport.ALWAYS)


class GpuOps(CudaMemoryOps, GpuModelOps, GpuSamplingOps, GpuMediaOps, GpuLatentOps, Ops):
    def __init__(
        self,
        dtype: torch.dtype,
        cache_dtype: torch.dtype,
        launcher: Launcher,
        library: PagedKernel | None = None,
    ) -> None:
        super().__init__(dtype, cache_dtype)
        self._launcher = launcher
        self._library = library

    def new_copier(self, block_bytes: Sequence[int]) -> GpuCopier:
        return GpuCopier(self, self._launcher, block_bytes)

    def warm_up(self, steps: Callable[[], object]) -> None:
        with self._launcher.compiling():
            steps()

    def run_block(self, block: Callable[..., torch.Tensor], x: torch.Tensor, step: object) -> Any:
        compiler = self._launcher.compiler
        return block(x, step) if compiler is None else compiler.run_block(block, x, step)

    def run_in_torch(self, call: Callable[..., object], *tensors: torch.Tensor) -> None:
        if not self._launcher.is_compiling:  # no kernel has run, so the tensors may hold anything
            super().run_in_torch(call, *tensors)


class GpuPlatform(Platform):
    block_sizes = (16, 32, 64, 128, 256)
    weight_kinds: tuple[str, ...] = KINDS + GGML_KINDS
    has_cache_groups = True
    has_overlaid_caches = True
    graph_sizes = GraphSizes(
        decode=(1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512),
        mixed=(16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024),
        capture_at_start=True,
    )
    has_piecewise_graphs = True
    distributed_backend = "nccl"  # RCCL goes by this name too

    default_block_size = 64
    default_memory_utilization = 0.92

    def __init__(self) -> None:
        self._read_device(torch.cuda.current_device())

    @classmethod
    def preload(cls) -> None:
        # Triton hashes its own large libraries, once in each process, to name cached kernels.
        import_module("triton.runtime.cache").triton_key()
        _ = triton.runtime.driver.active  # which looks for the driver's library in a subprocess
        torch.cuda.init()  # type: ignore[no-untyped-call]  # the driver, but no context as yet

    def describe(self) -> str:
        return str(self._device.name)

    def facts(self) -> dict[str, str]:
        return {
            "devices": str(self.device_count()),
            "memory": f"{self._device.total_memory / 2**30:.1f} GiB",
            "processors": str(self._device.multi_processor_count),
            "Triton": triton.__version__,
        }

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def divisible_memory(self) -> int:
        return int(self._device.total_memory)

    def use_device(self, index: int) -> None:
        torch.cuda.set_device(index)
        self._read_device(index)

    def auto_dtype(self, stored: str) -> str:
        return "bfloat16" if stored == "float32" else stored

    def _read_device(self, index: int) -> None:
        self._device = torch.cuda.get_device_properties(index)
        is_large = self._device.total_memory >= 70 * 2**30
        self.default_max_num_seqs = 1024 if is_large else 256
        self.default_max_num_batched_tokens = 8192 if is_large else 2048
