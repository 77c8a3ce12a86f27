"""What the heads that come in a checkpoint of their own have in common.

Such a head's config does not say which tensors it has, so it is declared with its checkpoint at
hand. Every rank holds all of it.
"""

from abc import abstractmethod

import numpy as np
import torch

from paceline.config import ModelConfig
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.models.decoder import Decoder
from paceline.models.drafters.base import Head
from paceline.models.layers import Linear, Norm, Scope, Weight
from paceline.models.layers.vocabulary import Vocabulary
from paceline.models.layers.weights import unsplit
from paceline.models.loading.checkpoint import HEAD, Checkpoint, Naming
from paceline.models.loading.loader import Loader
from paceline.platforms.tensors import Tensor


def check_width(head: ModelConfig, field: str, target: ModelConfig) -> None:
    """`field` has the width of the states that the head reads, unless that is its own."""
    size, wanted = head.size(field, head.get("hidden_size")), target.size("hidden_size")
    if size != wanted:
        raise ConfigError(
            f"{head.files.model} was made for a hidden size of {size}, but {target.files.model} "
            f"has {wanted}. Use a head that was trained for this model."
        )


class SeparateHead(Head):
    final_norm: Norm | None

    def __init__(
        self,
        config: ModelConfig,
        target_config: ModelConfig,
        target: Decoder,
        stored: Checkpoint,
        naming: Naming,
    ) -> None:
        at = Scope(config.with_defaults(vocab_size=target_config.vocab_size))
        super().__init__(at, naming)
        stored.use_names(self.naming)
        self._target, self._checkpoint = target, stored
        self.width, self.target_width = at.width, target_config.size("hidden_size")

        # Where these two are None, the target's serve.
        tokens, head, whole = at / "embed_tokens", at.named(HEAD), at.config.vocab_size
        self.embedding = None if self._borrows(tokens) else Vocabulary(tokens)
        self.num_draft_tokens = size = config.size("draft_vocab_size", whole)
        if size > whole:
            raise config.bad_field("draft_vocab_size", size, f"at most the target's {whole}")
        self.head = None if size == whole and self._borrows(head) else Vocabulary(head, size)
        self.draft_tokens = _DraftTokens(at / "d2t", size, whole)
        self._declare(at, target_config)
        del self._checkpoint

    @abstractmethod
    def _declare(self, at: Scope, target_config: ModelConfig) -> None:
        """Add the weights between the embedding and the output head."""

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.embedding is None:
            return self._target.embed(token_ids)
        return self.embedding.embed(token_ids, self.begin())

    def logits(self, state: Tensor) -> Tensor:
        return self.spread(self.own_logits(state))

    def own_logits(self, state: Tensor) -> Tensor:
        """Over the head's vocabulary, which may be a part of the target's."""
        if self.head is None:
            return self._target.project(state, self.final_norm)
        return self.head.logits(state, self.begin(), self.final_norm)

    def spread(self, own_logits: Tensor) -> Tensor:
        sources = self.draft_tokens.packed
        return own_logits if sources is None else self._ops.spread_logits(own_logits, sources)

    def _fc(self, at: Scope, inputs: int) -> Linear:
        return unsplit(at / "fc", self.width, inputs, self._has(at / "fc", "bias"))

    def _has(self, at: Scope, tensor: str = "weight") -> bool:
        """False with dummy weights, which so give the plainest head."""
        return self._checkpoint.shape_of(f"{at.name}.{tensor}") is not None

    def _borrows(self, at: Scope) -> bool:
        """Whether the target's matrix stands in for one that is not stored."""
        if self.width != self.target_width and f"{at.name}.weight" not in self._checkpoint:
            raise ConfigError(
                f"{at.config.files.model} has no {at.name.removeprefix('model.')} and a hidden "
                f"size of {self.width}, but the target's has {self.target_width}. "
                "Use a head that was trained for this model."
            )
        return self.width == self.target_width and not self._has(at)


class _DraftTokens(Weight):
    """The `sources` of `Ops.spread_logits`, for a head with a vocabulary of its own; else None."""

    def __init__(self, at: Scope, size: int, whole: int) -> None:
        self.sources, self._model = (at.name,), at.config.files.model
        self._count, self._whole = size, whole

    def load(self, loader: Loader) -> None:
        [name], checkpoint, count = self.sources, loader.checkpoint, self._count
        is_stored = checkpoint.shape_of(name) is not None
        if count == self._whole and not is_stored:
            return
        ids = np.arange(count)
        if is_stored or name not in checkpoint:  # random weights need no real map
            ids += checkpoint.read(name, (count,), torch.device("cpu"), ("I64", "I32")).numpy()
        if ids.min() < 0 or ids.max() >= self._whole:
            raise ModelLoadError(
                f"d2t in {self._model} maps to ids from {ids.min()} to {ids.max()}, but the "
                f"vocabulary has {self._whole}. Use a head that was trained for this model."
            )
        sources = np.full(self._whole, -1, np.int32)
        sources[ids] = np.arange(count)
        self._keep(loader.ops, loader.ops.upload(sources))
