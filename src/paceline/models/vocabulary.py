"""A matrix with a row for each token: an embedding, an output head, or both."""

import numpy as np

from paceline.models.loader import Loader
from paceline.models.shard import as_slice, even_runs
from paceline.platforms.tensors import Norm, Tensor

_ROW_ALIGNMENT = 16


class Vocabulary:
    """When split, each rank holds a run of tokens, and a row of zeros stands for all the others."""

    def __init__(self, loader: Loader, name: str, size: int, width: int) -> None:
        self._ops, self._group = loader.ops, loader.group
        if self._group is None:
            self._weight = loader.vocabulary(name, size, width)
            return
        runs = even_runs(size, self._group.size)
        own, self._widths = runs[self._group.rank], [len(run) for run in runs]
        padded = (len(runs[0]) // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT  # the same on every rank
        self._weight = loader.vocabulary(name, size, width, own, padded)
        rows = np.full(size, padded - 1, np.int32)
        rows[as_slice(own)] = np.arange(len(own))
        self._rows = self._ops.upload(rows)

    def embed(self, token_ids: Tensor, scale: float) -> Tensor:
        ops = self._ops
        if self._group is None:
            return ops.embed(self._weight, token_ids, scale=scale)
        rows = ops.take(self._rows, token_ids)
        return self._group.sum(ops.embed(self._weight, rows, scale=scale))

    def logits(self, hidden: Tensor, norm: Norm | None, softcap: float | None) -> Tensor:
        """All of them, on every rank."""
        logits = self._ops.logits(hidden, self._weight, norm=norm, softcap=softcap)
        return logits if self._group is None else self._group.gather_columns(logits, self._widths)
