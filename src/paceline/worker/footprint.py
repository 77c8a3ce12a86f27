"""Explains that a model does not fit in memory, if possible before any weight is read."""

from typing import Any

import torch

from paceline.config import EngineArgs
from paceline.config.parallel import num_ranks
from paceline.console.units import format_bytes
from paceline.exceptions import ConfigError
from paceline.models import FoundModel
from paceline.platforms.ops import Ops


class Footprint:
    """Made before a model is loaded. A host that runs out of memory kills without a word."""

    def __init__(self, args: EngineArgs, found: FoundModel[Any], dtype: str, ops: Ops) -> None:
        self._args, network = args, found.network
        self._free = ops.memory_usage().free
        self._is_quantized = bool(found.weight_format.kinds)
        bits = 8 * getattr(torch, dtype).itemsize
        # 0 stands for unknown.
        self._least_bytes = network.least_bytes(found.weight_format, bits) if network else 0

    def require_room(self) -> None:
        if self._least_bytes > self._free:
            shrink = "" if self._is_quantized else "set quantization to 'int8' or 'int4', "
            raise ConfigError(
                f"The weights of {self._args.model} need at least {format_bytes(self._least_bytes)}"
                f"{' on each rank' if num_ranks(self._args) > 1 else ''}, but only "
                f"{format_bytes(self._free)} of memory is free. Free some, {shrink}split the model "
                "over more devices with tensor_parallel_size, or use a smaller one."
            )

    def explain(self, error: BaseException) -> str:
        """For an allocation that failed all the same."""
        weights = f", and its weights take at least {format_bytes(self._least_bytes)}"
        return (
            f"{self._args.model} does not fit in the device's memory: {format_bytes(self._free)} "
            f"was free at the start{weights if self._least_bytes else ''}. Free some, lower "
            "gpu_memory_utilization or max_num_batched_tokens, or use a smaller model. "
            f"{str(error).split(' If reserved')[0]}"
        )
