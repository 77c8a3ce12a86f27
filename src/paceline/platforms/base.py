"""`Platform`: what one kind of hardware can do, and its defaults."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from paceline.config import EngineArgs
from paceline.platforms.ops import Ops


@dataclass(frozen=True)
class GraphSizes:
    """The token counts, ascending, that steps are padded to and replayed at."""

    decode: tuple[int, ...] = ()
    mixed: tuple[int, ...] = ()
    capture_at_start: bool = False  # otherwise on first use


class Platform(ABC):
    name: str
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    cache_dtypes: tuple[str, ...] = ("auto",)
    weight_kinds: tuple[str, ...] = ("int4", "int8", "fp8")  # of quantized weights
    block_sizes: tuple[int, ...]
    graph_sizes: GraphSizes = GraphSizes()

    default_block_size: int
    default_max_num_seqs: int
    default_max_num_batched_tokens: int
    default_memory_utilization: float

    @abstractmethod
    def describe(self) -> str:
        """The device in a few words, for the start-up log."""

    def auto_dtype(self, stored: str) -> str:
        """The type that `dtype="auto"` gives weights stored as `stored`."""
        return stored

    @abstractmethod
    def create_ops(self, dtype: torch.dtype, args: EngineArgs) -> Ops:
        """Open the device, for weights of type `dtype`."""
