"""Gemma 4's assistants: a few narrow blocks that have only queries, and read the target's cache.

All of a sequence's drafts attend from the same position, that of its latest token, over the
positions before it. Only the state and the token that go in change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from paceline.config import ModelConfig
from paceline.exceptions import ConfigError
from paceline.models.decoder import Decoder
from paceline.models.drafters.base import Head, halves
from paceline.models.families import gemma4
from paceline.models.layers import Attention, KvCache, Norm, Scope
from paceline.models.layers.attention import head_sizes
from paceline.models.layers.rotary import RotaryTable
from paceline.models.layers.vocabulary import Vocabulary
from paceline.models.layers.weights import unsplit
from paceline.models.loading.checkpoint import HEAD, Naming
from paceline.platforms.tensors import Batch, LayerCache, Tensor

# A published assistant may list clusters of tokens, to score only the likely ones. All are scored
# here, which can only make its drafts better.
_NAMING = Naming(foreign=("masked_embedding.", "embed_tokens."))


class Assistant(Head):
    """Ranks split it as they do the target, whose heads of keys and values it must match."""

    def __init__(self, config: ModelConfig, target_config: ModelConfig, target: Decoder) -> None:
        at, width = Scope(config, target.shard), target_config.size("hidden_size")
        super().__init__(at, _NAMING)
        made_for = config.size("backbone_hidden_size", 1536)
        if not target_config.model_type.startswith("gemma4") or made_for != width:
            raise ConfigError(
                f"{config.files.model} assists a Gemma 4 with a hidden size of {made_for}, but "
                f"{target_config.files.model} is a {target_config.model_type} with {width}. "
                "Use the assistant that was trained for this model."
            )
        if config.vocab_size != target_config.vocab_size:
            expected = f"the target's, {target_config.vocab_size}"
            raise config.bad_field("vocab_size", config.vocab_size, expected)
        self._target, self.width, self.target_width = target, width, width
        self.embedding_join, self.state_join = halves(
            unsplit(at / "pre_projection", at.width, width)
        )
        self.blocks = gemma4.assistant_blocks(at, partial(_Reader, target))
        self.final_norm = Norm(at / "norm")
        self.head = Vocabulary(at.named(HEAD), tied_to=(at / "embed_tokens").name)
        self.widen = unsplit(at / "post_projection", width, at.width)
        caches = target.find(KvCache)
        self._sources = [caches.index(one.source_cache) for one in self.find(_Reader)]

    def fuse(self, states: Tensor) -> Tensor:
        return self._target.normalized(states)

    def forward(
        self, token_ids: Tensor, state: Tensor, batch: Batch, target_caches: Sequence[LayerCache]
    ) -> tuple[Tensor, Tensor]:
        """What `logits` reads, and the next state. `batch` is of the last cached tokens."""
        step = self.begin(batch, [target_caches[index] for index in self._sources])
        x = self.embedding_join(self._target.embed(token_ids), step)
        x = self.state_join(state, step, residual=x)
        for block in self.blocks:
            x = block(x, step)
        return x, self.widen(x, step, self.final_norm)

    def logits(self, state: Tensor) -> Tensor:
        return self.head.logits(state, self.begin(), self.final_norm)


class _Reader(Attention):
    """Queries over the cache of the target's last layer of the same type."""

    def __init__(self, target: Decoder, at: Scope, norm: Norm, **settings: Any) -> None:
        is_full = settings["window"] is None
        alike = [one for one in target.find(Attention) if (not one.cache.spec.window) == is_full]
        _, count, dim = head_sizes(at)
        cached = (alike[-1].cache.spec.head_dim, alike[-1].parts[1][0]) if alike else None
        if cached != (dim, count * dim):
            raise ConfigError(
                f"Layer {at.index} of {at.config.files.model} reads {count} heads of {dim}, "
                "which the target does not cache for such a layer. "
                "Use the assistant that was trained for this model."
            )
        settings["source"] = alike[-1]
        super().__init__(at, norm, **settings)
        self._source_cache = self.cache
        self.cache = KvCache(replace(self.cache.spec, num_heads=len(self.heads.queries)))
        assert isinstance(self.rotary, RotaryTable)
        self.rotary.rotary = replace(self.rotary.rotary, first_position=1)

    @property
    def source_cache(self) -> KvCache:
        return self._source_cache

    def _parts(self) -> Iterator[object]:
        """The cache's scales are the target's, and it has loaded them."""
        return (part for part in super()._parts() if part is not self.cache_scales)
