"""Records the current stream's work as a run of CUDA or HIP graphs that share their memory."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch


class Recorder:
    """Not `torch.cuda.graph`, which first waits for the device and empties the allocator."""

    def __init__(self, pool: Any) -> None:
        self.parts: list[Callable[[], object]] = []
        self._pool = pool
        self._open: torch.cuda.CUDAGraph | None = None
        self._begin_piece()

    def break_for(self, call: Callable[..., object], tensors: Sequence[Any]) -> None:
        self.end_piece()
        self.parts.append(partial(call, *map(borrow, tensors)))
        self._begin_piece()

    def end_piece(self) -> None:
        graph, self._open = self._open, None
        if graph is not None:
            with warnings.catch_warnings():  # a piece between two adjacent breaks has no work
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
            self.parts.append(graph.replay)

    def _begin_piece(self) -> None:
        self._open = graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="relaxed")


def borrow(value: Any) -> Any:
    """The same tensors, in dataclasses and dicts too, without a claim on their memory.

    Graphs keep their pool alive, and a replay fills each address before the call that reads it.
    With claims, every layer of every graph would hold activations of its own.
    """
    if isinstance(value, torch.Tensor) and value.numel():
        storage = value.untyped_storage()
        unowned = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), value.device, storage.nbytes()
        )
        place = value.storage_offset(), value.shape, value.stride()
        return value.new_empty(0).set_(unowned, *place)
    if isinstance(value, dict):
        return {key: borrow(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return dataclasses.replace(
            value, **{f.name: borrow(getattr(value, f.name)) for f in fields}
        )
    return value
