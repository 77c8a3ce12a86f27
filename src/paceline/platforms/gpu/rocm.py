"""The ROCm platform: the same kernels as CUDA's, with AMD's launch settings and FP8 type.

Logits are written by kernels or through flat indices, because a two-dimensional `index_put_` has
been reported to cause memory faults on ROCm.
"""

from dataclasses import replace
from typing import Any

import torch
import triton

from paceline.config import EngineArgs
from paceline.platforms.base import AttentionBackend, Feature
from paceline.platforms.gpu import aiter
from paceline.platforms.gpu.base import TRITON_ATTN, GpuOps, GpuPlatform
from paceline.platforms.gpu.launcher import Chip, Launcher
from paceline.platforms.gpu.memory import GpuLayoutOps
from paceline.platforms.gpu.weights import GpuExperts, GpuWeight
from paceline.platforms.mixture import Mixture
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Activation, AttentionSpec
from paceline.platforms.weights import Quantized, Weights


def fp8_type(architecture: str) -> torch.dtype:
    """CDNA 3 has a type of its own: no negative zero, and half the value for the same bits."""
    return torch.float8_e4m3fnuz if architecture.startswith("gfx94") else torch.float8_e4m3fn


class AmdLauncher(Launcher):
    def __init__(self, chip: Chip, architecture: str, device: str = "cpu") -> None:
        super().__init__(chip, device)
        self._is_cdna = architecture.startswith("gfx9")

    def run(self, kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
        # Each further stage keeps a copy of the tiles, in a quarter of Hopper's shared memory.
        settings["num_stages"] = min(settings.get("num_stages", 2), 2)
        settings.pop("maxnreg", None)  # which only NVIDIA's compiler takes
        if self._is_cdna:
            settings["num_warps"] = max(settings.get("num_warps", 4) // 2, 1)  # of 64 threads
            settings["matrix_instr_nonkdim"] = 16
        super().run(kernel, grid, *args, **settings)


class FnuzLayoutOps(GpuLayoutOps):
    """Stores FP8 weights in CDNA 3's type, which loses nothing."""

    def pack_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> GpuWeight:
        return super().pack_linear(_to_fnuz(weight), bias, activation)

    def pack_experts(self, mixture: Mixture) -> GpuExperts:
        ups, downs = [*map(_to_fnuz, mixture.ups)], [*map(_to_fnuz, mixture.downs)]
        return super().pack_experts(replace(mixture, ups=ups, downs=downs))


def _to_fnuz(weight: Weights) -> Weights:
    if not isinstance(weight, Quantized) or weight.kind != "fp8":
        return weight
    bits = weight.values.view(torch.int8)
    bits = bits.masked_fill(bits == -128, 0)  # negative zero would be NaN
    return replace(weight, values=bits.view(torch.float8_e4m3fnuz), scales=weight.scales * 2)


class _FnuzOps(FnuzLayoutOps, GpuOps):
    pass


def _why_unfit_in_float32(spec: AttentionSpec) -> str | None:
    if spec.head_dim <= 128:
        return None
    return f"heads of {spec.head_dim} overflow shared memory in float32, unlike in bfloat16"


class RocmPlatform(GpuPlatform):
    name = "rocm"
    cache_dtypes = ("auto", "fp8")
    features = frozenset(Feature) - {Feature.DETERMINISTIC}
    attention_backends = (TRITON_ATTN, aiter.BACKEND)
    visibility_variable = "HIP_VISIBLE_DEVICES"

    def facts(self) -> dict[str, str]:
        return {
            "architecture": self._architecture,
            "FP8 type": str(fp8_type(self._architecture)).removeprefix("torch."),
            **super().facts(),
            "HIP": f"{torch.version.hip}",
        }

    def attention_backend(self, args: EngineArgs) -> AttentionBackend:
        backend = super().attention_backend(args)
        if backend is TRITON_ATTN and args.dtype == "float32":
            return replace(backend, why_unfit=_why_unfit_in_float32)
        return backend

    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        processors, library = self._device.multi_processor_count, None
        if self.attention_backend(args) is aiter.BACKEND:  # AITER's count obeys its CU_NUM
            processors, library = aiter.find("get_num_sms")(), aiter.load_kernel()
        limits = triton.runtime.driver.active.utils.get_device_properties(self._index)
        chip = Chip(processors, limits["max_shared_mem"], dependent_launch=False)
        fp8 = fp8_type(self._architecture)
        make = _FnuzOps if fp8 == torch.float8_e4m3fnuz else GpuOps
        cache_dtype = fp8 if args.kv_cache_dtype == "fp8" else dtype
        return make(dtype, cache_dtype, AmdLauncher(chip, self._architecture, "cuda"), library)

    def _read_device(self, index: int) -> None:
        super()._read_device(index)
        self._index = index
        self._architecture = str(self._device.gcnArchName).partition(":")[0]  # "gfx942:xnack-"
