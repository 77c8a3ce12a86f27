"""Huawei Ascend NPUs, through torch_npu. Importing this package does not need it."""

from importlib import import_module

import torch

from paceline.config import EngineArgs
from paceline.exceptions import ConfigError
from paceline.platforms.ascend.attention import Attention
from paceline.platforms.ascend.device import Npu, runtime
from paceline.platforms.ascend.memory import AscendMemoryOps
from paceline.platforms.ascend.model import AscendModelOps
from paceline.platforms.ascend.sampling import AscendSamplingOps
from paceline.platforms.ascend.soc import find_soc
from paceline.platforms.ascend.split import AscendSplitOps
from paceline.platforms.base import AttentionBackend, Feature, GraphSizes, GraphSupport, Platform
from paceline.platforms.ops import Ops


class AscendOps(AscendMemoryOps, AscendModelOps, AscendSamplingOps, AscendSplitOps, Ops):
    def __init__(self, npu: Npu, largest_decode: int) -> None:
        super().__init__(npu)
        self._largest_decode = largest_decode
        self._attention = Attention(npu)

    def close(self) -> None:
        vars(self).pop("_attention", None)  # its mask is on the device
        super().close()


class AscendPlatform(Platform):
    name = "ascend"
    weight_kinds = ()
    block_sizes = (16, 32, 64, 128, 256)
    has_cache_groups = True
    max_shared_cache_bytes = 2**33 - 2**26  # keys and values each have under 2**31 elements
    features = frozenset(
        {
            Feature.LORA,
            Feature.POOLING,
            Feature.EXPERTS,
            Feature.EXTENDED_ATTENTION,
            Feature.LOGITS_PROCESSORS,
            Feature.TENSOR_PARALLEL,
            Feature.PIPELINE_PARALLEL,
            Feature.EXPERT_PARALLEL,
        }
    )
    # Few, because each piece of each size takes one of the device's streams.
    graph_sizes = GraphSizes(
        decode=(1, 2, 4, 8, 16, 32, 64, 128, 256), mixed=(32, 128, 512), capture_at_start=True
    )
    has_piecewise_graphs = True
    distributed_backend = "hccl"
    visibility_variable = "ASCEND_RT_VISIBLE_DEVICES"

    default_block_size = 128
    default_max_num_seqs = 256
    default_max_num_batched_tokens = 2048
    default_memory_utilization = 0.9

    def __init__(self) -> None:
        self._version = str(import_module("torch_npu").__version__)
        if not runtime().is_available():
            raise ConfigError(
                f"platform 'ascend' was asked for, but torch_npu {self._version} sees no NPU. "
                "Check npu-smi info and ASCEND_RT_VISIBLE_DEVICES, or use platform 'cpu'."
            )
        self.soc = soc = find_soc(runtime().get_soc_version)
        self.dtypes = soc.dtypes
        # torch_npu can put new lengths into a graph for the fused attention kernel alone.
        levels = GraphSupport.NEVER, GraphSupport.UNIFORM_SINGLE_TOKEN_DECODE
        self.attention_backends = (AttentionBackend("ASCEND", levels[soc.has_fused_ops]),)
        if "bfloat16" in soc.dtypes:  # otherwise weights load on the host, where it would run
            self.features |= {Feature.TRANSFORMERS}

    def describe(self) -> str:
        return f"{runtime().get_device_name()} ({self.soc.family})"

    def facts(self) -> dict[str, str]:
        return {
            "torch_npu": self._version,
            "SoC code": str(runtime().get_soc_version()),
            "SoC family": self.soc.family,
        }

    def device_count(self) -> int:
        return int(runtime().device_count())

    def use_device(self, index: int) -> None:
        runtime().set_device(index)

    def auto_dtype(self, stored: str) -> str:
        return stored if stored in self.dtypes else self.dtypes[0]

    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        runtime().set_compile_mode(jit_compile=False)  # or a 310P compiles for every new shape
        return AscendOps(Npu(self.soc, dtype), args.max_num_seqs or self.default_max_num_seqs)
