"""What a worker needs of a model."""

from collections.abc import Sequence
from typing import Protocol

from paceline.platforms.tensors import AttentionSpec, Batch, LayerCache, Tensor


class Model(Protocol):
    attention_specs: list[AttentionSpec]  # one for each cache
    is_recordable: bool  # whether a step is all `Ops` calls, so that a graph can hold it

    def forward(self, batch: Batch, caches: Sequence[LayerCache], keep: Tensor | None) -> Tensor:
        """The hidden states [T, hidden] after the last layer, or only their rows `keep`."""

    def logits(self, hidden: Tensor) -> Tensor: ...
