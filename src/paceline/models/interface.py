"""What a worker needs of a model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from paceline.platforms.tensors import AttentionSpec, Batch, LayerCache, Tensor


class Model(Protocol):
    is_recordable: bool  # whether a step is all `Ops` calls, so that a graph can hold it

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        """One for each cache."""

    def forward(self, batch: Batch, caches: Sequence[LayerCache], keep: Tensor | None) -> Tensor:
        """The hidden states [T, hidden] after the last layer, or only their rows `keep`."""

    def logits(self, hidden: Tensor) -> Tensor: ...


class PoolingModel(Protocol):
    @property
    def attention_specs(self) -> list[AttentionSpec]: ...

    @property
    def head(self) -> Callable[[np.ndarray], np.ndarray] | None:
        """From pooled vectors [S, hidden] to scores [S, labels], on the host."""

    def states(
        self,
        batch: Batch,
        caches: Sequence[LayerCache],
        keep: Tensor | None,
        token_types: np.ndarray,
    ) -> Tensor:
        """The final states [T, hidden], or only their rows `keep`. `token_types` is int32 [T]."""
