"""Options and model descriptions: plain data, with no torch."""

from paceline.config.args import EngineArgs
from paceline.config.graphs import CompilationConfig, CUDAGraphMode
from paceline.config.kv_transfer import KVTransferConfig
from paceline.config.model import ModelConfig
from paceline.config.pooler import PoolerConfig
from paceline.config.profiler import ProfilerConfig
from paceline.config.structured import ReasoningConfig, StructuredOutputsConfig
from paceline.config.weight_transfer import WeightTransferConfig

__all__ = [
    "CUDAGraphMode",
    "CompilationConfig",
    "EngineArgs",
    "KVTransferConfig",
    "ModelConfig",
    "PoolerConfig",
    "ProfilerConfig",
    "ReasoningConfig",
    "StructuredOutputsConfig",
    "WeightTransferConfig",
]
