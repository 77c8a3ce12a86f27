"""`Decoder`: an embedding, a family's blocks, a norm and an output head.

A pipeline stage holds a run of the blocks. Only the first has the embedding, and only the last
has the norm and the head.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from paceline.models.layers import (
    Block,
    Experts,
    Forward,
    KvCache,
    Linear,
    Norm,
    Scope,
    Table,
    Weight,
)
from paceline.models.layers.base import StateCache
from paceline.models.layers.streams import StreamMix
from paceline.models.layers.vocabulary import Vocabulary
from paceline.models.loading.checkpoint import HEAD, Naming
from paceline.models.loading.loader import Loader
from paceline.models.network import Network
from paceline.ops.media import mix_rows
from paceline.platforms.tensors import Batch, LayerCache, Tensor

if TYPE_CHECKING:
    from paceline.models.layers.vision import AxialRotary
    from paceline.models.towers.base import MediaInputs, Tower


class MtpParts(NamedTuple):
    """A checkpoint's own multi-token prediction head. See `drafters/mtp.py`."""

    embedding_norm: Norm
    state_norm: Norm
    join: Scope  # the projection of those two results, side by side
    block: Block  # which starts with its only attention
    final_norm: Norm


class StreamsMtpParts(NamedTuple):
    """An MTP head that has streams too."""

    embedding_norm: Norm
    state_norm: Norm  # of each stream alone, or of all together
    embedding_join: Scope
    state_join: Scope  # the same projection for each stream
    block: Block  # which starts with its only attention
    merge: StreamMix
    final_norm: Norm | None


class Decoder(Network):
    is_recordable = True

    def __init__(
        self,
        at: Scope,
        blocks: Iterable[Block],
        *,
        norm: Norm | None = None,
        embedding: str = "embed_tokens",
        embedding_scale: float = 1.0,
        positions: Table | None = None,
        logit_scale: float = 1.0,
        logit_softcap: float | None = None,
        naming: Naming | None = None,
        mtp: Callable[[], MtpParts | StreamsMtpParts] | None = None,
        stage_starts: Sequence[int] | None = None,
    ) -> None:
        """`blocks` are those of all stages. `norm` is the final one, by default Llama's.

        `mtp` declares the MTP head, if the config lists one. Only speculation calls it. A pipeline
        stage can begin at any block, or only at one of `stage_starts`, of which the first is 0.
        """
        super().__init__(at, naming or Naming())
        config, place = at.config, at.shard.place
        if not config.get("is_causal", True):
            raise config.bad_field("is_causal", False, "true: a decoder's attention is causal")
        self.stream_width = at.width  # of the hidden states, which stages pass on
        self._blocks, self.declare_mtp = list(blocks), mtp
        self._numbers = at.shard.layers(len(self._blocks), stage_starts)
        self._last_block_mixes = any(map(self._blocks[-1].find, (KvCache, StateCache)))
        self._embedding_scale, self._logit_softcap = embedding_scale, logit_softcap

        is_tied = bool(config.get("tie_word_embeddings"))
        tokens = Vocabulary(at / embedding, tied_to=HEAD if is_tied else "")
        head = Vocabulary(at.named(HEAD), tied_to=tokens.sources[0] if is_tied else "")
        if is_tied and place.num_stages == 1:
            head.share_with(tokens)
        if not is_tied and any(block.find(Experts) for block in self._blocks):
            # Random layers add much the same to every token, and all would choose the same experts.
            tokens.dummy_gain = 1024
        norm = norm or Norm(at / "norm")
        norm.scale = logit_scale
        self._ends: list[Weight] = [tokens, norm, head, *filter(None, [positions])]

        self.embedding = tokens if place.stage == 0 else None
        self.positions = positions if place.stage == 0 else None
        self.blocks = [self._blocks[number] for number in self._numbers]
        self.norm = norm if place.is_last_stage else None
        self.head = head if place.is_last_stage else None
        # By a block's number, what is shown the stream that enters it. An EAGLE-3 head sets these.
        self.taps: dict[int, Callable[[Tensor], None]] = {}
        self._input_rows: Tensor | None = None
        self.classifier: Weight | None = None  # a pooling model's, in place of the head
        self.tower: Tower | None = None
        self.text_rotary: AxialRotary | None = None

    def attach(self, tower: "Tower") -> None:
        """Call it before loading. Only the first pipeline stage holds the tower's weights."""
        self.tower = tower if self.embedding is not None else None
        self.text_rotary = tower.text_rotary()
        for linear in tower.find(Linear):  # it is small, and every image would pay for its errors
            linear.is_rounded, linear.is_in_encoder = False, True

    def all_blocks(self) -> list[Block]:
        """Those of other pipeline stages too, which are never loaded."""
        return self._blocks

    def drop_head(self) -> None:
        """For pooling, which reads the final norm's result. The checkpoint needs no head then."""
        assert self.norm is not None
        self.head, self.norm.scale = None, 1.0

    def load(self, loader: Loader) -> None:
        super().load(loader)
        if self.embedding is None and self._input_rows is None:
            count = self._ops.stage_inputs.shape[0]
            self._input_rows = self._ops.upload(np.arange(count, dtype=np.int32))

    def forward(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        keep: Tensor | None,
        adapter_slots: Tensor | None = None,
    ) -> Tensor:
        """A pipeline stage before the last gives every row, whatever `keep` says."""
        step = self.begin(batch, caches)
        step.adapter_slots = adapter_slots
        planes = () if batch.media is None else self._read_media(batch, batch.media, step)
        x, is_split = self._inputs(batch, step), self.shard.place.num_ranks > 1
        for number, block in zip(self._numbers, self.blocks, strict=True):
            if number < len(planes):
                rows = planes[number], step.placeholders, batch.media.sources, None
                x = mix_rows(step.ops, x, *rows, adds=number > 0)
            if number in self.taps:
                self.taps[number](x)
            if is_last := block is self._blocks[-1]:
                step.keep = keep
                if not self._last_block_mixes:
                    [x] = step.trim(x)
            # The last block drops rows, and ranks must all meet in the same collectives.
            x = block(x, step) if is_last or is_split else step.ops.run_block(block, x, step)
        return x

    def embed(self, token_ids: Tensor) -> Tensor:
        """Without learned positions."""
        assert self.embedding is not None
        return self.embedding.embed(token_ids, self.begin(), self._embedding_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.project(hidden, self.norm)

    def project(self, hidden: Tensor, norm: Norm | None, head: Vocabulary | None = None) -> Tensor:
        """The output head, or a copy of it, behind any norm."""
        assert self.head is not None
        return (head or self.head).logits(hidden, self.begin(), norm, self._logit_softcap)

    def normalized(self, hidden: Tensor) -> Tensor:
        """What the output head reads."""
        assert self.norm is not None
        return self.norm(hidden, self.begin())

    def _read_media(self, batch: Batch, media: "MediaInputs", step: Forward) -> Sequence[Tensor]:
        """It comes before `_inputs`, so on a GPU the angles are complete when layers start."""
        if self.text_rotary is not None:
            step.angles = self.text_rotary.angles(step, media.offsets, batch.positions)
        step.sees_ahead, step.placeholders = media.sees_ahead, media.placeholders
        return media.planes

    def _inputs(self, batch: Batch, step: Forward) -> Tensor:
        ops = self._ops
        if self.embedding is None:
            # The stage before has sent them. On a GPU, `take` also keeps later kernels from
            # starting before the step's plans are complete, as `embed` does on the first stage.
            rows = ops.first_rows(self._input_rows, batch.shape.num_tokens)
            return ops.take(ops.stage_inputs, rows)
        x = self.embed(batch.token_ids)
        return x if self.positions is None else self.positions.add_to(x, batch.positions, step)

    def _held_elsewhere(self) -> list[str]:
        own = set(self.find(Weight))
        weights = [*self._ends, *(one for block in self._blocks for one in block.find(Weight))]
        return [name for weight in weights if weight not in own for name in weight.sources]
