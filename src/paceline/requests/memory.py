"""Budgets for the memory that requests take in the front end. Past one, requests wait."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from paceline.process.host import HostMemory


def process_memory() -> int:
    """The machine's memory, or less in a container or under a `ulimit`."""
    return HostMemory().usage().total


class MemoryBudget:
    """For tasks on one event loop. They are served in order of arrival.

    A quarter of the bytes is kept for small reservations, so that an ordinary request does not
    queue behind large ones. A task that holds a reservation must not wait for a second one from
    the same budget: if all did that, none could go on.
    """

    def __init__(self, num_bytes: int) -> None:
        self._small = num_bytes // 256
        self._free_for_small = num_bytes // 4
        self._free = self.largest = num_bytes - self._free_for_small
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def reserve(self, num_bytes: int) -> Callable[[], None]:
        """Returns the function that gives the bytes back. `num_bytes` is at most `largest`."""
        assert num_bytes <= self.largest
        if num_bytes <= min(self._small, self._free_for_small):
            self._free_for_small -= num_bytes
            return partial(self._release_small, num_bytes)
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((num_bytes, turn))
        self._release(0)
        try:
            await turn
        except asyncio.CancelledError:
            self._release(0 if turn.cancelled() else num_bytes)
            raise
        return partial(self._release, num_bytes)

    def _release_small(self, num_bytes: int) -> None:
        self._free_for_small += num_bytes

    def _release(self, num_bytes: int) -> None:
        self._free += num_bytes
        while self._waiting:
            wanted, turn = self._waiting[0]
            if not turn.cancelled():
                if wanted > self._free:
                    return
                self._free -= wanted
                turn.set_result(None)
            self._waiting.popleft()


class ThreadBudget:
    """For work in threads, which goes on even if the task that asked for it is cancelled."""

    def __init__(self, num_bytes: int) -> None:
        self._free = self.largest = num_bytes
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, num_bytes: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: num_bytes <= self._free)
            self._free -= num_bytes
        try:
            yield
        finally:
            with self._changed:
                self._free += num_bytes
                self._changed.notify_all()
