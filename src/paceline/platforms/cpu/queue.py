"""The native queue of calls (csrc/queue.h)."""

import ctypes
import threading
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from paceline.exceptions import ConfigError, EngineDeadError
from paceline.platforms.cpu.kernels import CALL_SIZE


class Queue:
    """Each change is one native call, so an interrupt cannot leave the queue half changed."""

    def __init__(self, library: Path, threads: int) -> None:
        # Quick calls keep the GIL: winning it back from a busy thread can take milliseconds.
        quick, blocking = ctypes.PyDLL(str(library)), ctypes.CDLL(str(library))
        self._submit = _bind(quick, "submit", c_bool, c_void_p, c_char_p, c_int64)
        self._upload = _bind(quick, "upload", c_bool, c_void_p, c_void_p, c_char_p, c_int64)
        self._ticket = _bind(quick, "ticket", c_int64, c_void_p)
        self._wait = _bind(blocking, "wait", c_bool, c_void_p, c_int64)
        self._close = _bind(blocking, "close", None, c_void_p)
        self._waiting = threading.RLock()  # a waiter works as thread 0, and there is one of those
        self._handle: int | None = _bind(quick, "open", c_void_p, c_int)(threads)
        if self._handle is None:
            raise ConfigError(f"Could not start {threads} CPU threads. Lower cpu_threads.")

    def submit(self, calls: bytes) -> None:
        count = len(calls) // CALL_SIZE
        if not self._submit(self._open_handle(), calls, count):
            self._retry_when_empty(self._submit, calls, count)

    def upload(self, address: int, data: bytes) -> None:
        if not self._upload(self._open_handle(), address, data, len(data)):
            self._retry_when_empty(self._upload, address, data, len(data))

    def ticket(self) -> int:
        """Stands for everything submitted so far."""
        return int(self._ticket(self._open_handle()))

    def wait(self, ticket: int) -> None:
        with self._waiting:
            while not self._wait(self._open_handle(), ticket):
                pass  # signal handlers run here

    def close(self) -> None:
        with self._waiting:
            handle, self._handle = self._handle, None
            if handle is not None:
                self._close(handle)

    def _retry_when_empty(self, append: Callable[..., bool], *args: object) -> None:
        self.wait(self.ticket())
        if not append(self._open_handle(), *args):
            raise MemoryError("The CPU queue has no room for a call, even when empty.")

    def _open_handle(self) -> int:
        if self._handle is None:
            raise EngineDeadError("The CPU device has been closed.")
        return self._handle


def _bind(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[f"paceline_queue_{name}"]
    function.restype, function.argtypes = result, arguments
    return function
