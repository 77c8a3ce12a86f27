"""Finds the implementation for a model that embeds or scores."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from paceline.config import EngineArgs, ModelConfig
from paceline.config.pooling import Pooling
from paceline.exceptions import ConfigError
from paceline.models import FoundModel, found_natively
from paceline.models.decoder import Decoder
from paceline.models.encoder import Encoder
from paceline.models.families import FAMILIES
from paceline.models.interface import PoolingModel
from paceline.models.layers import Scope, Weight
from paceline.models.layers.vocabulary import Vocabulary
from paceline.models.loading.formats import choose_format
from paceline.models.loading.loader import Loader
from paceline.models.loading.shard import WHOLE, Shard
from paceline.platforms.tensors import Batch, LayerCache, Tensor
from paceline.text.auto import load_tokenizer


class _Classifier(Weight):
    """One matrix. It sees one vector a prompt, so the host runs it."""

    def __init__(self, name: str, num_labels: int, width: int) -> None:
        self.sources, self._shape = (name,), (num_labels, width)

    def load(self, loader: Loader) -> None:
        stored = loader.tensor(f"{self.sources[0]}.weight", *self._shape)
        self.packed = stored.to("cpu", torch.float32, copy=True).numpy()

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """One by one, so that a vector's result does not depend on its batch."""
        return np.stack([(self.packed * vector).sum(axis=1) for vector in vectors])


class _TokenClassifier(_Classifier):
    """Some rows of the output head. With one label and two tokens, it is their difference."""

    def __init__(self, head: Vocabulary, token_ids: list[int], num_labels: int) -> None:
        self.sources, self._head, self._token_ids = head.sources, head, token_ids
        self._subtracts = num_labels < len(token_ids)

    def load(self, loader: Loader) -> None:
        rows = self._head.read_rows(loader, self._token_ids).numpy()
        self.packed = np.diff(rows, axis=0) if self._subtracts else rows


def _classifier(
    decoder: Decoder, config: ModelConfig, args: EngineArgs, pooling: Pooling
) -> _Classifier | None:
    if not pooling.label_tokens:
        name = decoder.naming.declared_module("score")
        shape = len(pooling.labels), config.size("hidden_size")
        return _Classifier(name, *shape) if pooling.labels else None
    vocabulary, tokens = load_tokenizer(args, config.files).get_vocab(), list(pooling.label_tokens)
    if not all(vocabulary.get(token, config.vocab_size) < config.vocab_size for token in tokens):
        raise config.bad_field("classifier_from_token", tokens, "tokens in the vocabulary")
    assert decoder.head is not None
    return _TokenClassifier(decoder.head, [vocabulary[t] for t in tokens], len(pooling.labels))


class PooledDecoder:
    """A decoder without its output head, and perhaps with a classifier."""

    def __init__(self, decoder: Decoder, classifier: _Classifier | None) -> None:
        decoder.drop_head()
        self.head = decoder.classifier = classifier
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
        encoder = Encoder(Scope(config), len(pooling.labels))
        return found_natively(encoder, encoder, weight_format)
    if (family := FAMILIES.get(config.model_type)) is None:
        raise config.unsupported(
            "For pooling, choose a BERT, RoBERTa or XLM-RoBERTa, or a built-in family's decoder."
        )
    stems = {name.partition("For")[0].removesuffix("LMHeadModel") for name in family.architectures}
    kinds = ["Model", "ForSequenceClassification"] if pooling.labels else ["Model"]
    known = family.architectures | set(map("".join, product(stems, ("", "Text"), kinds)))
    is_changed = "AutoModel" in config.section("auto_map").fields or not config.get("is_causal", 1)
    if is_changed or not known.issuperset(config.architectures):
        raise config.unsupported("Its attention may not be causal. Choose a plain decoder.")
    decoder = family.declare(Scope(config, replace(shard, is_quantized=bool(weight_format.kinds))))
    pooled = PooledDecoder(decoder, _classifier(decoder, config, args, pooling))
    return found_natively(pooled, decoder, weight_format)
