"""The engine's handles on grammar processes. No call here waits for one to answer."""

import os
import signal
import socket
import subprocess
from contextlib import suppress

import msgspec
import psutil

from paceline.children import child_environment, module_command
from paceline.framing import Inbox, flush, frame
from paceline.grammar import protocol

_READ_SIZE = 2**18
# A process that forks must have one thread.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class WatchedProcess:
    """Tells a process that is frozen from one that is slow, by whether it uses a processor."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._cpu_s = 0.0
        self.num_idle_looks = 0  # in a row

    def look(self, may_sleep: bool = False) -> None:
        """With `may_sleep`, the process counts as idle only while a signal has stopped it."""
        with suppress(psutil.Error):  # it has died, which its socket reports
            status, cpu_s = self._process.status(), sum(self._process.cpu_times()[:2])
            is_working = (
                cpu_s > self._cpu_s
                or status in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
                or (may_sleep and status == psutil.STATUS_SLEEPING)
            )
            self._cpu_s = cpu_s
            self.num_idle_looks = 0 if is_working else self.num_idle_looks + 1

    def kill(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()


class Link:
    """The socket to one host."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._inbox = Inbox[protocol.Event](protocol.Event)
        self.outbox = bytearray()

    def send(self, command: protocol.Command) -> None:
        self.outbox += frame(command)
        self.flush()

    def flush(self) -> None:
        flush(self.socket, self.outbox)

    def receive(self) -> list[protocol.Event] | None:
        """What has arrived, or None once the host has gone."""
        return self._inbox.receive(self.socket, _READ_SIZE)


class Launcher:
    """The process that forks one backend's hosts. It and they are one process group."""

    def __init__(self, setup: protocol.Setup, folder: str) -> None:
        self._socket, theirs = socket.socketpair()
        arguments = theirs.fileno(), msgspec.json.encode(setup).decode()
        with theirs:
            self._process = subprocess.Popen(
                module_command("paceline.grammar.host_main", *arguments),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=child_environment() | _ONE_THREAD,
                cwd=folder if os.path.isdir(folder) else None,
                start_new_session=True,
            )
        self._socket.setblocking(False)
        self._owner_pid = os.getpid()
        self.watched = WatchedProcess(self._process.pid)
        self.has_loaded = False  # until then it may be waiting for the model hub

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def new_host(self) -> Link:
        """The link can be written to at once, even while the launcher is still loading."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):  # on a failure, the link finds its other end closed
            socket.send_fds(self._socket, [b"h"], [theirs.fileno()])
        return Link(ours)

    def kill(self) -> None:
        """Hosts that are running go on. Those not yet forked find their sockets closed."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self._socket.close()
        if os.getpid() == self._owner_pid and not self.has_exited():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
