"""The engine process, which `EngineProcess` starts."""

import gc
import logging
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from paceline.exceptions import EngineDeadError, PacelineError
from paceline.process import Channel, run_child
from paceline.process.heap import collector_paused, import_torch
from paceline.process.payloads import decode_options
from paceline.replicas import wire
from paceline.replicas.model_version import start_engine

if TYPE_CHECKING:
    from paceline.engine.core import Engine
    from paceline.grammar.service import CompiledGrammar

logger = logging.getLogger("paceline.replicas.engine_main")


class _Session:
    """One engine, doing as its parent says. Sending blocks while the parent is not reading."""

    def __init__(self, engine: "Engine", parent: Channel[wire.Command]) -> None:
        self._engine = engine
        self._parent = parent
        self._checks: dict[int, CompiledGrammar] = {}  # by query_id, until the parent has been told

    def turn(self) -> bool:
        """Obey what has arrived, and take one step. False once the parent has gone."""
        engine, parent, checks = self._engine, self._parent, self._checks
        has_news = engine.has_work()
        if (commands := parent.receive_all(wait=not has_news)) is None:
            return False
        for command in commands:
            has_news |= not isinstance(command, wire.Ping)
            self._obey(command)
        # With no work a step does nothing, and the parent still learns that the load has gone.
        if has_news:
            parent.send(wire.Stepped(engine.step(), engine.stats()))
        for query_id, grammar in list(checks.items()):
            if not grammar.is_pending:
                parent.send(wire.Answer(query_id, checks.pop(query_id).error))
        return True

    def _obey(self, command: wire.Command) -> None:
        if isinstance(command, wire.Add):
            for sequence in command.sequences():
                self._engine.add(sequence)
        elif isinstance(command, wire.Abort):
            self._engine.abort(command.sequence_ids)
        elif isinstance(command, wire.Ask):
            self._answer(command.query_id, command.query)
        elif isinstance(command, wire.Withdraw):
            if grammar := self._checks.pop(command.query_id, None):
                self._engine.grammars.abandon(grammar)
        elif isinstance(command, wire.Hold):
            self._engine.is_held = command.is_held
        elif isinstance(command, wire.Empty):
            self._engine.empty()
        else:
            self._engine.check_health()
            self._parent.send(wire.Pong())

    def _answer(self, query_id: int, query: wire.Query) -> None:
        engine, send = self._engine, self._parent.send
        if isinstance(query, wire.CheckGrammar):
            self._checks[query_id] = engine.grammars.compile(query.grammar)
        elif isinstance(query, wire.CheckAdapter):
            send(wire.Answer(query_id, engine.check_adapter(query.adapter)))
        elif isinstance(query, wire.ResetPrefixCache):
            send(wire.Answer(query_id, engine.reset_prefix_cache()))
        elif isinstance(query, wire.Drain):
            send(wire.Stepped(engine.step(), engine.stats()))
            send(wire.Answer(query_id))
        else:
            try:
                send(wire.Answer(query_id, self._call_workers(query)))
            except EngineDeadError:
                raise
            except Exception as error:
                send(wire.Answer(query_id, error=wire.Failed.of(error)))

    def _call_workers(self, call: wire.CallWorkers | wire.Control) -> list[object]:
        engine = self._engine
        if isinstance(call, wire.Control):
            return engine.control(call.command)
        try:
            return engine.collective_rpc(
                call.method, call.timeout, tuple(call.args), call.kwargs, call.read_only
            )
        finally:
            if engine.is_updating:
                self._parent.send(wire.Updating())


def _serve(parent: Channel[wire.Command], cleanup: ExitStack) -> None:
    if (commands := parent.receive_all(wait=True)) is None:
        return
    [start] = commands
    assert isinstance(start, wire.Start)
    logging.getLogger("paceline").setLevel(start.log_level)
    engine, files = start_engine(decode_options(start.options), start.replica, start.files)
    cleanup.callback(engine.shutdown)
    gc.freeze()  # a full collection would walk all of torch between two steps
    parent.send(wire.Ready(engine.info, files))
    session = _Session(engine, parent)
    while session.turn():
        pass


def _import_engine(platforms: tuple[str, ...]) -> None:
    """What fails here is left to fail again, for a model that needs it."""
    with collector_paused(), suppress(Exception):
        import_module("paceline.engine.core")
        import_module("paceline.worker.worker")
        from paceline.platforms.registry import preload_platform

        for name in platforms:
            preload_platform(name)
    gc.freeze()  # a full collection would walk all of torch during the start


def _failure(error: Exception) -> wire.Failed:
    message = str(error)
    if not isinstance(error, PacelineError):
        logger.error("The engine failed.", exc_info=error)
        message = f"The engine failed with {type(error).__name__}: {error}"
    return wire.Failed.of(error, message)


def main(parent: Channel[wire.Command], needs_torch: str, *platforms: str) -> int:
    cleanup, status = ExitStack(), 0
    try:
        if int(needs_torch):
            import_torch()  # while the parent asks the hub for the model's commit
        if platforms:
            _import_engine(platforms)
        _serve(parent, cleanup)
    except Exception as error:
        status = 1
        parent.send(_failure(error))
    with suppress(Exception):  # last, because a failed device may fail again, or hang
        cleanup.close()
    return status


if __name__ == "__main__":
    run_child(main, wire.Command)
