"""Finds the implementation for a model that embeds or scores."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from paceline.config import EngineArgs, ModelConfig
from paceline.config.pooling import Pooling
from paceline.exceptions import ConfigError
from paceline.models.decoder import Decoder
from paceline.models.encoder import Encoder, read_encoder_layout
from paceline.models.families import FAMILIES
from paceline.models.interface import PoolingModel
from paceline.models.layout import Layout
from paceline.models.loader import Loader
from paceline.platforms.tensors import Batch, LayerCache, Tensor


class PooledDecoder:
    """A decoder without its output head."""

    head = None

    def __init__(self, layout: Layout, loader: Loader, max_len: int) -> None:
        # A tied head is never read, so the checkpoint need not have one.
        self._decoder = Decoder(replace(layout, tied_head=True, logit_scale=1.0), loader, max_len)
        self.attention_specs = self._decoder.attention_specs

    def states(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        keep: Tensor | None,
        token_types: np.ndarray,
    ) -> Tensor:
        return self._decoder.normalized(self._decoder.forward(batch, caches, keep))


def find_pooling_model(
    config: ModelConfig, args: EngineArgs, pooling: Pooling
) -> Callable[[Loader, int], PoolingModel]:
    """The result loads the model, given the most positions in a sequence."""
    if args.model_impl == "transformers":
        raise ConfigError("Pooling models do not run through transformers. Leave model_impl out.")
    if pooling.is_encoder:
        encoder = read_encoder_layout(config, has_head=pooling.task == "score")
        return lambda loader, max_len: Encoder(encoder, loader)
    if (family := FAMILIES.get(config.model_type)) is None:
        raise config.unsupported(
            "For pooling, choose a BERT, RoBERTa or XLM-RoBERTa, or a built-in family's decoder."
        )
    stem = family.architecture.partition("For")[0].removesuffix("LMHeadModel")
    known = {family.architecture, f"{stem}Model", f"{stem}TextModel"}
    is_changed = "AutoModel" in config.section("auto_map").fields or not config.get("is_causal", 1)
    if is_changed or not known.issuperset(config.architectures):
        raise config.unsupported("Its attention may not be causal. Choose a plain decoder.")
    layout = family.read_layout(config)
    return lambda loader, max_len: PooledDecoder(layout, loader, max_len)
