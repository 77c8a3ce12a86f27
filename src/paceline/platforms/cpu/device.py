"""`Device`: a queue with its memory, which runs calls or records them."""

import ctypes
import weakref
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from paceline.platforms.cpu.kernels import Kernels
from paceline.platforms.cpu.memory import CACHE_LINE, Arena, Array, ScratchPool, WordType, round_up
from paceline.platforms.cpu.queue import Queue

_Result = TypeVar("_Result")


class Device:
    def __init__(self, kernels: Kernels, threads: int) -> None:
        self.kernels = kernels
        self.threads = threads
        self.arena = Arena()
        self.queue = Queue(kernels.path, threads)
        self.close = weakref.finalize(self, _close, self.queue, self.arena)
        self._pool = ScratchPool(self.arena)
        self._recording: list[bytes | Callable[[], object]] | None = None
        self._recording_pool = self._pool

    def launch(self, kernel: str, tasks: int, *args: int, max_claim: int | None = None) -> None:
        """Queue a call. A thread takes at most `max_claim` tasks at once: 1 suits uneven ones."""
        if tasks == 0:
            return
        call = self.kernels.encode(kernel, tasks, max_claim or tasks, args)
        if self._recording is None:
            self.queue.submit(call)
        else:
            self._recording.append(call)

    def call_on_host(self, call: Callable[[], object]) -> None:
        """Now, or at this point of each replay."""
        if self._recording is None:
            call()
        else:
            self._recording.append(call)

    def record(
        self, step: Callable[[], _Result], pool: ScratchPool
    ) -> tuple[list[Callable[[], object]], _Result]:
        """Return what replays the calls that `step` makes, without running them, and its result."""
        calls: list[bytes | Callable[[], object]] = []
        self._recording_pool = pool
        try:
            self._recording = calls
            result = step()
            self._recording = None
        except BaseException:  # an interrupt could land inside a `finally`, and skip it
            self._recording = None
            raise
        parts: list[Callable[[], object]] = []
        for are_kernels, run in groupby(calls, lambda call: isinstance(call, bytes)):
            group: list[Any] = list(run)
            parts += [partial(self.queue.submit, b"".join(group))] if are_kernels else group
        return parts, result

    def empty(self, *shape: int, dtype: WordType = np.float32) -> Array:
        pool = self._pool if self._recording is None else self._recording_pool
        return pool.empty(shape, dtype)

    def workspace(self, size: int) -> Array:
        """`size` bytes for each thread, a row apiece."""
        return self.empty(self.threads, round_up(size, CACHE_LINE) // 4)

    def upload(self, values: np.ndarray, dtype: type[np.generic]) -> Array:
        """Copy a host array's elements as `dtype`, to a vector of words."""
        data = values.astype(dtype, copy=False).tobytes()
        array = self.empty(len(data) // 4, dtype=np.int32)
        if self._recording is None:
            self.queue.upload(array.address, data)
        return array

    def read(self, array: Array, ticket: int) -> np.ndarray:
        """The array's contents, which no call after `ticket` may change."""
        self.queue.wait(ticket)
        values = np.empty(array.shape, array.dtype)
        ctypes.memmove(values.ctypes.data, array.address, values.nbytes)
        return values

    def synchronize(self) -> None:
        self.queue.wait(self.queue.ticket())


def _close(queue: Queue, arena: Arena) -> None:
    queue.close()  # first, so that no thread is left in the memory
    arena.close()
