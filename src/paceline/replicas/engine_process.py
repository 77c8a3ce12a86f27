"""The parent's handle on an engine process, and spare ones that have done their imports."""

import logging
import threading
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakSet

from paceline.config import EngineArgs
from paceline.config.checkpoint_files import Fingerprint
from paceline.exceptions import EngineDeadError
from paceline.process import Child, ProcessContext
from paceline.process.payloads import encode_options
from paceline.replicas import wire


class EngineProcess(Child[wire.Event]):
    def __init__(
        self, context: ProcessContext, needs_torch: bool, platforms: Iterable[str] = ()
    ) -> None:
        """While it waits, it also imports all that an engine on one of `platforms` would."""
        arguments = [int(needs_torch), *platforms]
        super().__init__("paceline.replicas.engine_main", wire.Event, context, arguments)
        self.was_lost = False  # it failed, and was not told to go; the caller sets this

    def load(self, args: EngineArgs, replica: int, files: Fingerprint | None) -> None:
        """Tell it which engine to start. Until then, it only imports."""
        log_level = logging.getLogger("paceline").getEffectiveLevel()
        start = wire.Start(encode_options(args), log_level, replica, files)
        self.channel.send(start)

    def wait_until_ready(self) -> wire.Ready:
        events = self.channel.receive_all(wait=True)
        if events is None:
            self.hang_up()
            self.wait_until_gone()
            raise EngineDeadError(self.describe_exit())
        if isinstance(events[0], wire.Failed):
            self.hang_up()
            raise events[0].as_error()
        assert isinstance(events[0], wire.Ready)
        return events[0]

    def describe_exit(self) -> str:
        how = self.how_it_ended() or "has stopped answering, and cannot be killed"
        return f"The engine process {how}."


class Spares:
    """Keeps one process waiting, which holds no device memory. Any thread may use it."""

    def __init__(self, platforms: Iterable[str]) -> None:
        self._platforms = sorted(set(platforms))
        self._context = ProcessContext.now()
        self._lock = threading.Lock()
        self._started = WeakSet[EngineProcess]()
        self._is_closed = False
        self._spare: EngineProcess | None = self._start()

    def take(self, needs_torch: bool) -> EngineProcess:
        with self._lock:
            if self._is_closed:
                raise EngineDeadError("The server is shutting down.")
            if not needs_torch:
                return self._start(needs_torch=False)
            process, self._spare = self._spare, None
            if process is not None and process.has_exited():
                _end([process])
                process = None
            process = process or self._start()
            with suppress(OSError):  # the next `take` tries again, and raises
                self._spare = self._start()
            return process

    def close(self) -> None:
        """End every process that came from here, so that a start in another thread fails."""
        with self._lock:
            self._is_closed = True
        _end(list(self._started))

    def _start(self, needs_torch: bool = True) -> EngineProcess:
        process = EngineProcess(self._context, needs_torch, self._platforms if needs_torch else ())
        self._started.add(process)
        return process


def _end(processes: list[EngineProcess]) -> None:
    for process in processes:
        process.hang_up(grace_s=0)
    for process in processes:
        process.wait_until_gone()
