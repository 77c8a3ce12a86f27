"""A rank's process: `python -m paceline.executor.rank_main COMMANDS WATCH LIFELINE PARENT_PID`."""

import fcntl
import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from paceline.children import decode_options
from paceline.exceptions import PacelineError, ValidationError
from paceline.executor import wire
from paceline.executor.local_worker import start_worker
from paceline.framing import READ_SIZE, Inbox, frame
from paceline.worker import rpc
from paceline.worker.protocol import PendingResult

if TYPE_CHECKING:
    from paceline.worker.worker import Worker

logger = logging.getLogger("paceline.executor.rank_main")

_BUSY_CPU_S = 0.02  # between two pings


class Rank:
    """Obeys the executor until it closes the socket. Any failure in a step is final."""

    def __init__(self, commands: socket.socket) -> None:
        self._socket = commands
        self._worker: Worker | None = None
        self._pending: PendingResult | None = None
        self._num_obeyed = 0
        self._is_idle = False

    def serve(self) -> None:
        commands = self._commands()
        try:
            for command in commands:
                self._obey(command)
                self._num_obeyed += 1
        except Exception as error:
            self._report(error)
            for _ in commands:  # staying keeps the other ranks from reporting this one's absence
                pass
        if self._worker is not None:
            with suppress(Exception):  # a failed device may fail again
                self._worker.shutdown()

    def watch(self, pings: socket.socket, is_orphan: Callable[[], bool]) -> None:
        """On a thread of its own: answer pings, and end the process once the executor has gone."""
        poll, used = select.poll(), time.process_time()
        poll.register(pings, select.POLLIN)
        with suppress(OSError):
            while not is_orphan():
                if poll.poll(500):
                    if not pings.recv(1):
                        break
                    before, used = used, time.process_time()
                    pings.sendall(frame(self._pong(used - before > _BUSY_CPU_S)))
        os._exit(1)

    def _pong(self, is_busy: bool) -> wire.Pong:
        worker = self._worker
        activity = worker.ranks.activity if worker and worker.ranks else None
        progress = self._num_obeyed + (activity.num_exchanges if activity else 0)
        if self._is_idle or (activity and activity.is_waiting):
            return wire.Pong(progress, "idle" if self._is_idle else "waiting", False)
        return wire.Pong(progress, "working", is_busy and worker is not None and worker.uses_host)

    def _commands(self) -> Iterator[wire.Command]:
        inbox = Inbox[wire.Command](wire.Command)
        while True:
            self._is_idle, data = True, b""
            with suppress(ConnectionError):
                data = self._socket.recv(READ_SIZE)
            self._is_idle = False
            if not data:
                return
            yield from inbox.feed(data)

    def _obey(self, command: wire.Command) -> None:
        if isinstance(command, wire.Start):
            self._start(command)
            return
        worker = self._worker
        assert worker is not None
        if isinstance(command, wire.Forward):
            worker.feed_back(command.feedback)
            worker.forward(command.plan())
        elif isinstance(command, wire.Sample):
            if self._pending is not None:  # a sampler learns its own tokens by reading them
                self._pending()
            self._pending = worker.sample(command.masks or None)
        elif isinstance(command, wire.Read):
            pending, self._pending = self._pending, None
            assert pending is not None
            self._socket.sendall(frame(wire.Stepped(pending())))
        elif isinstance(command, wire.LoadAdapter):
            self._answer(command, partial(worker.load_adapter, command.slot, command.adapter))
        else:
            self._answer(
                command, lambda: rpc.bind(worker, command.method)(*command.args, **command.kwargs)
            )

    def _start(self, start: wire.Start) -> None:
        logging.getLogger("paceline").setLevel(start.log_level)
        self._worker = worker = start_worker(decode_options(start.options), start.place)
        gc.freeze()  # a full collection would walk all of torch between two steps
        forward_waits = worker.ranks is not None and worker.ranks.waits_on_host
        self._socket.sendall(frame(wire.Ready(worker.info, forward_waits)))

    def _answer(self, question: wire.Call | wire.LoadAdapter, call: Callable[[], Any]) -> None:
        try:
            data = _plain(wire.Answer(question.ticket, call()))
        except Exception as error:
            data = frame(wire.Answer(question.ticket, error=wire.Failed.from_error(error)))
        self._socket.sendall(data)

    def _report(self, error: Exception) -> None:
        blames_peer = type(error).__name__ == "PeerLost"  # by name, as torch may be what failed
        if not isinstance(error, PacelineError | ConnectionError) and not blames_peer:
            logger.error("A rank failed.", exc_info=error)
        with suppress(OSError):
            self._socket.sendall(frame(wire.Failed.from_error(error, blames_peer)))


def _plain(answer: wire.Answer) -> bytes:
    try:
        return frame(answer)
    except (TypeError, OverflowError) as error:
        raise ValidationError(f"collective_rpc can return plain data only: {error}") from None


def _die_with(lifeline: int) -> None:
    """Linux sends the signal when the pipe's other end closes, even to a frozen process."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    # A service manager signals every process, and the server needs its ranks in order to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    commands, pings, lifeline, parent_pid = map(int, sys.argv[1:])
    for descriptor in (commands, pings, lifeline):
        os.set_inheritable(descriptor, False)
    _die_with(lifeline)
    rank = Rank(socket.socket(fileno=commands))
    watched = socket.socket(fileno=pings), lambda: os.getppid() != parent_pid
    threading.Thread(target=rank.watch, args=watched, daemon=True).start()
    rank.serve()
    sys.stdout.flush()
    os._exit(0)  # the worker is released; unloading torch would only keep the parent waiting


if __name__ == "__main__":
    main()
