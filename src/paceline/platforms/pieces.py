"""A recorded step that may be broken into pieces, with unrecorded calls between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paceline.platforms.tensors import Tensor


@dataclass(frozen=True)
class Graph:
    parts: Sequence[Callable[[], object]]  # a piece's replay, a call, a piece's replay, and so on
    result: Tensor
    step: Callable[[], Tensor]  # keeps the tensors that it closes over in use

    def __call__(self) -> Tensor:
        for part in self.parts:
            part()
        return self.result
