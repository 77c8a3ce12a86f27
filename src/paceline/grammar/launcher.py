"""The engine's handles on grammar processes. No call here blocks."""

import os
import signal
import socket
import subprocess
from contextlib import suppress

import msgspec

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


class Link:
    """The socket to one host. Closing it ends the host."""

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

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def new_host(self) -> Link:
        """The link can be written to at once, even while the launcher is still loading."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):  # on a failure, the link finds its other end closed
            socket.send_fds(self._socket, [b"h"], [theirs.fileno()])
        return Link(ours)

    def close(self) -> None:
        self._socket.close()
        if os.getpid() == self._owner_pid and not self.has_exited():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
