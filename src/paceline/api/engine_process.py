"""The parent's handle on an engine process, over a socket pair that only the two of them hold."""

import asyncio
import logging
import math
import os
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

import psutil

from paceline.api import wire
from paceline.children import child_environment, describe_status, encode_options, module_command
from paceline.config import EngineArgs
from paceline.config.checkpoint_files import Fingerprint
from paceline.exceptions import EngineDeadError
from paceline.framing import Inbox, flush, frame

EXIT_GRACE_S = 3.0
_KILL_WAIT_S = 30.0  # a process that is stuck in a driver outlives SIGKILL


class ProcessContext(NamedTuple):
    """The folder and environment of the first start. Restarts use them too."""

    folder: str
    environment: dict[str, str]

    @classmethod
    def now(cls) -> Self:
        return cls(os.getcwd(), child_environment())


class EngineProcess:
    """Starts at once. Only the methods that say "wait" block."""

    def __init__(self, context: ProcessContext, needs_torch: bool) -> None:
        self._socket, theirs = socket.socketpair()
        arguments = theirs.fileno(), os.getpid(), int(needs_torch)
        with theirs:
            self._process = subprocess.Popen(
                module_command("paceline.api.engine_main", *arguments),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                cwd=context.folder if os.path.isdir(context.folder) else None,
                env=context.environment,
                start_new_session=True,  # the terminal's Ctrl-C is the parent's to handle
            )
        self.was_lost = False  # and not dismissed; the caller sets it
        self._watched = psutil.Process(self._process.pid)
        self._descendants: list[psutil.Process] = []  # ranks and grammar processes, as last seen
        self._kill_at = math.inf
        self._inbox = Inbox[wire.Event](wire.Event)
        self._outbox = bytearray()
        self._loop: asyncio.AbstractEventLoop | None = None

    def load(self, args: EngineArgs, replica: int, files: Fingerprint | None) -> None:
        """Tell it which engine to start. Until then, it only imports torch."""
        log_level = logging.getLogger("paceline").getEffectiveLevel()
        start = wire.Start(encode_options(args), log_level, replica, files)
        with suppress(ConnectionError):  # then its exit says why
            self._socket.sendall(frame(start))

    def wait_until_ready(self) -> wire.Ready:
        while (events := self.receive()) == []:
            pass
        if events is None:
            self.hang_up()
            self.wait_until_gone()
            raise EngineDeadError(self.describe_exit())
        if isinstance(events[0], wire.Failed):
            self.hang_up()
            raise events[0].as_error()
        assert isinstance(events[0], wire.Ready)
        return events[0]

    def join_loop(self, loop: asyncio.AbstractEventLoop, on_readable: Callable[[], None]) -> None:
        """Use this loop from now on. It may follow another that has stopped."""
        self._leave_loop()
        self._loop = loop
        self._socket.setblocking(False)
        loop.add_reader(self._socket.fileno(), on_readable)
        if self._outbox:
            self._flush()

    def send(self, command: wire.Command) -> None:
        was_empty = not self._outbox
        self._outbox += frame(command)
        if was_empty:
            self._flush()

    def receive(self) -> list[wire.Event] | None:
        """What has arrived, or None once the process has ended."""
        return self._inbox.receive(self._socket)

    def cpu_seconds(self) -> dict[int, float]:
        """By process id: its own, and that of each descendant."""
        self.find_descendants()
        used = {}
        for process in (self._watched, *self._descendants):
            with suppress(psutil.Error):
                used[process.pid] = sum(process.cpu_times()[:2])
        return used

    def waits_for_machine(self) -> bool:
        """Whether it or a descendant would be working, given a core or a quicker disk."""
        waiting = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return any(_status(process) in waiting for process in (self._watched, *self._descendants))

    def find_descendants(self) -> None:
        """Once the process has died, nothing else tells whose they were."""
        with suppress(psutil.Error):
            found = self._watched.children(recursive=True)
            self._descendants = [*{*found, *filter(_is_alive, self._descendants)}]

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def describe_exit(self) -> str:
        status = self._process.returncode
        if status is None:
            return "The engine process has stopped answering, and cannot be killed."
        return f"The engine process {describe_status(status)}."

    def hang_up(self, grace_s: float = EXIT_GRACE_S) -> None:
        """Give it this long to release its device and exit. Any thread may call this."""
        self.find_descendants()
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def is_gone(self) -> bool:
        """Call it after `hang_up` until it is true: it kills whatever has outstayed its grace."""
        left = list(filter(_is_alive, self._descendants))
        if self.has_exited() and not left:
            return True
        overdue_s = time.monotonic() - self._kill_at
        if overdue_s >= 0:
            self._process.kill()
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
        return overdue_s > _KILL_WAIT_S

    def wait_until_gone(self) -> None:
        while not self.is_gone():
            time.sleep(0.005)

    def close_socket(self) -> None:
        self._leave_loop()
        self._socket.close()

    def _flush(self) -> None:
        flush(self._socket, self._outbox)
        if self._loop is None or self._loop.is_closed():
            return
        if self._outbox:
            self._loop.add_writer(self._socket.fileno(), self._flush)
        else:
            self._loop.remove_writer(self._socket.fileno())

    def _leave_loop(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
        self._loop = None


def _status(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    except psutil.Error:
        return psutil.STATUS_DEAD


def _is_alive(process: psutil.Process) -> bool:
    return _status(process) not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
