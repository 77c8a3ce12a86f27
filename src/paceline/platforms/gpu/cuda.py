"""The CUDA platform."""

from collections.abc import Iterator

import torch
import triton

from paceline.config import EngineArgs
from paceline.exceptions import ConfigError
from paceline.platforms.base import AttentionBackend, Feature
from paceline.platforms.gpu import flash
from paceline.platforms.gpu.base import TRITON_ATTN, GpuOps, GpuPlatform
from paceline.platforms.gpu.driver import cuda_driver
from paceline.platforms.gpu.launcher import Chip, Launcher
from paceline.platforms.gpu.sleep import SleepingLayoutOps
from paceline.platforms.ops import Ops
from paceline.platforms.weights import GGML_KINDS, KINDS
from paceline.process.host import MemoryUsage

_GLUON_RELEASE = "3.6."  # Gluon's interface changes with each release of Triton


class SleepingOps(SleepingLayoutOps, GpuOps):
    def memory_usage(self) -> MemoryUsage:
        usage = super().memory_usage()
        return usage._replace(used=usage.used + self.region_bytes)

    def close(self) -> None:
        try:
            self.close_regions()
        finally:
            super().close()


class CudaPlatform(GpuPlatform):
    name = "cuda"
    features = frozenset(Feature)
    visibility_variable = "CUDA_VISIBLE_DEVICES"

    def list_backends(self) -> Iterator[AttentionBackend]:
        yield TRITON_ATTN
        yield flash.backend(self._device.major)

    def facts(self) -> dict[str, str]:
        capability = f"{self._device.major}.{self._device.minor}"
        return {
            "compute capability": capability,
            **super().facts(),
            "CUDA": f"{torch.version.cuda}",
        }

    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        major, has_fp8_cache = self._device.major, args.kv_cache_dtype == "fp8"
        chip = Chip(
            num_processors=self._device.multi_processor_count,
            shared_memory=self._device.shared_memory_per_block_optin,  # type: ignore[attr-defined]
            dependent_launch=major >= 9,
            copies_tiles=major >= 9,
            has_gluon=major == 9 and triton.__version__.startswith(_GLUON_RELEASE),
            multiplies_bytes=major >= 9,
            rounds_activations=major >= 9 and has_fp8_cache,
            deterministic=args.deterministic,
        )
        is_ours = self.attention_backend(args) is TRITON_ATTN
        library = None if is_ours else flash.find_library(major).load()
        cache_dtype = torch.float8_e4m3fn if has_fp8_cache else dtype
        make = SleepingOps if args.enable_sleep_mode else GpuOps
        ops = make(dtype, cache_dtype, Launcher(chip, "cuda"), library)
        ops.drafting_kind = "fp8" if "fp8" in self.weight_kinds else "int8"
        if isinstance(ops, SleepingOps):
            ops.reserve_regions(cuda_driver(), self._device.total_memory)
        return ops

    def _read_device(self, index: int) -> None:
        super()._read_device(index)
        if self._device.major < 8:
            raise ConfigError(
                f"{self._device.name} has compute capability {self._device.major}."
                f"{self._device.minor}, but the kernels need 8.0 or later. Use platform 'cpu'."
            )
        has_fp8 = (self._device.major, self._device.minor) >= (8, 9)
        self.cache_dtypes = ("auto", "fp8") if has_fp8 else ("auto",)
        self.weight_kinds = tuple(kind for kind in KINDS + GGML_KINDS if has_fp8 or kind != "fp8")
