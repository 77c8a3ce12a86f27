"""Threads for work that the step loop must not wait for."""

import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")
_Task: TypeAlias = tuple[Future[Any], Callable[[], Any]]


class Lanes:
    """Threads that are dealt tasks in turn, and each do theirs in order.

    Unlike a ThreadPoolExecutor, they take tasks while Python exits, which is when many engines
    shut down, and one that hangs on a disk does not keep the process alive.
    """

    def __init__(self, name: str, count: int = 1) -> None:
        self._queues: list[SimpleQueue[_Task | None]] = [SimpleQueue() for _ in range(count)]
        self._turns, self._pid = itertools.cycle(self._queues), os.getpid()
        for queue in self._queues:
            threading.Thread(target=_work, args=(queue,), name=name, daemon=True).start()

    def submit(self, call: Callable[..., _Result], *args: Any) -> Future[_Result]:
        future: Future[_Result] = Future()
        next(self._turns).put((future, partial(call, *args)))
        return future

    def catch_up(self) -> list[Future[None]]:
        """Futures that are all done once every earlier task is. A fork has none of the threads."""
        return [self.submit(lambda: None) for _ in self._queues if os.getpid() == self._pid]

    def close(self) -> None:
        """The threads end after the tasks that they have."""
        for queue in self._queues:
            queue.put(None)


def _work(queue: SimpleQueue[_Task | None]) -> None:
    while (task := queue.get()) is not None:
        _run(*task)
        del task  # an idle thread must keep no memory alive


def _run(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
