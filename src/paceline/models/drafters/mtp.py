"""The multi-token prediction head inside a checkpoint: one more block of the family's own kind.

It uses the target's embedding and output head, and ranks split it as they do the target.
"""

from collections.abc import Sequence

from paceline.exceptions import ModelLoadError
from paceline.models.decoder import Decoder, MtpParts, StreamsMtpParts
from paceline.models.drafters.base import ChainHead, halves
from paceline.models.layers import Attention, LatentAttention, Linear, Norm, Scope
from paceline.models.layers.vocabulary import Vocabulary
from paceline.models.layers.weights import unsplit
from paceline.models.loading.loader import Loader
from paceline.ops.streams import add_to_streams
from paceline.platforms.tensors import Batch, LayerCache, Tensor


class MtpHead(ChainHead):
    state_join: Linear

    def __init__(self, target: Decoder, at: Scope) -> None:
        super().__init__(at.named("model"), target.naming)
        self._target, self._model = target, at.config.files.model
        self.target_width = target.stream_width
        # Reading the output head is most of a draft's cost, and its rounding changes no output.
        self.head: Vocabulary | None = None

    def load(self, loader: Loader) -> None:
        checkpoint, [join] = loader.checkpoint, self.state_join.sources
        checkpoint.use_names(self.naming)
        if not loader.has_module(join) and f"{join}.weight" not in checkpoint:
            raise ModelLoadError(
                f"{self._model} has no MTP head, though its config.json lists one. Fine-tuning "
                "and quantizing often leave it out. Use another method of speculation."
            )
        if self.head is None and (kind := loader.ops.drafting_kind) and self._target.head:
            self.head = self._target.head.rounded_copy(kind)
        super().load(loader)

    def logits(self, state: Tensor) -> Tensor:
        return self._target.project(*self._head_input(state), self.head)

    def _head_input(self, state: Tensor) -> tuple[Tensor, Norm | None]:
        """What the output head reads, and the norm before it."""
        return state, None

    def _held_elsewhere(self) -> list[str]:
        return ["model", "lm_head"]  # the target has read the rest, and warned of what it left


class _OneStreamHead(MtpHead):
    def __init__(self, target: Decoder, parts: MtpParts) -> None:
        super().__init__(target, at := parts.join)
        self.width = width = at.width
        self.embedding_norm, self.state_norm = parts.embedding_norm, parts.state_norm
        self.embedding_join, self.state_join = halves(unsplit(at, width, width))
        attention, *self.rest = parts.block.layers
        assert isinstance(attention, Attention | LatentAttention)
        self.attention, self.final_norm = attention, parts.final_norm

    def fuse(self, states: Tensor) -> Tensor:
        return self._target.normalized(states)

    def attend(
        self, token_ids: Tensor, state: Tensor, batch: Batch, caches: Sequence[LayerCache]
    ) -> tuple[Tensor, Tensor]:
        step = self.begin(batch, caches)
        x = self.embedding_join(self._target.embed(token_ids), step, self.embedding_norm)
        x = self.state_join(state, step, self.state_norm, residual=x)
        return x, self.attention.mix(x, step)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        step = self.begin()
        x = self.attention.output.add_to(x, attended, step, self.attention.output_norm)
        for layer in self.rest:
            x = layer(x, step)
        return self.final_norm(x, step)


class _StreamsHead(MtpHead):
    """Its states are all of its streams, as the target's are. The embedding is added to each."""

    def __init__(self, target: Decoder, parts: StreamsMtpParts) -> None:
        super().__init__(target, parts.state_join)
        self.width, width = self.target_width, parts.state_join.width
        self.embedding_norm, self.state_norm = parts.embedding_norm, parts.state_norm
        self.embedding_join = unsplit(parts.embedding_join, width, width)
        self.state_join = unsplit(parts.state_join, width, width)
        self.attention, *self.rest = parts.block.layers
        self.merge, self.final_norm = parts.merge, parts.final_norm

    def fuse(self, states: Tensor) -> Tensor:
        return states

    def attend(
        self, token_ids: Tensor, state: Tensor, batch: Batch, caches: Sequence[LayerCache]
    ) -> tuple[Tensor, Tensor]:
        step, ops, tokens = self.begin(batch, caches), self._ops, batch.shape.num_tokens
        embedded = self.embedding_join(self._target.embed(token_ids), step, self.embedding_norm)

        def in_rows_of(width: int, x: Tensor) -> Tensor:
            return ops.reshaped(x, tokens * self.width // width, width)

        state = self.state_norm(in_rows_of(self.state_norm.width, state), step)
        x = in_rows_of(self.width, self.state_join(in_rows_of(self.state_join.inputs, state), step))
        x = self.attention(add_to_streams(ops, x, embedded, None), step)
        return x, x

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """`attend` has gone on to add its result to the streams."""
        step = self.begin()
        for layer in self.rest:
            x = layer(x, step)
        return x

    def _head_input(self, state: Tensor) -> tuple[Tensor, Norm | None]:
        return self.merge(state, self.begin()), self.final_norm


def declare_head(target: Decoder, parts: MtpParts | StreamsMtpParts) -> MtpHead:
    if isinstance(parts, MtpParts):
        return _OneStreamHead(target, parts)
    return _StreamsHead(target, parts)
