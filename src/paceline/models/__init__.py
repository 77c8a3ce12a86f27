"""Finds the implementation for a model's config, and refuses what none can run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from paceline import plugins
from paceline.config import EngineArgs, ModelConfig
from paceline.exceptions import ConfigError
from paceline.models.families import FAMILIES, Family
from paceline.models.interface import Model
from paceline.models.layers import Scope
from paceline.models.loading.checkpoint import Checkpoint
from paceline.models.loading.formats import WeightFormat, choose_format
from paceline.models.loading.loader import Loader
from paceline.models.loading.shard import WHOLE, Shard
from paceline.models.network import Network
from paceline.platforms.ops import Ops

_Loaded = TypeVar("_Loaded")
# Loads the model onto a device, given the weights' type and the most positions in a sequence.
ModelBuilder: TypeAlias = Callable[[Ops, Checkpoint, str, int], Model]

_RECURRENT_FIELDS = ("mamba_d_state", "state_size", "ssm_state_size", "lru_width", "rescale_every")
_RECURRENT_LAYERS = ("mamba", "linear_attention", "recurrent", "conv")


@dataclass(frozen=True)
class FoundModel(Generic[_Loaded]):
    """A model whose weights have not been fetched, so that any refusal can come first."""

    weight_format: WeightFormat
    network: Network | None  # this rank's layers, or None if transformers runs the model
    load: Callable[[Ops, Checkpoint, str, int], _Loaded]  # see `ModelBuilder`


def find_model(config: ModelConfig, args: EngineArgs, shard: Shard = WHOLE) -> FoundModel[Model]:
    if family := _find_family(config, args):
        weight_format = choose_format(config, args)
        is_quantized = bool(weight_format.kinds)
        shard = replace(shard, is_quantized=is_quantized)
        decoder = family.declare(Scope(config, shard))
        if shard.place.num_replicas > 1:  # each replica drafts by itself, as often as it needs
            decoder.declare_mtp = family.declare(Scope(config, shard.alone())).declare_mtp
        return found_natively(decoder, decoder, weight_format)
    if config.files.gguf is not None:
        raise ConfigError(f"{args.model} is in GGUF, which cannot run through transformers.")
    if args.load_format == "sharded_state":
        raise ConfigError(f"{args.model} runs through transformers, which has no sharded_state.")
    _refuse_unsupported_layers(config)
    weight_format = choose_format(config, args)
    if args.model_impl == "paceline":
        names = ", ".join(family.architecture for family in FAMILIES.values())
        raise config.unsupported(f"With model_impl 'paceline', use one of these: {names}.")
    if weight_format.kinds:
        raise ConfigError(
            f"{args.model} runs through transformers, where quantization is not supported. "
            "Use its bfloat16, float16 or float32 weights."
        )
    from paceline.models.fallback.model import find_in_transformers

    return FoundModel(weight_format, None, find_in_transformers(config, args))


def found_natively(
    model: _Loaded, network: Network, weight_format: WeightFormat
) -> FoundModel[_Loaded]:
    """`model` is ready to run once `network` has loaded."""
    weight_format = replace(weight_format, naming=network.naming)
    # Not a closure: the traceback of a failed load would keep that, and so the weights, alive.
    return FoundModel(weight_format, network, partial(_load, model, network, weight_format))


def _load(
    model: _Loaded,
    network: Network,
    weight_format: WeightFormat,
    ops: Ops,
    checkpoint: Checkpoint,
    dtype: str,
    max_len: int,
) -> _Loaded:
    network.load(Loader(ops, checkpoint, weight_format, max_len))
    return model


def _find_family(config: ModelConfig, args: EngineArgs) -> Family | None:
    """The built-in family, or else a plugin's, that runs this model on paceline's own ops."""
    if args.model_impl == "transformers":
        return None
    family = FAMILIES.get(config.model_type) or _plugin_family(config.model_type)
    if family and config.architectures and family.architectures.isdisjoint(config.architectures):
        return None
    return family


def _plugin_family(model_type: str) -> Family | None:
    entry = plugins.find_plugins(plugins.MODELS).get(model_type)
    if entry is None:
        return None
    family = plugins.load_plugin(entry)
    if not isinstance(family, Family):
        raise ConfigError(f"The plugin {entry.name!r} ({entry.value}) must be a Family.")
    return family


def _refuse_unsupported_layers(config: ModelConfig) -> None:
    kinds = config.get("layer_types") or config.get("layers_block_type")
    kinds = kinds if isinstance(kinds, list) else []
    if config.get("kv_lora_rank"):
        raise config.unsupported("It has latent attention, which only built-in families can run.")
    is_recurrent = "mamba" in config.model_type or any(map(config.get, _RECURRENT_FIELDS))
    if is_recurrent or any(kind in _RECURRENT_LAYERS for kind in kinds):
        raise config.unsupported("It has recurrent layers, which only built-in families can run.")
    if config.get("is_encoder_decoder"):
        raise config.unsupported("It is an encoder-decoder. Choose Whisper or a plain decoder.")
