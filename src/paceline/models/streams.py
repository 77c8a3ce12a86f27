"""`StreamsDecoder`: a `Decoder` whose blocks work on several residual streams."""

from collections.abc import Callable, Iterable

from paceline.models.decoder import Decoder, MtpParts, StreamsMtpParts
from paceline.models.layers import Block, Forward, Scope, Weight
from paceline.models.layers.streams import StreamMix, spread
from paceline.models.loading.checkpoint import Naming
from paceline.platforms.tensors import Batch, Tensor


class StreamsDecoder(Decoder):
    """Its hidden states are all the streams, which are merged only for the output head."""

    def __init__(
        self,
        at: Scope,
        blocks: Iterable[Block],
        count: int,
        merge: StreamMix,
        *,
        has_norm: bool = True,
        naming: Naming | None = None,
        mtp: Callable[[], MtpParts | StreamsMtpParts] | None = None,
    ) -> None:
        """Each of the `count` streams starts as the embedding. The final norm follows `merge`."""
        super().__init__(at, blocks, naming=naming, mtp=mtp)
        self.num_streams, self.stream_width = count, count * at.width
        self._ends += [merge] if isinstance(merge, Weight) else []
        self.merge = merge if at.shard.place.is_last_stage else None
        self.norm = self.norm if has_norm else None

    def drop_head(self) -> None:
        self.head = None

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.merge is not None
        return self.project(self.merge(hidden, self.begin()), self.norm)

    def normalized(self, hidden: Tensor) -> Tensor:
        assert self.merge is not None
        merged = self.merge(hidden, self.begin())
        return merged if self.norm is None else super().normalized(merged)

    def _inputs(self, batch: Batch, step: Forward) -> Tensor:
        x = super()._inputs(batch, step)
        return x if self.embedding is None else spread(x, self.num_streams, step)
