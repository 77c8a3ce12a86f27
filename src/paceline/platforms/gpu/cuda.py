"""The CUDA platform."""

from collections.abc import Callable

import torch

from paceline.config import EngineArgs
from paceline.exceptions import ConfigError
from paceline.platforms.base import AttentionBackend, Feature, GraphSizes, GraphSupport, Platform
from paceline.platforms.gpu.launcher import Chip, Launcher
from paceline.platforms.gpu.memory import CudaMemoryOps
from paceline.platforms.gpu.model import GpuModelOps
from paceline.platforms.gpu.sampling import GpuSamplingOps
from paceline.platforms.ops import Ops


class CudaOps(CudaMemoryOps, GpuModelOps, GpuSamplingOps, Ops):
    def __init__(self, dtype: torch.dtype, cache_dtype: torch.dtype, chip: Chip) -> None:
        super().__init__(dtype, cache_dtype)
        self._launcher = Launcher(chip)

    def warm_up(self, steps: Callable[[], object]) -> None:
        with self._launcher.compiling():
            steps()


class CudaPlatform(Platform):
    name = "cuda"
    block_sizes = (16, 32, 64, 128, 256)
    features = frozenset(Feature)
    attention_backends = (AttentionBackend("TRITON_ATTN", GraphSupport.ALWAYS),)
    distributed_backend = "nccl"
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    graph_sizes = GraphSizes(
        decode=(1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 384, 512),
        mixed=(16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024),
        capture_at_start=True,
    )

    default_block_size = 64
    default_memory_utilization = 0.92

    def __init__(self) -> None:
        self._device = torch.cuda.get_device_properties(torch.cuda.current_device())
        if self._device.major < 8:
            raise ConfigError(
                f"{self._device.name} has compute capability {self._device.major}."
                f"{self._device.minor}, but the kernels need 8.0 or later. Use platform 'cpu'."
            )
        if (self._device.major, self._device.minor) >= (8, 9):
            self.cache_dtypes = "auto", "fp8"
        else:
            self.weight_kinds = "int4", "int8"
        is_large = self._device.total_memory >= 70 * 2**30
        self.default_max_num_seqs = 1024 if is_large else 256
        self.default_max_num_batched_tokens = 8192 if is_large else 2048

    def describe(self) -> str:
        return str(self._device.name)

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def use_device(self, index: int) -> None:
        torch.cuda.set_device(index)
        self._device = torch.cuda.get_device_properties(index)

    def auto_dtype(self, stored: str) -> str:
        return "bfloat16" if stored == "float32" else stored

    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        chip = Chip(
            num_processors=self._device.multi_processor_count,
            shared_memory=self._device.shared_memory_per_block_optin,  # type: ignore[attr-defined]
            dependent_launch=self._device.major >= 9,
            rounds_activations=self._device.major >= 9 and args.kv_cache_dtype == "fp8",
            deterministic=args.deterministic,
        )
        return CudaOps(dtype, torch.float8_e4m3fn if args.kv_cache_dtype == "fp8" else dtype, chip)
