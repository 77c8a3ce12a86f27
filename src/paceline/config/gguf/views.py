"""The tensors of a Hugging Face checkpoint, as views of a GGUF file's. They read when asked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from paceline.config.gguf.header import FLOAT_TYPES, StoredTensor


@dataclass(frozen=True)
class Rows:
    """A matrix, or a stack of them, made of whole rows of others. So it can stay quantized."""

    sources: tuple[StoredTensor, ...]  # one below the other
    order: np.ndarray | None = None  # which of their rows it has
    transposes_floats: bool = False

    @property
    def type(self) -> str:
        """Sources of different types are widened."""
        first, *others = {source.type for source in self.sources}
        return "F32" if others else first

    @property
    def shape(self) -> tuple[int, ...]:
        """A quantized row is counted in bytes."""
        first, is_float = self.sources[0], self.type in FLOAT_TYPES
        *stack, _, width = first.shape if is_float else first.stored_shape
        height = sum(s.shape[-2] for s in self.sources) if self.order is None else len(self.order)
        return (*stack, width, height) if self._is_transposed else (*stack, height, width)

    @property
    def _is_transposed(self) -> bool:
        return self.transposes_floats and self.type in FLOAT_TYPES

    def read(self, *window: slice) -> np.ndarray:
        *stack, rows, columns = (*window, *[slice(None)] * 3)[: len(self.shape)]
        if self._is_transposed:
            rows, columns = columns, rows
        parts = [
            source.map()[*stack] if source.type == self.type else source.floats(*stack)
            for source in self.sources
        ]
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts, -2)
        part = whole[..., rows if self.order is None else self.order[rows], columns]
        return part.mT if self._is_transposed else part


@dataclass(frozen=True)
class Computed:
    """A tensor in float32 that is a function of others."""

    sources: tuple[StoredTensor, ...]
    shape: tuple[int, ...]
    function: Callable[..., np.ndarray]
    type = "F32"

    def read(self, *window: slice) -> np.ndarray:
        values = self.function(*(source.floats() for source in self.sources))
        return np.ascontiguousarray(values.reshape(self.shape)[window])


View: TypeAlias = Rows | Computed


class Renamer:
    """Gives views of the tensors under one prefix their names under another.

    Each method passes over a tensor that is not there: the model says later which it needs.
    """

    def __init__(
        self, stored: Mapping[str, StoredTensor], views: dict[str, View], old: str, new: str
    ) -> None:
        self._stored, self._views, self._old, self._new = stored, views, old, new

    def __contains__(self, name: str) -> bool:
        return self._old + name in self._stored

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored[self._old + name].shape

    def modules(self, offset: float = 0.0, /, **new_names: str) -> None:
        """Each module's weight and bias. The converter added `offset` to the gains of norms."""
        for old, new in new_names.items():
            self.vector(f"{new}.bias", f"{old}.bias")
            if f"{old}.weight" in self and len(self.shape(f"{old}.weight")) == 1:
                self.vector(f"{new}.weight", f"{old}.weight", edit=lambda gain: gain - offset)
            else:
                self.rows(f"{new}.weight", f"{old}.weight")

    def rows(
        self, new: str, *old: str, order: np.ndarray | None = None, transposes_floats: bool = False
    ) -> None:
        if not (sources := self._sources(old)):
            return
        if len({one.shape[:-2] + one.shape[-1:] for one in sources}) > 1:
            raise ValueError(f"the shapes of {self._old}{' and '.join(old)} do not match")
        if order is not None and order.max() >= sum(one.shape[-2] for one in sources):
            raise ValueError(f"{self._old}{old[0]} has too few rows")
        self._views[self._new + new] = Rows(sources, order, transposes_floats)

    def vector(
        self, new: str, old: str, edit: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> None:
        """`edit` keeps its size. It may be stored with more axes."""
        if old in self:
            self.computed(new, (int(np.prod(self.shape(old))),), lambda x: edit(x.ravel()), old)

    def computed(
        self, new: str, shape: tuple[int, ...], function: Callable[..., np.ndarray], *old: str
    ) -> None:
        if sources := self._sources(old):
            self._views[self._new + new] = Computed(sources, shape, function)

    def _sources(self, names: tuple[str, ...]) -> tuple[StoredTensor, ...]:
        is_whole = all(name in self for name in names)
        return tuple(self._stored[self._old + name] for name in names if is_whole)
