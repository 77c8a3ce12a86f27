"""The multi-token prediction head inside a checkpoint: one more block of the family's own kind.

It uses the target's embedding and output head, and ranks split it as they do the target.
"""

from collections.abc import Sequence

from paceline.exceptions import ModelLoadError
from paceline.models.decoder import Decoder, MtpParts
from paceline.models.drafters.base import ChainHead, halves
from paceline.models.layers import Attention, LatentAttention
from paceline.models.layers.weights import unsplit
from paceline.models.loading.loader import Loader
from paceline.platforms.tensors import Batch, LayerCache, Tensor


class MtpHead(ChainHead):
    def __init__(self, target: Decoder, parts: MtpParts) -> None:
        at = parts.join
        super().__init__(at.named("model"), target.naming)
        self._target, self._model = target, at.config.files.model
        self.width = self.target_width = width = at.width
        self.embedding_norm, self.state_norm = parts.embedding_norm, parts.state_norm
        self.embedding_join, self.state_join = halves(unsplit(at, width, width))
        attention, *self.rest = parts.block.layers
        assert isinstance(attention, Attention | LatentAttention)
        self.attention, self.final_norm = attention, parts.final_norm

    def load(self, loader: Loader) -> None:
        checkpoint, [join] = loader.checkpoint, self.state_join.sources
        checkpoint.use_names(self.naming)
        if not loader.has_module(join) and f"{join}.weight" not in checkpoint:
            raise ModelLoadError(
                f"{self._model} has no MTP head, though its config.json lists one. Fine-tuning "
                "and quantizing often leave it out. Use another method of speculation."
            )
        super().load(loader)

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

    def logits(self, state: Tensor) -> Tensor:
        return self._target.project(state, None)

    def _held_elsewhere(self) -> list[str]:
        return ["model", "lm_head"]  # the target has read the rest, and warned of what it left
