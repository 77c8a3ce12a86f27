"""DFlash and DSpark heads: a few Qwen3 layers that guess a block of tokens in one pass.

The layers never run on the context. Each one's keys and values there are projected straight from
the target's states. DSpark adds a Markov head, which corrects each draft by the token before it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from paceline.config import ModelConfig
from paceline.config.block_drafter import BlockSettings
from paceline.config.rope import SLIDING
from paceline.exceptions import ConfigError
from paceline.models.decoder import Decoder
from paceline.models.drafters.separate import SeparateHead, check_width
from paceline.models.layers import Attention, Linear, Mlp, Norm, Scope
from paceline.models.layers.vocabulary import Vocabulary
from paceline.models.loading.checkpoint import Checkpoint, Naming
from paceline.platforms.tensors import Batch, LayerCache, Tensor

# DSpark's confidence head only suggests a draft's length, which the pacer measures instead.
_NAMING = Naming(
    renames={r"^model\.": "", r"^midlayer\.": "layers.0."},
    foreign=("t2d", "verifier", "confidence_head"),
)


def check_fit(head: ModelConfig, settings: BlockSettings, target: ModelConfig) -> None:
    """Reads no weights."""
    check_width(head, "target_hidden_size", target)
    count, numbers = target.size("num_hidden_layers"), settings.tapped_layers
    if not all(0 <= number <= count for number in numbers):
        raise ConfigError(
            f"{head.files.model} reads the states after {numbers} layers, but "
            f"{target.files.model} has {count}. Use a head that was trained for this model."
        )
    if settings.mask_token >= target.vocab_size:
        raise head.bad_field("mask_token_id", settings.mask_token, f"below {target.vocab_size}")


class BlockHead(SeparateHead):
    def __init__(
        self,
        config: ModelConfig,
        settings: BlockSettings,
        target_config: ModelConfig,
        target: Decoder,
        stored: Checkpoint,
    ) -> None:
        # Of a target's two rotations, the speculators library trains every layer with this one.
        rope = config.section("rope_parameters")
        config = config.with_fields(rope_parameters=rope.get(SLIDING, rope.fields))
        self.settings, self.tapped_layers = settings, settings.tapped_layers
        self.reads_final_states = target_config.size("num_hidden_layers") in self.tapped_layers
        super().__init__(config, target_config, target, stored, _NAMING)

    def _declare(self, at: Scope, target_config: ModelConfig) -> None:
        settings = self.settings
        self.fc = self._fc(at, len(self.tapped_layers) * self.target_width)
        self.context_norm, self.final_norm = Norm(at / "hidden_norm"), Norm(at / "norm")
        self.attentions = [
            Attention(
                block / "self_attn",
                Norm(block / "input_layernorm"),
                head_norm=Norm,
                rotary="partial",
                window=settings.windows[block.index],
                causal=settings.are_causal[block.index],
            )
            for block in at.blocks()
        ]
        self.context_projections = [_without_queries(one) for one in self.attentions]
        self.mlps = [
            Mlp(block / "mlp", Norm(block / "post_attention_layernorm")) for block in at.blocks()
        ]
        if settings.markov_rank:
            markov = at.with_fields(hidden_size=settings.markov_rank) / "markov_head"
            self.markov_embedding = Vocabulary(markov / "markov_w1")
            self.markov_head = Vocabulary(markov / "markov_w2", self.num_draft_tokens)

    def fuse(self, states: Tensor) -> Tensor:
        step = self.begin()
        return self.context_norm(self.fc(states, step), step)

    def store_context(self, fused: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> None:
        step = self.begin(batch, caches)
        for attention, project in zip(self.attentions, self.context_projections, strict=True):
            attention.store(project(fused, step), step)

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.embedding is None and not self.settings.scales_embedding:
            assert self._target.embedding is not None
            return self._target.embedding.embed(token_ids, self._target.begin())
        return super().embed(token_ids)

    def forward(self, x: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
        """The states of embedded blocks. Their own keys and values go after the context's."""
        step = self.begin(batch, caches)
        for attention, mlp in zip(self.attentions, self.mlps, strict=True):
            x = mlp(attention(x, step), step)
        return x

    def follow(self, own_logits: Tensor, previous: Tensor) -> Tensor:
        """Logits over the target's vocabulary, given the tokens before. It needs a Markov head."""
        embedded = self.markov_embedding.embed(previous, self.begin())
        return self.spread(self._ops.add_logits(own_logits, embedded, self.markov_head.packed))


def _without_queries(attention: Attention) -> Linear:
    """A second copy of the rows for keys and values, so that the context pays for no others."""
    qkv, sizes = attention.qkv, [len(rows) for _, rows in attention.parts]
    rows = torch.arange(sum(sizes)) if qkv.order is None else qkv.order
    return replace(qkv, order=rows[sizes[0] :])
