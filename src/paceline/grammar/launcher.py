"""The engine's handles on grammar processes."""

import socket
from contextlib import suppress

import msgspec
import psutil

from paceline.grammar import protocol
from paceline.process import Channel, Child, ProcessContext, child_environment

_READ_SIZE = 2**18  # a step's masks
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


class Launcher(Child[None]):
    """The process that forks one backend's hosts. They are in its group, and end with it."""

    def __init__(self, setup: protocol.Setup, folder: str) -> None:
        context = ProcessContext(folder, child_environment() | _ONE_THREAD)
        arguments = [msgspec.json.encode(setup).decode()]
        super().__init__("paceline.grammar.host_main", None, context, arguments)
        self.channel.socket.setblocking(False)
        self.watched = WatchedProcess(self.pid)
        self.has_loaded = False  # until then it may be waiting for the model hub

    def new_host(self) -> Channel[protocol.Event]:
        """Returns at once. The host says `Started` when the launcher has loaded and forked."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):  # on a failure, the channel finds its other end closed
            socket.send_fds(self.channel.socket, [b"h"], [theirs.fileno()])
        return Channel(ours, protocol.Event, _READ_SIZE)

    def close(self) -> None:
        self.hang_up(0)
        self.wait_until_gone()
        self.channel.close()
