"""The engine process: `python -m paceline.api.engine_main SOCKET_FD PARENT_PID NEEDS_TORCH`."""

import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from paceline.api import wire
from paceline.api.model_version import start_engine
from paceline.children import decode_options, encode_error
from paceline.exceptions import EngineDeadError, PacelineError
from paceline.framing import READ_SIZE, Inbox, frame
from paceline.heap import import_torch

if TYPE_CHECKING:
    from paceline.engine.core import Engine
    from paceline.grammar.service import CompiledGrammar

logger = logging.getLogger("paceline.api.engine_main")


class _ParentGone(Exception):
    pass


class _Parent:
    """Sending blocks while the parent is not reading, which pauses the engine."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._inbox = Inbox[wire.Command](wire.Command)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def receive(self, wait: bool) -> list[wire.Command]:
        commands: list[wire.Command] = []
        while self._poll.poll(None if wait and not commands else 0):
            data = b""
            with suppress(ConnectionError):
                data = self._socket.recv(READ_SIZE)
            if not data:
                raise _ParentGone
            commands += self._inbox.feed(data)
        return commands

    def send(self, event: wire.Event) -> None:
        try:
            self._socket.sendall(frame(event))
        except ConnectionError:
            raise _ParentGone from None


class _Session:
    """One engine, doing as its parent says."""

    def __init__(self, engine: "Engine", parent: _Parent) -> None:
        self._engine = engine
        self._parent = parent
        self._checks: dict[int, CompiledGrammar] = {}  # by ticket, until the parent has been told

    def turn(self) -> None:
        engine, parent, checks = self._engine, self._parent, self._checks
        has_news = engine.has_work()
        for command in parent.receive(wait=not has_news):
            has_news |= not isinstance(command, wire.Ping)
            self._obey(command)
        # With no work a step does nothing, and the parent still learns that the load has gone.
        if has_news:
            parent.send(wire.Stepped(engine.step(), engine.stats()))
        if checks:
            for ticket in [ticket for ticket, grammar in checks.items() if not grammar.is_pending]:
                parent.send(wire.Answer(ticket, checks.pop(ticket).error))

    def _obey(self, command: wire.Command) -> None:
        if isinstance(command, wire.Add):
            for sequence in command.sequences():
                self._engine.add(sequence)
        elif isinstance(command, wire.Abort):
            self._engine.abort(command.sequence_ids)
        elif isinstance(command, wire.Ask):
            self._answer(command.ticket, command.question)
        elif isinstance(command, wire.Withdraw):
            if grammar := self._checks.pop(command.ticket, None):
                self._engine.grammars.abandon(grammar)
        else:
            self._engine.check_health()
            self._parent.send(wire.Pong())

    def _answer(self, ticket: int, question: wire.Question) -> None:
        engine, send = self._engine, self._parent.send
        if isinstance(question, wire.CheckGrammar):
            self._checks[ticket] = engine.grammars.compile(question.grammar)
        elif isinstance(question, wire.CheckAdapter):
            send(wire.Answer(ticket, engine.check_adapter(question.adapter)))
        elif isinstance(question, wire.ResetPrefixCache):
            send(wire.Answer(ticket, engine.reset_prefix_cache()))
        else:
            arguments = question.method, question.timeout, tuple(question.args), question.kwargs
            try:
                send(wire.Answer(ticket, engine.collective_rpc(*arguments)))
            except (EngineDeadError, _ParentGone):
                raise
            except Exception as error:
                send(wire.Answer(ticket, error=wire.Failed(*encode_error(error))))


def _serve(parent: _Parent, cleanup: ExitStack) -> None:
    [start] = parent.receive(wait=True)
    assert isinstance(start, wire.Start)
    logging.getLogger("paceline").setLevel(start.log_level)
    engine, files = start_engine(decode_options(start.options), start.replica, start.files)
    cleanup.callback(engine.shutdown)
    gc.freeze()  # a full collection would walk all of torch between two steps
    parent.send(wire.Ready(engine.info, files))
    session = _Session(engine, parent)
    while True:
        session.turn()


def _exit_with(parent_pid: int) -> None:
    """The socket's end is seen only between steps; this also ends a long load or a hung step."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def _failure(error: Exception) -> wire.Failed:
    message = str(error)
    if not isinstance(error, PacelineError):
        logger.error("The engine failed.", exc_info=error)
        message = f"The engine failed with {type(error).__name__}: {error}"
    return wire.Failed(*encode_error(error, message))


def main() -> None:
    # A service manager signals every process, and the parent needs this one in order to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    descriptor, parent_pid, needs_torch = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_exit_with, args=(parent_pid,), daemon=True).start()
    parent, status = _Parent(socket.socket(fileno=descriptor)), 0
    cleanup = ExitStack()
    try:
        if needs_torch:
            import_torch()  # while the parent asks the hub for the model's commit
        _serve(parent, cleanup)
    except _ParentGone:
        pass
    except Exception as error:
        status = 1
        with suppress(_ParentGone):
            parent.send(_failure(error))
    with suppress(Exception):  # last, because a failed device may fail again, or hang
        cleanup.close()
    sys.stdout.flush()
    os._exit(status)  # the engine is released; unloading torch would only keep the parent waiting


if __name__ == "__main__":
    main()
