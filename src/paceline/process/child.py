"""A child process: `Child` is the parent's handle on it, and `run_child` is its own main."""

import fcntl
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, NoReturn, Self, TypeVar

import psutil

from paceline.process.channel import Channel

EXIT_GRACE_S = 3.0
_KILL_WAIT_S = 30.0  # a process that is stuck in a driver outlives SIGKILL

T = TypeVar("T")


def child_environment() -> dict[str, str]:
    """With the parent's import path: this copy of paceline, and any logits processors."""
    paths = [os.path.abspath(path) for path in sys.path]
    home = str(Path(__file__).parents[2])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths if home in paths else [home, *paths])}


class ProcessContext(NamedTuple):
    """A folder and an environment, kept so that a later child starts as the first one did."""

    folder: str
    environment: dict[str, str]

    @classmethod
    def now(cls) -> Self:
        return cls(os.getcwd(), child_environment())


class Child(Generic[T]):
    """Runs `python -m module`, which calls `run_child` and sends messages of the type `kinds`.

    The channel is a socket pair, so it has no address for anyone else to reach. The child leads a
    process group of its own, which leaves the terminal's Ctrl-C to the parent.
    """

    def __init__(
        self,
        module: str,
        kinds: Any,
        context: ProcessContext,
        arguments: Sequence[object] = (),
        descriptors: Sequence[int] = (),
    ) -> None:
        with ExitStack() as theirs, ExitStack() as ours:
            our_socket, their_socket = socket.socketpair()
            ours.enter_context(our_socket)
            descriptor = theirs.enter_context(their_socket).fileno()
            their_lifeline, lifeline = os.pipe()
            theirs.callback(os.close, their_lifeline)
            self._lifeline = ours.enter_context(open(lifeline, "wb", buffering=0))
            argv = map(str, [descriptor, os.getpid(), *arguments])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *argv],
                pass_fds=[descriptor, their_lifeline, *descriptors],
                stdin=subprocess.DEVNULL,
                cwd=context.folder if os.path.isdir(context.folder) else None,
                env=context.environment,
                start_new_session=True,
            )
            self.pid = self._process.pid
            _kill_group_on_close(their_lifeline, self.pid)
            ours.pop_all()
        self.channel = Channel[T](our_socket, kinds)
        self._watched = psutil.Process(self.pid)
        self._descendants: list[psutil.Process] = []  # as last seen
        self._kill_at = math.inf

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
        """Call this while the child lives: after its death, nothing tells whose they were."""
        with suppress(psutil.Error):
            found = self._watched.children(recursive=True)
            self._descendants = [*{*found, *filter(_is_alive, self._descendants)}]

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def how_it_ended(self, wait_s: float = 0.0) -> str | None:
        """As in "was killed", or None if it still runs after `wait_s`."""
        try:
            status = self._process.wait(wait_s)
        except subprocess.TimeoutExpired:
            return None
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory (see gpu_memory_utilization)"
        if status < 0:
            return f"was ended by a signal ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def hang_up(self, grace_s: float = EXIT_GRACE_S) -> None:
        """Give it this long to release its device and exit. Any thread may call this."""
        self.find_descendants()
        self._kill_at = min(self._kill_at, time.monotonic() + grace_s)
        self.channel.hang_up()

    def is_gone(self) -> bool:
        """Call it after `hang_up` until it is true: it kills whatever has outstayed its grace."""
        left = list(filter(_is_alive, self._descendants))
        overdue_s = time.monotonic() - self._kill_at
        if (self.has_exited() and not left) or overdue_s > _KILL_WAIT_S:
            self._lifeline.close()
            return True
        if overdue_s >= 0:
            self._process.kill()
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
        return False

    def wait_until_gone(self) -> None:
        while not self.is_gone():
            time.sleep(0.005)


def run_child(main: Callable[..., int | None], kinds: Any, *, forks: bool = False) -> NoReturn:
    """Calls `main` with the channel and the arguments, and exits with the status that it returns.

    A process that `forks` must have one thread, so it gets none to watch its parent.
    """
    # A service manager signals every process, and the parent needs its children in order to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    descriptor, parent_pid = map(int, sys.argv[1:3])
    os.set_inheritable(descriptor, False)
    if not forks:
        threading.Thread(target=_exit_with, args=(parent_pid,), daemon=True).start()
    status = main(Channel(socket.socket(fileno=descriptor), kinds), *sys.argv[3:])
    sys.stdout.flush()
    os._exit(status or 0)  # unloading torch would only keep the parent waiting


def _kill_group_on_close(lifeline: int, group: int) -> None:
    """When the parent's end of this pipe closes, Linux kills the group, even if it is frozen."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _exit_with(parent_pid: int) -> None:
    """For other systems, and for a parent whose forked copy holds the lifeline open."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def _status(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    except psutil.Error:
        return psutil.STATUS_DEAD


def _is_alive(process: psutil.Process) -> bool:
    return _status(process) not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
