"""The CPU, through paceline's own C kernels. docs/cpu.md describes the design."""

import os

import torch

from paceline.config import EngineArgs
from paceline.config.gguf.names import parse_name
from paceline.exceptions import ConfigError
from paceline.platforms.base import AttentionBackend, Feature, GraphSizes, GraphSupport, Platform
from paceline.platforms.cpu import recurrent_ops  # noqa: F401  (registers its kernels)
from paceline.platforms.cpu.build import KernelsUnavailable
from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.kernels import Kernels
from paceline.platforms.cpu.latent_ops import CpuLatentOps
from paceline.platforms.cpu.media_ops import CpuMediaOps
from paceline.platforms.cpu.products import Products
from paceline.platforms.cpu.sampling_ops import CpuSamplingOps
from paceline.platforms.cpu.sdpa import SDPA_PREFILL, TORCH_SDPA
from paceline.platforms.ops import Ops
from paceline.platforms.weights import GGML_KINDS, KINDS
from paceline.process.host import usable_cores

__all__ = ["CpuPlatform", "KernelsUnavailable"]


class CpuOps(CpuLatentOps, CpuMediaOps, CpuSamplingOps, Ops):
    rounds_as_it_packs = True

    def __init__(
        self,
        device: Device,
        dtype: torch.dtype,
        activation_bytes: int = 2,
        backend: AttentionBackend | None = None,
        bfloat16_dot: bool = False,
        keeps_types: bool = False,
    ) -> None:
        super().__init__(device, dtype, bfloat16_dot, keeps_types)
        self._products = Products(device, activation_bytes)
        self._backend = backend


class CpuPlatform(Platform):
    name = "cpu"
    trainer_dtype = "float32"  # trainers here use it, and their small steps are lost in 16 bits
    block_sizes = (16, 32, 64, 128, 256)
    weight_kinds = KINDS + GGML_KINDS
    has_cache_groups = True
    has_overlaid_caches = True
    features = frozenset(Feature)
    attention_backends = (
        AttentionBackend("CPU_ATTN", GraphSupport.ALWAYS),
        SDPA_PREFILL,
        TORCH_SDPA,
    )
    has_piecewise_graphs = True
    distributed_backend = "gloo"

    default_block_size = 16
    default_max_num_seqs = 64
    default_max_num_batched_tokens = 512
    default_memory_utilization = 0.5

    # A padded row costs as much as a real one, and a graph is cheap: every size gets its own.
    graph_sizes = GraphSizes(decode=tuple(range(1, default_max_num_seqs + 1)))

    def __init__(self, kernels: Kernels | None = None) -> None:
        self._kernels = kernels or Kernels()

    def describe(self) -> str:
        return f"the CPU, with {self._kernels.instruction_set} kernels"

    def facts(self) -> dict[str, str]:
        return {"threads": str(_default_threads()), "kernels": str(self._kernels.path)}

    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        backend = self.attention_backend(args)
        if args.cpu_bfloat16_dot and not (
            self._kernels.has_bfloat16_dot and dtype == torch.bfloat16
        ):
            has = "has it" if self._kernels.has_bfloat16_dot else "lacks it"
            raise ConfigError(
                f"cpu_bfloat16_dot needs bfloat16 weights and AVX-512 BF16, but the weights are "
                f"{str(dtype).removeprefix('torch.')} and this processor {has}. Leave it out."
            )
        device = Device(self._kernels, args.cpu_threads or _default_threads())
        # Whoever asks for integer weights trades accuracy for speed, as llama.cpp does with GGUF.
        # Any other checkpoint that came with them is computed as closely as one of floats.
        is_gguf = parse_name(args.model) is not None
        activation_bytes = 1 if is_gguf or args.quantization in ("int8", "int4") else 2
        keeps_types = is_gguf and args.dtype == "auto"  # a file may mix types of floats
        return CpuOps(device, dtype, activation_bytes, backend, args.cpu_bfloat16_dot, keeps_types)


def _default_threads() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # it may be a list
    return (int(outermost) if outermost.isdecimal() else 0) or usable_cores()
