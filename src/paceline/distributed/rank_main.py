"""A rank's process: it runs one worker, as the executor's commands say."""

import gc
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from paceline.distributed import wire
from paceline.distributed.local_worker import start_worker
from paceline.exceptions import PacelineError, ValidationError
from paceline.process import Channel, encode, run_child
from paceline.process.payloads import decode_options
from paceline.worker import rpc
from paceline.worker.protocol import PendingResult

if TYPE_CHECKING:
    from paceline.worker.worker import Worker

logger = logging.getLogger("paceline.distributed.rank_main")

_BUSY_CPU_S = 0.02  # of processor time between two pings, for a rank to count as computing


class Rank:
    """Obeys the executor until it closes the socket. Any failure in a step is final."""

    def __init__(self, commands: Channel[wire.Command], pings: Channel[None]) -> None:
        self._channel = commands
        self._pings = pings
        self._worker: Worker | None = None
        self._pending: PendingResult | None = None
        self._num_obeyed = 0
        self._is_idle = False

    def serve(self) -> None:
        threading.Thread(target=self._answer_pings, daemon=True).start()
        commands = self._commands()
        try:
            for command in commands:
                self._obey(command)
                self._num_obeyed += 1
        except Exception as error:
            self._report(error)
            # If this rank left now, its peers would report the loss and hide the real error.
            for _ in commands:
                pass
        if self._worker is not None:
            with suppress(Exception):  # a failed device may fail again
                self._worker.shutdown()

    def _answer_pings(self) -> None:
        """On a thread of its own. It also ends the process once the executor has gone."""
        used = time.process_time()
        for _ in self._pings:
            before, used = used, time.process_time()
            self._pings.send(self._pong(used - before > _BUSY_CPU_S))
        os._exit(1)

    def _pong(self, is_busy: bool) -> wire.Pong:
        worker = self._worker
        activity = worker.ranks.activity if worker and worker.ranks else None
        progress = self._num_obeyed + (activity.num_exchanges if activity else 0)
        if self._is_idle or (activity and activity.is_waiting):
            return wire.Pong(progress, "idle" if self._is_idle else "waiting", False)
        uses_host = worker is not None and worker.info.uses_host
        return wire.Pong(progress, "working", is_busy and uses_host)

    def _commands(self) -> Iterator[wire.Command]:
        while True:
            self._is_idle = True
            commands = self._channel.receive()
            self._is_idle = False
            if commands is None:
                return
            yield from commands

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
            if self._pending is not None:  # the sampler needs the last tokens for this draw
                self._pending()
            self._pending = worker.sample(command.masks or None)
        elif isinstance(command, wire.Read):
            pending, self._pending = self._pending, None
            assert pending is not None
            self._channel.send(wire.Stepped(pending()))
        elif isinstance(command, wire.Transfer):
            worker.start_transfers(command.transfers)
        elif isinstance(command, wire.Poll):
            self._channel.send(wire.Polled(worker.take_outcomes()))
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
        self._channel.send(wire.Ready(worker.info, forward_waits))

    def _answer(self, question: wire.Call | wire.LoadAdapter, call: Callable[[], Any]) -> None:
        try:
            data = _plain(wire.Answer(question.query_id, call()))
        except Exception as error:
            data = encode(wire.Answer(question.query_id, error=wire.Failed.of(error)))
        self._channel.write(data)

    def _report(self, error: Exception) -> None:
        # Compared by name, since importing the class needs torch, which may be what failed.
        blames_peer = type(error).__name__ == "PeerLost"
        if not isinstance(error, PacelineError | ConnectionError) and not blames_peer:
            logger.error("A rank failed.", exc_info=error)
        self._channel.send(wire.Failed.of(error, blames_peer=blames_peer))


def _plain(answer: wire.Answer) -> bytes:
    try:
        return encode(answer)
    except (TypeError, OverflowError) as error:
        raise ValidationError(f"collective_rpc can return plain data only: {error}") from None


def main(commands: Channel[wire.Command], pings: str) -> None:
    os.set_inheritable(int(pings), False)
    Rank(commands, Channel(socket.socket(fileno=int(pings)), None)).serve()


if __name__ == "__main__":
    run_child(main, wire.Command)
