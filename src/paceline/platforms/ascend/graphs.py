"""Records steps as NPU graphs, around the parts that only the host can do."""

import functools
import itertools
import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from paceline.platforms.ascend.device import runtime
from paceline.platforms.tensors import Tensor

logger = logging.getLogger(__name__)

# A graph takes one of the device's 2,048 streams, and one more for each communicator in it.
_MAX_GRAPHS = 600


class _Segment:
    """One NPU graph, and the source of the context lengths for each attention call in it."""

    def __init__(self) -> None:
        self.graph = runtime().NPUGraph()
        self.lengths: list[Callable[[], list[int]]] = []
        self._replayed = runtime().Event()

    def __call__(self) -> None:
        if not self.lengths:
            self.graph.replay()
            return
        self._replayed.synchronize()  # an update would change a replay that is still running
        self.graph.update([{"actual_seq_lengths_kv": read()} for read in self.lengths])
        self.graph.replay()
        self._replayed.record()


class Recording:
    """One step's graphs, in order with the host's calls between them."""

    def __init__(self, pool: Any, holds_attention: bool) -> None:
        self.holds_attention = holds_attention
        self.loaders: list[Callable[[], None]] = []  # they run before all parts
        self.conditions: dict[object, Callable[[], bool]] = {}  # for a step to be replayed
        self.segments: list[_Segment] = []
        self.result: Tensor = None
        self._parts: list[Callable[[], object]] = []
        self._pool = pool
        self._main_stream = runtime().current_stream()
        self._buffers: dict[object, torch.Tensor] = {}
        self._capturing = ExitStack()

    def record(self, step: Callable[[], Tensor]) -> None:
        self._begin()
        with self._capturing:
            self.result = step()

    def replay(self) -> Tensor:
        for call in (*self.loaders, *self._parts):
            call()
        return self.result

    def split(self, call: Callable[[], object]) -> None:
        self._capturing.close()
        self._parts.append(call)
        self._begin()

    def buffer(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """The recording's one buffer of this kind. It is outside the pool that graphs share."""
        if (shape, dtype) not in self._buffers:
            with runtime().stream(self._main_stream):
                self._buffers[shape, dtype] = torch.empty(shape, dtype=dtype, device=device)
        return self._buffers[shape, dtype]

    def _begin(self) -> None:
        npu, segment, enter = runtime(), _Segment(), self._capturing.enter_context
        self.segments.append(segment)
        self._parts.append(segment)
        stream = _capture_stream(npu.current_device())
        if self.holds_attention:  # only this way in allows updates, but it waits for the device
            options = {"auto_dispatch_capture": True, "capture_error_mode": "relaxed"}
            enter(npu.graph(segment.graph, self._pool, stream, **options))
        else:
            enter(npu.stream(stream))
            segment.graph.capture_begin(self._pool, capture_error_mode="relaxed")
            self._capturing.callback(segment.graph.capture_end)


@functools.cache
def _capture_stream(device: int) -> Any:
    return runtime().Stream(device)


class Recorder:
    def __init__(self) -> None:
        self.current: Recording | None = None
        self._pool = runtime().graph_pool_handle()
        self._segments: weakref.WeakSet[_Segment] = weakref.WeakSet()

    def capture(self, step: Callable[[], Tensor], *, holds_attention: bool) -> Callable[[], Tensor]:
        if len(self._segments) >= _MAX_GRAPHS:
            logger.info("The device has no streams for more graphs, so a step size stays eager.")
            return step
        copies = [self._record(step, holds_attention)]
        if any(segment.lengths for segment in copies[0].segments):
            # The host is a step ahead, so it updates one copy while the device runs the other.
            copies.append(self._record(step, holds_attention))
        turns = itertools.cycle(copies)

        def replay() -> Tensor:
            recording = next(turns)
            fits = all(holds() for holds in recording.conditions.values())
            return recording.replay() if fits else step()

        return replay

    def _record(self, step: Callable[[], Tensor], holds_attention: bool) -> Recording:
        self.current = recording = Recording(self._pool, holds_attention)
        try:
            recording.record(step)
        finally:
            self.current = None
        self._segments.update(recording.segments)
        return recording
