"""Finds the implementation for a model's config, and refuses what none can run."""

from collections.abc import Callable
from typing import TypeAlias

from paceline.config import EngineArgs, ModelConfig
from paceline.exceptions import ConfigError
from paceline.models.checkpoint import Checkpoint
from paceline.models.decoder import Decoder
from paceline.models.families import FAMILIES
from paceline.models.formats import WeightFormat
from paceline.models.interface import Model
from paceline.models.loader import Loader
from paceline.platforms.ops import Ops

# Loads the model onto a device, given the weights' type and the most positions in a sequence.
ModelBuilder: TypeAlias = Callable[[Ops, Checkpoint, str, int], Model]

_RECURRENT_FIELDS = ("mamba_d_state", "state_size", "ssm_state_size", "lru_width", "rescale_every")
_RECURRENT_LAYERS = ("mamba", "linear_attention", "recurrent", "conv")


def find_model(config: ModelConfig, args: EngineArgs, weight_format: WeightFormat) -> ModelBuilder:
    """Reads no weights, so that a refusal comes before they are fetched."""
    _refuse_unsupported_layers(config)
    family = FAMILIES.get(config.model_type)
    if family and config.architectures and family.architecture not in config.architectures:
        family = None
    if family and args.model_impl != "transformers":
        layout = family.read_layout(config)
        return lambda ops, checkpoint, dtype, max_len: Decoder(
            layout, Loader(ops, checkpoint, weight_format), max_len
        )
    if args.model_impl == "paceline":
        names = ", ".join(family.architecture for family in FAMILIES.values())
        raise config.unsupported(f"With model_impl 'paceline', use one of these: {names}.")
    if weight_format.kind is not None:
        raise ConfigError(
            f"{args.model} runs through transformers, where quantization is not supported. "
            "Use its bfloat16, float16 or float32 weights."
        )
    from paceline.models.fallback import find_in_transformers

    return find_in_transformers(config, args)


def _refuse_unsupported_layers(config: ModelConfig) -> None:
    kinds = config.get("layer_types") or config.get("layers_block_type")
    kinds = kinds if isinstance(kinds, list) else []
    if config.get("kv_lora_rank"):
        raise config.unsupported("It uses latent attention (MLA). Choose a model without it.")
    is_recurrent = "mamba" in config.model_type or any(map(config.get, _RECURRENT_FIELDS))
    if is_recurrent or any(kind in _RECURRENT_LAYERS for kind in kinds):
        raise config.unsupported("It has recurrent layers. Choose a model with attention only.")
    if config.get("is_encoder_decoder"):
        raise config.unsupported("It is an encoder-decoder. Choose a decoder-only model.")
