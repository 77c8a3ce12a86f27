"""Starts ranks as children of this process."""

import os
import socket
import tempfile
from contextlib import ExitStack

from msgspec.structs import replace

from paceline.config.parallel import Place
from paceline.distributed import wire
from paceline.distributed.supervisor import RankHandle
from paceline.process import Channel, Child, ProcessContext


class LocalProcesses:
    def __init__(self, places: list[Place]) -> None:
        self.ranks: list[RankHandle] = []
        self._children: list[Child[wire.Event]] = []
        self._held = ExitStack()
        try:
            store, descriptor = self._store()
            for place in places:
                self._start(replace(place, store=store), descriptor)
        except BaseException:
            self.stop(0)
            raise

    def describe_exit(self, rank: int) -> str:
        return self._children[rank].how_it_ended(wait_s=1) or "closed its socket"

    def stop(self, grace_s: float) -> None:
        with self._held:
            for child in self._children:
                child.hang_up(grace_s)
            for child in self._children:
                child.wait_until_gone()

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
        ours, theirs = socket.socketpair()
        pings = Channel[wire.Pong](self._held.enter_context(ours), wire.Pong)
        with theirs:
            module, passed = "paceline.distributed.rank_main", [theirs.fileno(), store]
            child = Child[wire.Event](module, wire.Event, ProcessContext.now(), passed[:1], passed)
        self._children.append(child)
        self._held.callback(child.channel.close)
        self.ranks.append(RankHandle(place, f"process {child.pid}", child.channel, pings))
