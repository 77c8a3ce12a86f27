"""The executor's ends of its ranks' sockets. Nothing here blocks on any one rank."""

import math
import os
import select
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NoReturn, Protocol

from paceline import exceptions
from paceline.config.parallel import Place
from paceline.exceptions import EngineDeadError
from paceline.executor import wire
from paceline.framing import Inbox, flush, frame

# Time is counted in ticks of the executor's own, so that a pause of the whole machine, or of the
# executor's caller, is not held against a rank.
_TICK_S = 0.25
_SILENT_SHARE = 0.25  # of the timeout, for a rank that does not even answer a ping
_SILENT_AT_START_S = 120.0  # loading a large library holds the GIL
_COMPUTING_FACTOR = 15  # a long prompt on a CPU shows no progress, and yet is no fault
_EXIT_GRACE_S = 5.0
_SHUT_DOWN = "The engine has been shut down. Start a new one."


class StepFailed(RuntimeError):
    """A rank raised an exception, so the ranks were out of step and have been stopped."""


class Link:
    """One rank's two sockets: for commands and events, and for pings."""

    def __init__(self, place: Place, where: str, commands: socket.socket, pings: socket.socket):
        self.place, self.commands, self.pings = place, commands, pings
        self.name = f"Rank {place.rank} ({where})"
        self.outbox = bytearray()
        self.events = Inbox[wire.Event](wire.Event)
        self.pongs = Inbox[wire.Pong](wire.Pong)
        self.pong = wire.Pong(0, "working", False)
        self.silent_ticks = 0  # since the ping that it has yet to answer
        commands.setblocking(False)
        pings.setblocking(False)


class Launch(Protocol):
    """Ranks that have been started somewhere."""

    links: list[Link]

    def describe_exit(self, rank: int) -> str:
        """What ended a rank whose socket has closed, as in "was killed"."""

    def stop(self, grace_s: float) -> None:
        """Give the ranks that long to exit, and then end them."""


class Team:
    """When a rank dies, freezes or fails, all are stopped, and every call raises from then on."""

    def __init__(
        self, launch: Launch, timeout_s: float, on_event: Callable[[int, wire.Event], None]
    ) -> None:
        self.links, self._launch, self._on_event = launch.links, launch, on_event
        self.has_started = False
        self.is_polling = False  # an interrupt that lands now loses nothing
        self._timeout_s = timeout_s
        self._owner_pid = os.getpid()
        self._poll = select.poll()
        self._sockets: dict[int, tuple[Link, socket.socket]] = {}
        for link in self.links:
            for connection in (link.commands, link.pings):
                self._sockets[connection.fileno()] = link, connection
                self._poll.register(connection, select.POLLIN)
        self._next_tick = 0.0
        self._secondhand: tuple[float, str] | None = None  # when to believe a rank, and its word
        self._ending: str | None = None

    def send(self, links: Iterable[Link], *commands: wire.Command) -> None:
        self.require_alive()
        data = b"".join(map(frame, commands))
        for link in links:
            was_empty = not link.outbox
            link.outbox += data
            if was_empty:
                self._flush(link)

    def wait(
        self, is_done: Callable[[], object], *, is_step: bool = False, limit_s: float | None = None
    ) -> bool:
        """False if `limit_s` passes first. A step must keep making progress."""
        deadline = math.inf if limit_s is None else time.monotonic() + limit_s
        progress, stalled_s = -1, 0.0
        while not is_done():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if self.pump(min(left, _TICK_S)) and is_step:
                before, progress = progress, sum(link.pong.progress for link in self.links)
                slack = _COMPUTING_FACTOR if any(k.pong.is_computing for k in self.links) else 1
                stalled_s = stalled_s + _TICK_S / slack if progress == before else 0.0
                if stalled_s >= self._timeout_s and not is_done():
                    self._fail_as_stuck()
        return True

    def pump(self, wait_s: float) -> bool:
        """Move whatever is ready. Returns whether a tick has passed."""
        self.require_alive()
        self.is_polling = True
        ready = self._poll.poll(1000 * min(wait_s, max(self._next_tick - time.monotonic(), 0)))
        self.is_polling = False
        for descriptor, flags in ready:
            link, connection = self._sockets[descriptor]
            if flags & select.POLLOUT:
                self._flush(link)
            if flags & ~select.POLLOUT:
                self._receive(link, connection)
        now = time.monotonic()
        if now < self._next_tick:
            return False
        self._next_tick = now + _TICK_S
        self._ping()
        if self._secondhand is not None and now > self._secondhand[0]:
            self._fail(self._secondhand[1])
        return True

    def require_alive(self) -> None:
        if self._ending is not None:
            raise EngineDeadError(self._ending)

    def close(self, *, gently: bool = True, reason: str = _SHUT_DOWN) -> None:
        if self._ending is not None or os.getpid() != self._owner_pid:  # or a forked copy
            return
        self._ending = reason
        try:
            for link in self.links:
                with suppress(OSError):
                    link.commands.shutdown(socket.SHUT_RDWR)
            self._launch.stop(_EXIT_GRACE_S if gently else 0)
        finally:
            for _, connection in self._sockets.values():
                connection.close()

    def _flush(self, link: Link) -> None:
        flush(link.commands, link.outbox)
        self._poll.modify(link.commands, select.POLLIN | (select.POLLOUT if link.outbox else 0))

    def _receive(self, link: Link, connection: socket.socket) -> None:
        messages = (link.pongs if connection is link.pings else link.events).receive(connection)
        if messages is None:
            self._fail(f"{link.name} {self._launch.describe_exit(link.place.rank)}.")
        for message in messages:
            if isinstance(message, wire.Pong):
                link.pong, link.silent_ticks = message, 0
            elif isinstance(message, wire.Failed):
                self._note_failure(link, message)
            else:
                self._on_event(link.place.rank, message)

    def _note_failure(self, link: Link, failed: wire.Failed) -> None:
        message = f"{link.name} failed with {failed.kind}: {failed.message.rstrip('.')}."
        if failed.blames_peer:  # the peer's own end, or its silence, will say more
            patience = _SILENT_SHARE * self._timeout_s + 4 * _TICK_S
            self._secondhand = self._secondhand or (time.monotonic() + patience, message)
        elif not self.has_started and hasattr(exceptions, failed.kind):  # a refusal
            self.close(gently=False, reason=message)
            raise failed.as_error()
        elif self.has_started:
            self.close(gently=False, reason=message)
            raise StepFailed(message)
        else:
            self._fail(message)

    def _ping(self) -> None:
        limit_s = _SILENT_SHARE * self._timeout_s if self.has_started else _SILENT_AT_START_S
        for link in self.links:
            if link.silent_ticks * _TICK_S > max(limit_s, 1):
                self._fail(
                    f"{link.name} has not answered for {max(limit_s, 1):g} s: it is frozen, or "
                    "its machine cannot be reached."
                )
            if not link.silent_ticks:
                with suppress(OSError):
                    link.pings.send(b"?")
            link.silent_ticks += 1

    def _fail_as_stuck(self) -> NoReturn:
        """Those that wait for another rank, or for a command, are not to blame."""
        states = [link.pong.state for link in self.links]
        state = next(state for state in ("working", "waiting", "idle") if state in states)
        names = " and ".join(link.name for link in self.links if link.pong.state == state)
        self._fail(
            f"{names} made no progress in a step for {self._timeout_s:g} s. "
            "If steps may take that long, raise distributed_timeout_seconds."
        )

    def _fail(self, reason: str) -> NoReturn:
        self.close(gently=False, reason=reason)
        raise EngineDeadError(self._ending)
