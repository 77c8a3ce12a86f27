"""Finds the implementation for a model that embeds or scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paceline.config import EngineArgs, ModelConfig
from paceline.config.pooling import Pooling
from paceline.exceptions import ConfigError
from paceline.models import FoundModel, found_natively
from paceline.models.decoder import Decoder
from paceline.models.encoder import Encoder
from paceline.models.families import FAMILIES
from paceline.models.interface import PoolingModel
from paceline.models.layers import Scope
from paceline.models.loading.formats import choose_format
from paceline.models.loading.shard import WHOLE, Shard
from paceline.platforms.tensors import Batch, LayerCache, Tensor


class PooledDecoder:
    """A decoder without its output head."""

    head = None

    def __init__(self, decoder: Decoder) -> None:
        decoder.drop_head()
        self._decoder, self.attention_specs = decoder, decoder.attention_specs

    def states(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        keep: Tensor | None,
        token_types: np.ndarray,
    ) -> Tensor:
        return self._decoder.normalized(self._decoder.forward(batch, caches, keep))


def find_pooling_model(
    config: ModelConfig, args: EngineArgs, pooling: Pooling, shard: Shard = WHOLE
) -> FoundModel[PoolingModel]:
    weight_format = choose_format(config, args)
    if args.model_impl == "transformers":
        raise ConfigError("Pooling models do not run through transformers. Leave model_impl out.")
    if pooling.is_encoder:
        encoder = Encoder(Scope(config), has_head=pooling.task == "score")
        return found_natively(encoder, encoder, weight_format)
    if (family := FAMILIES.get(config.model_type)) is None:
        raise config.unsupported(
            "For pooling, choose a BERT, RoBERTa or XLM-RoBERTa, or a built-in family's decoder."
        )
    stem = family.architecture.partition("For")[0].removesuffix("LMHeadModel")
    known = {family.architecture, f"{stem}Model", f"{stem}TextModel"}
    is_changed = "AutoModel" in config.section("auto_map").fields or not config.get("is_causal", 1)
    if is_changed or not known.issuperset(config.architectures):
        raise config.unsupported("Its attention may not be causal. Choose a plain decoder.")
    decoder = family.declare(Scope(config, replace(shard, is_quantized=bool(weight_format.kinds))))
    return found_natively(PooledDecoder(decoder), decoder, weight_format)
