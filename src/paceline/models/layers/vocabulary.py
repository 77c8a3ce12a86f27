"""A matrix with a row for each token: an embedding or an output head."""

from collections.abc import Sequence
from copy import copy

import numpy as np
import torch

from paceline.exceptions import ModelLoadError
from paceline.models.layers.base import Forward, Scope
from paceline.models.layers.weights import MatrixWeight, Norm
from paceline.models.loading.checkpoint import HEAD
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.loader import Loader
from paceline.models.loading.quantize import RoundedKind, quantize
from paceline.models.loading.shard import as_slice, even_runs
from paceline.platforms.tensors import Tensor
from paceline.platforms.weights import Quantized, as_floats

_ROW_ALIGNMENT = 16
_LEAST_WORTH_ROUNDING = 2**25  # weights; reading fewer takes little longer than a launch


class Vocabulary(MatrixWeight):
    """When split, each rank holds a run of tokens, and a row of zeros stands for all the others."""

    dummy_gain = 1.0  # multiplies dummy weights

    def __init__(self, at: Scope, num_tokens: int | None = None, tied_to: str = "") -> None:
        """A checkpoint may store this matrix under the name `tied_to` instead."""
        self.sources, self._tied_to = (at.name,), tied_to
        self._shape = num_tokens or at.config.vocab_size, at.width
        self._runs = even_runs(self._shape[0], at.shard.place.num_shards)
        self._own = self._runs[at.shard.place.shard]
        self.size = len(self._own) * at.width
        self._num_rows = len(self._own)
        if len(self._runs) > 1:  # the same on every rank, with at least one row of zeros
            self._num_rows = (len(self._runs[0]) // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT
        self._twin: Vocabulary | None = None
        self._row_of_token: Tensor | None = None
        self._rounding: RoundedKind | None = None
        self._is_quantized = False  # known once it has loaded

    def share_with(self, twin: "Vocabulary") -> None:
        """Use the memory of `twin`, which loads first, unless the checkpoint has two matrices."""
        self._twin, self.size = twin, 0

    def embed(self, token_ids: Tensor, step: Forward, scale: float = 1.0) -> Tensor:
        ops = step.ops
        if step.group is None:
            return ops.embed(self.packed, token_ids, scale=scale)
        rows = ops.take(self._row_of_token, token_ids)
        return step.group.sum(ops.embed(self.packed, rows, scale=scale))

    def logits(
        self, hidden: Tensor, step: Forward, norm: Norm | None, softcap: float | None = None
    ) -> Tensor:
        """All of them, on every rank."""
        fused = norm.packed if norm else None
        logits = step.ops.logits(hidden, self.packed, norm=fused, softcap=softcap)
        if step.group is None:
            return logits
        return step.group.gather_columns(logits, [len(run) for run in self._runs])

    def read_rows(self, loader: Loader, token_ids: Sequence[int]) -> torch.Tensor:
        """[tokens, width] in float32 on the host, without loading the matrix."""
        name = self._stored_name(loader)
        windows = [(slice(i, i + 1), slice(None)) for i in token_ids]
        rows = [as_floats(loader.stored(name, *self._shape, window)) for window in windows]
        return torch.cat(rows).to("cpu", torch.float32)

    def least_bits(self, weight_format: WeightFormat, float_bits: int) -> float:
        return self.size * weight_format.least_bits(self.sources[0], float_bits, is_vocabulary=True)

    def load(self, loader: Loader) -> None:
        name, twin = self._stored_name(loader), self._twin
        if twin is not None and (self.packed is None or self.packed is twin.packed):
            if loader.are_equal(name, twin._stored_name(loader), self._shape, self._own):
                self.packed, self._is_quantized = twin.packed, twin._is_quantized
                return
            if self.packed is not None:
                raise ModelLoadError(
                    f"The new {name} differs from {twin.sources[0]}, whose memory it shares. "
                    "Start a new engine."
                )
            self._tied_to = twin._tied_to = ""  # the checkpoint has two matrices after all
        matrix = loader.vocabulary(name, self._shape, self._own, self._num_rows)
        if loader.checkpoint.is_random and isinstance(matrix, torch.Tensor):
            matrix *= self.dummy_gain
        if self._rounding is not None:
            matrix = quantize(as_floats(matrix), self._rounding)
        self._is_quantized = isinstance(matrix, Quantized)
        self._pack(loader.ops, matrix)
        if len(self._runs) > 1 and self._row_of_token is None:
            rows = np.full(self._shape[0], self._num_rows - 1, np.int32)
            rows[as_slice(self._own)] = np.arange(len(self._own))
            self._row_of_token = loader.ops.upload(rows)

    def tied_modules(self) -> tuple[str, ...]:
        return (*self.sources, self._tied_to) if self._tied_to else ()

    def rounded_copy(self, kind: RoundedKind) -> "Vocabulary | None":
        """The same matrix in fewer bits, yet to be loaded. None if it is small already."""
        if self._num_rows * self._shape[1] < _LEAST_WORTH_ROUNDING or self._is_quantized:
            return None
        rounded = copy(self)
        rounded.packed = rounded._formats = rounded._twin = None
        rounded._rounding = kind
        return rounded

    def _stored_name(self, loader: Loader) -> str:
        """If neither of a tied pair is stored, as with dummy weights, both are the embedding."""
        [own], other = self.sources, self._tied_to
        if not other or loader.has_module(own):
            return own
        return other if own == HEAD or loader.has_module(other) else own
