"""Carries messages to and from the ranks, and notices one that has died, frozen or got stuck."""

import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol

from paceline import exceptions
from paceline.config.parallel import Place
from paceline.distributed import wire
from paceline.exceptions import EngineDeadError
from paceline.process import Channel, Poller, encode

# Time limits count the supervisor's own ticks, so that a pause of the whole machine, or of the
# supervisor's caller, is not held against a rank.
_TICK_S = 0.25
_SILENT_SHARE = 0.25  # of the timeout, for a rank that does not even answer a ping
_SILENT_AT_START_S = 120.0  # loading a large library holds the GIL
_COMPUTING_FACTOR = 15  # a long prompt on a CPU shows no progress, so it gets this much more time
_EXIT_GRACE_S = 5.0
_SHUT_DOWN = "The engine has been shut down. Start a new one."


class StepFailed(RuntimeError):
    """A rank raised an exception, so the ranks were out of step and have been stopped."""


class RankHandle:
    """One rank's two channels. Pings have their own, so that a long step does not delay them."""

    def __init__(
        self, place: Place, where: str, commands: Channel[wire.Event], pings: Channel[wire.Pong]
    ) -> None:
        self.place, self.commands, self.pings = place, commands, pings
        self.name = f"Rank {place.rank} ({where})"
        self.pong = wire.Pong(0, "working", False)
        self.silent_ticks = 0  # since the ping that it has yet to answer


class RankGroup(Protocol):
    """Ranks that have been started, as local processes or as Ray actors."""

    ranks: list[RankHandle]

    def describe_exit(self, rank: int) -> str:
        """What ended a rank whose socket has closed, as in "was killed"."""

    def stop(self, grace_s: float) -> None:
        """Give the ranks that long to exit, end them, and close their channels."""


class Supervisor:
    """When a rank dies, freezes or fails, all are stopped, and every call raises from then on.

    No call blocks on one rank, so a frozen rank cannot hide what happens to the others.
    """

    def __init__(
        self, group: RankGroup, timeout_s: float, on_event: Callable[[int, wire.Event], None]
    ) -> None:
        self.ranks, self._group, self._on_event = group.ranks, group, on_event
        self.has_started = False
        self.is_polling = False  # while this is true, a KeyboardInterrupt loses no message
        self._timeout_s = timeout_s
        self._owner_pid = os.getpid()
        self._poller = Poller[RankHandle]()
        for rank in self.ranks:
            self._poller.add(rank.commands, rank)
            self._poller.add(rank.pings, rank)
        self._next_tick = 0.0
        # A rank's report that it lost a peer, and when to raise it if no better cause has shown.
        self._lost_peer: tuple[float, str] | None = None
        self._ending: str | None = None

    def send(self, ranks: Iterable[RankHandle], *commands: wire.Command) -> None:
        self.require_alive()
        data = b"".join(map(encode, commands))
        for rank in ranks:
            rank.commands.write(data)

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
                before, progress = progress, sum(rank.pong.progress for rank in self.ranks)
                slack = _COMPUTING_FACTOR if any(r.pong.is_computing for r in self.ranks) else 1
                stalled_s = stalled_s + _TICK_S / slack if progress == before else 0.0
                if stalled_s >= self._timeout_s and not is_done():
                    self._fail_as_stuck()
        return True

    def pump(self, wait_s: float) -> bool:
        """Send and receive whatever is ready. Returns whether a tick has passed."""
        self.require_alive()
        self.is_polling = True
        ready = self._poller.wait(min(wait_s, max(self._next_tick - time.monotonic(), 0)))
        self.is_polling = False
        for channel, rank in self._poller.readable(ready):
            self._receive(rank, channel.receive())
        now = time.monotonic()
        if now < self._next_tick:
            return False
        self._next_tick = now + _TICK_S
        self._ping()
        if self._lost_peer is not None and now > self._lost_peer[0]:
            self._fail(self._lost_peer[1])
        return True

    def require_alive(self) -> None:
        if self._ending is not None:
            raise EngineDeadError(self._ending)

    def close(self, *, gently: bool = True, reason: str = _SHUT_DOWN) -> None:
        if self._ending is not None or os.getpid() != self._owner_pid:  # a fork does not own them
            return
        self._ending = reason
        for rank in self.ranks:
            rank.commands.hang_up()
        self._group.stop(_EXIT_GRACE_S if gently else 0)

    def _receive(self, rank: RankHandle, messages: list[Any] | None) -> None:
        if messages is None:
            self._fail(f"{rank.name} {self._group.describe_exit(rank.place.rank)}.")
        for message in messages:
            if isinstance(message, wire.Pong):
                rank.pong, rank.silent_ticks = message, 0
            elif isinstance(message, wire.Failed):
                self._note_failure(rank, message)
            else:
                self._on_event(rank.place.rank, message)

    def _note_failure(self, rank: RankHandle, failed: wire.Failed) -> None:
        message = f"{rank.name} failed with {failed.kind}: {failed.message.rstrip('.')}."
        if failed.blames_peer:  # wait for the peer's exit or silence, which names the cause
            patience = _SILENT_SHARE * self._timeout_s + 4 * _TICK_S
            self._lost_peer = self._lost_peer or (time.monotonic() + patience, message)
        elif not self.has_started and hasattr(exceptions, failed.kind):  # such as a bad option
            self.close(gently=False, reason=message)
            raise failed.as_error()
        elif self.has_started:
            self.close(gently=False, reason=message)
            raise StepFailed(message)
        else:
            self._fail(message)

    def _ping(self) -> None:
        limit_s = _SILENT_SHARE * self._timeout_s if self.has_started else _SILENT_AT_START_S
        for rank in self.ranks:
            if rank.silent_ticks * _TICK_S > max(limit_s, 1):
                self._fail(
                    f"{rank.name} has not answered for {max(limit_s, 1):g} s: it is frozen, or "
                    "its machine cannot be reached."
                )
            if not rank.silent_ticks:
                rank.pings.send(None)
            rank.silent_ticks += 1

    def _fail_as_stuck(self) -> NoReturn:
        """Names the ranks that are working. The others are probably only waiting for them."""
        states = [rank.pong.state for rank in self.ranks]
        state = next(state for state in ("working", "waiting", "idle") if state in states)
        names = " and ".join(rank.name for rank in self.ranks if rank.pong.state == state)
        self._fail(
            f"{names} made no progress in a step for {self._timeout_s:g} s. "
            "If steps may take that long, raise distributed_timeout_seconds."
        )

    def _fail(self, reason: str) -> NoReturn:
        self.close(gently=False, reason=reason)
        raise EngineDeadError(self._ending)
