"""Says that a model does not fit, with the figures, and if it can before any weight is read."""

import torch

from paceline.config import EngineArgs, ModelConfig
from paceline.config.parallel import num_ranks
from paceline.exceptions import ConfigError
from paceline.models import find_family
from paceline.models.formats import WeightFormat
from paceline.models.layout import LayerLayout, Layout
from paceline.platforms.ops import Ops
from paceline.units import format_bytes

_QUANTIZED_BITS = {"int4": 4, "int8": 8, "fp8": 8}


class Footprint:
    """Made before a model is loaded. A host that runs out of memory kills without a word."""

    def __init__(
        self, args: EngineArgs, config: ModelConfig, form: WeightFormat, dtype: str, ops: Ops
    ) -> None:
        self._args = args
        self._free = ops.memory_usage().free
        self._is_quantized = form.kind is not None
        family = find_family(config, args)
        count = _num_weights(family.read_layout(config)) if family else 0
        bits = _QUANTIZED_BITS[form.kind] if form.kind else 8 * getattr(torch, dtype).itemsize
        self._least_bytes = count * bits // 8 // num_ranks(args)  # 0 if it is not known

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


def _num_weights(layout: Layout) -> int:
    """A lower bound: without the output head, which a model may share or not have."""
    columns = sum(_columns(layout, layer) for layer in layout.layers)
    return layout.hidden_size * (columns + layout.vocab_size)


def _columns(layout: Layout, layer: LayerLayout) -> int:
    """A layer's weights, divided by the hidden size."""
    attention, mixture = layer.attention, layer.mixture
    width = mixture.num_experts * mixture.intermediate_size if mixture else layout.intermediate_size
    heads = 2 * (attention.num_heads + attention.num_kv_heads)
    return heads * attention.head_dim + (3 if layout.activation.endswith("gate") else 2) * width
