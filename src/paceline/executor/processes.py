"""Starts ranks as children of this process. Their sockets have no address."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from paceline.children import child_environment, describe_status, module_command
from paceline.config.parallel import Place
from paceline.executor.team import Link


class LocalProcesses:
    def __init__(self, places: list[Place]) -> None:
        self.links: list[Link] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._held = ExitStack()
        try:
            store, descriptor = self._store()
            for place in places:
                self._start(replace(place, store=store), descriptor)
        except BaseException:
            self.stop(0)
            raise

    def describe_exit(self, rank: int) -> str:
        try:
            return describe_status(self._processes[rank].wait(1))
        except subprocess.TimeoutExpired:
            return "closed its socket"

    def stop(self, grace_s: float) -> None:
        deadline = time.monotonic() + grace_s
        with self._held:
            for process in self._processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.wait()

    def _store(self) -> tuple[str, int]:
        """A file for the ranks to meet in. With no name, it cannot be left behind."""
        has_proc = os.path.isdir("/proc/self/fd")
        if has_proc:
            file = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            return f"/proc/self/fd/{file.fileno()}", file.fileno()
        folder = self._held.enter_context(tempfile.TemporaryDirectory())
        named = self._held.enter_context(open(os.path.join(folder, "store"), "wb"))  # noqa: SIM115
        return named.name, named.fileno()

    def _start(self, place: Place, store: int) -> None:
        with ExitStack() as theirs:
            pairs = socket.socketpair(), socket.socketpair()
            ours = [self._held.enter_context(pair[0]) for pair in pairs]
            descriptors = [theirs.enter_context(pair[1]).fileno() for pair in pairs]
            lifeline, our_end = os.pipe()
            theirs.callback(os.close, lifeline)
            self._held.callback(os.close, our_end)
            process = subprocess.Popen(
                module_command("paceline.executor.rank_main", *descriptors, lifeline, os.getpid()),
                pass_fds=[*descriptors, lifeline, store],
                stdin=subprocess.DEVNULL,
                env=child_environment(),
                start_new_session=True,  # the terminal's Ctrl-C is the parent's to handle
            )
        self._processes.append(process)
        self.links.append(Link(place, f"process {process.pid}", *ours))
