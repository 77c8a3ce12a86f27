"""One supervised engine: its process is replaced when it dies or stalls, and its requests go on."""

import asyncio
import itertools
import logging
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from msgspec.structs import replace

from paceline.config import EngineArgs
from paceline.config.checkpoint_files import Fingerprint
from paceline.config.parallel import num_engines, num_ranks
from paceline.exceptions import EngineAsleepError, EngineDeadError, ModelChangedError
from paceline.messages import EngineInfo, EngineRequest, EngineStats, RequestUpdate
from paceline.process import EXIT_GRACE_S
from paceline.replicas import wire
from paceline.replicas.engine_process import EngineProcess
from paceline.replicas.in_flight import InFlight, RestartBudget
from paceline.replicas.model_version import args_for_restart
from paceline.replicas.sleep import ASLEEP
from paceline.replicas.watchdog import Watchdog
from paceline.requests.request import Request
from paceline.transfer.commands import Adopt

if TYPE_CHECKING:
    from paceline.replicas.training import Training

logger = logging.getLogger(__name__)

State = Literal["serving", "restarting", "asleep", "waking", "stopped"]

_EXIT_POLL_S = 0.02
_MAX_BACKOFF_S = 15.0


class ReplicaStatus(NamedTuple):
    state: State | Literal["stalled"]  # stalled: half way to being replaced
    num_restarts: int
    stats: EngineStats
    info: EngineInfo


class Owner(Protocol):
    label: str  # what its lines in the log begin with

    def new_process(self) -> EngineProcess: ...

    def on_step(self, replica: "Replica", updates: list[RequestUpdate]) -> None: ...

    def on_ready(self, replica: "Replica") -> None:
        """A new engine has started, and is about to be given the open requests."""

    @property
    def training(self) -> "Training": ...

    def why_not_restart(self) -> str | None:
        """What a new engine would lack, if anything."""

    def on_emptied(self, replica: "Replica", poison: Request | None) -> None:
        """Its engine has gone, and the prefix cache with it."""

    def on_stopped(self, replica: "Replica", reason: str) -> None:
        """It will not be started again."""

    def on_error(self, error: Exception) -> None:
        """A fault in the front end."""


@dataclass
class _Pending:
    query: wire.Query
    answer: asyncio.Future[Any]
    num_failures: int = 0
    asked_at: float = field(default_factory=time.monotonic)

    @property
    def may_repeat(self) -> bool:
        if isinstance(self.query, wire.Control):
            return isinstance(self.query.command, Adopt)
        return not isinstance(self.query, wire.CallWorkers)


class Replica:
    """Runs on the event loop's callbacks. A task would tie it to one loop for life."""

    info: EngineInfo
    files: Fingerprint  # what its engine has loaded, or is to load

    def __init__(self, args: EngineArgs, index: int, owner: Owner) -> None:
        self.index = index
        self.state: State = "serving"
        self.stats = self._past_stats = EngineStats()
        self.num_restarts = 0
        self.wake_error: Exception | None = None
        self.args = args
        self._owner = owner
        self._budget = RestartBudget(args.max_engine_restarts)
        self._pending: dict[int, _Pending] = {}
        self._query_ids = itertools.count()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._starting = threading.RLock()  # `hang_up` can come from any thread
        self._is_closed = False
        self._leaving: EngineProcess | None = None  # must exit before the next one starts
        self._failure: str | None = None  # why it is leaving, if it said so or was told to
        self._files_differ = False  # whether the last start found other files
        self._start_at = self._backoff_s = 0.0
        self._started = time.monotonic()
        self._process: EngineProcess | None = owner.new_process()

    def load(self) -> None:
        """Have the first process load the model that `args` name by now."""
        assert self._process is not None
        self._process.load(self.args, self.index, None)

    def wait_until_ready(self) -> None:
        assert self._process is not None
        ready = self._process.wait_until_ready()
        self.info, self.files = ready.info, ready.files
        self._process.find_descendants()
        self._start_s = time.monotonic() - self._started
        self.args = args_for_restart(self.args, self.info)
        self._watchdog = self._new_watchdog()
        self.in_flight = InFlight(self._add, self.info.max_num_seqs * self.info.num_replicas)

    @property
    def is_healthy(self) -> bool:
        return self.state == "serving" and not self._watchdog.is_worried

    @property
    def has_process(self) -> bool:
        return self._process is not None or self._leaving is not None

    def status(self) -> ReplicaStatus:
        is_stalled = self.state == "serving" and not self.is_healthy
        state: State | Literal["stalled"] = "stalled" if is_stalled else self.state
        if state == "serving" and self._owner.training.is_asleep:
            state = "asleep"
        info, count = self.info, self.info.num_replicas
        if count > 1:  # the stats add up their loads, so this adds up their sizes
            blocks, seqs = count * info.num_blocks, count * info.max_num_seqs
            info = replace(info, num_blocks=blocks, max_num_seqs=seqs)
        return ReplicaStatus(state, self.num_restarts, self.stats, info)

    def join_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        if self._process is not None:
            self._process.channel.join_loop(loop, self._read)
        self._set_timer()

    def notice_exit(self) -> None:
        """If the process has exited, handle that now and not when the loop next polls."""
        if (process := self._process) is not None and process.has_exited():
            process.hang_up()
            while process is self._process and not self._is_closed:
                self._read()  # read everything that it sent before it exited

    def abort(self, sequence_ids: list[str]) -> None:
        if sequence_ids:
            self._send(wire.Abort(sequence_ids))

    async def ask(self, query: wire.Query) -> Any:
        """During a restart, the next engine answers."""
        query_id = next(self._query_ids)
        try:
            return await self._post(query_id, query)
        except asyncio.CancelledError:
            if isinstance(query, wire.CheckGrammar) and query_id in self._pending:
                del self._pending[query_id]
                self._send(wire.Withdraw(query_id))
            raise

    def post(self, query: wire.Query) -> asyncio.Future[Any]:
        """As `ask`, but the query is sent before this returns."""
        return self._post(next(self._query_ids), query)

    def hold(self, is_held: bool) -> None:
        self._send(wire.Hold(is_held))

    def empty(self) -> None:
        """For a held and drained engine. Its requests are added again, with their output so far."""
        if self.state == "serving":
            self._send(wire.Empty())
            self.in_flight.pause()
            self.in_flight.resume()

    def sleep(self) -> None:
        if self.state != "stopped":
            self.state = "asleep"
            self._dismiss(EXIT_GRACE_S)
            self.in_flight.pause()
            self._fail_queries(EngineAsleepError(ASLEEP))
            self._owner.on_emptied(self, None)

    def wake(self, files: Fingerprint) -> None:
        """The state is then "waking" until it is "serving", or "asleep" with a `wake_error`."""
        if self.state == "asleep":
            self.state, self.wake_error, self._start_at = "waking", None, 0.0
            self.files = files
            self._set_timer()

    def hang_up(self, grace_s: float = EXIT_GRACE_S) -> list[EngineProcess]:
        """Tell its processes to end, and start no more. Any thread may call this."""
        with self._starting:
            self._is_closed = True
            processes = [p for p in (self._process, self._leaving) if p is not None]
        for process in processes:
            process.hang_up(grace_s)
        return processes

    def close(self, reason: str) -> None:
        """On the loop's thread, once its processes have ended."""
        self.state = "stopped"
        if self._timer is not None:
            self._timer.cancel()
        if self._process is not None:
            self._process.channel.close()
        self._process = self._leaving = None
        self._fail_queries(EngineDeadError(reason))

    def _send(self, command: wire.Command) -> None:
        if self.state == "serving" and self._process is not None:
            self._process.channel.send(command)

    def _post(self, query_id: int, query: wire.Query) -> asyncio.Future[Any]:
        self._pending[query_id] = _Pending(query, asyncio.get_running_loop().create_future())
        self._send(wire.Ask(query_id, query))
        return self._pending[query_id].answer

    def _add(self, sequences: list[EngineRequest]) -> None:
        if sequences:
            self._send(wire.Add.of(sequences))

    def _read(self) -> None:
        process = self._process
        assert process is not None
        try:
            events = process.channel.receive()
            if self._is_closed:  # from another thread, which has asked this one to `close`
                return
            if events is None:
                self._lose(None, EXIT_GRACE_S)
            for event in events or ():
                if process is self._process:
                    self._handle(event)
        except Exception as error:  # updates are lost, so streams would otherwise wait forever
            self._owner.on_error(error)

    def _handle(self, event: wire.Event) -> None:
        if isinstance(event, wire.Stepped):
            self._record(event)
            return
        self._watchdog.has_progressed = True
        if isinstance(event, wire.Answer):
            pending = self._pending.pop(event.query_id, None)  # None if it was withdrawn
            if pending is not None and not (answer := pending.answer).done():
                if event.error is None:
                    answer.set_result(event.value)
                else:
                    answer.set_exception(event.error.as_error())
        elif isinstance(event, wire.Ready):
            self._resume()
        elif isinstance(event, wire.Updating):
            self._owner.training.on_updating()
        elif isinstance(event, wire.Failed):
            error = event.as_error()
            if self.state == "waking":
                self.wake_error = error
            self._files_differ = isinstance(error, ModelChangedError)
            self._lose(event.message, EXIT_GRACE_S)

    def _record(self, step: wire.Stepped) -> None:
        stats = step.stats
        # An engine whose sequences all wait for masks takes empty steps.
        if step.updates or stats.num_step_tokens or not stats.num_running + stats.num_waiting:
            self._watchdog.has_progressed = True
        if step.updates:
            self._budget.has_served = True
        self.stats = self._past_stats + stats
        self.in_flight.before_updates(step.updates)
        self._owner.on_step(self, step.updates)
        self.in_flight.after_updates()

    def _resume(self) -> None:
        assert self._process is not None
        self._process.find_descendants()
        if self.state == "restarting":
            self._log(
                logging.INFO, f"Started again; {len(self.in_flight.requests)} requests go on."
            )
        self.state, self._backoff_s, self._files_differ = "serving", 0.0, False
        self._budget.note_ready()
        self._watchdog = self._new_watchdog()
        unanswered = list(self._pending.items())
        self._owner.on_ready(self)  # first, so that the engine has its weights for the rest
        for query_id, pending in unanswered:
            self._send(wire.Ask(query_id, pending.query))
        self.in_flight.resume()

    def _lose(self, failure: str | None, grace_s: float) -> None:
        """What happens next is settled when the process has gone, and its status is known."""
        assert self._process is not None
        self._process.was_lost, self._failure = True, failure
        if self.state == "serving":
            self.state = "restarting"
            self._fail_suspect_queries()
            poison = self.in_flight.note_failure()
            self._budget.found_poison = poison is not None
            self._owner.on_emptied(self, poison)
        else:  # it did not even start, so whatever is wrong may need time to pass
            self._backoff_s = min(2 * self._backoff_s or 0.5, _MAX_BACKOFF_S)
        self._dismiss(grace_s)
        self._replace()

    def _dismiss(self, grace_s: float) -> None:
        with self._starting:
            if (process := self._process) is not None:
                self._leaving, self._process = process, None
                process.hang_up(grace_s)
                process.channel.close()
        self.stats = self._past_stats = self.stats.without_load()
        self._set_timer()

    def _replace(self) -> None:
        """Start the next process, once the old one has gone and the back-off has passed."""
        if (leaving := self._leaving) is not None:
            if not leaving.is_gone():
                return
            self._leaving = None
            if leaving.was_lost:
                self._after_failure(self._failure or leaving.describe_exit())
        if self.state in ("restarting", "waking") and time.monotonic() >= self._start_at:
            try:
                self._start()
            except OSError as error:
                self._backoff_s = _MAX_BACKOFF_S
                self._after_failure(f"No engine process could be started: {error}.")

    def _after_failure(self, failure: str) -> None:
        if self.state == "waking":
            self.state = "asleep"
            self.wake_error = self.wake_error or EngineDeadError(failure)
        if self.state != "restarting":
            return
        if self._owner.training.is_asleep:  # a new engine would take the memory that was freed
            self._log(logging.ERROR, f"{failure} Waking will start another.")
            self.state = "asleep"
            self._fail_queries(EngineAsleepError(ASLEEP))
            return
        if refusal := self._why_not_restart():
            reason = f"{failure} It is not started again: {refusal}"
            self.close(reason)
            self._owner.on_stopped(self, reason)
            return
        self.num_restarts += 1
        self._start_at = time.monotonic() + self._backoff_s
        self._log(logging.ERROR, f"{failure} Starting another.")

    def _why_not_restart(self) -> str | None:
        """If there is no reason, one restart is taken from the budget."""
        if self._files_differ:
            return "open requests would go on with another model. Start anew to load these files."
        if refusal := self._owner.why_not_restart():
            return refusal
        if not self._budget.spend():
            return f"max_engine_restarts is {self.args.max_engine_restarts}."
        return None

    def _start(self) -> None:
        assert self._loop is not None
        with self._starting:
            if not self._is_closed:
                self._process = self._owner.new_process()
                self._process.load(self.args, self.index, self.files)
                self._process.channel.join_loop(self._loop, self._read)
                self._watchdog = self._new_watchdog(2 * self._start_s)

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        rests = self.state in ("asleep", "stopped") and self._leaving is None
        if self._loop is not None and not rests:
            delay = _EXIT_POLL_S if self._process is None else self._watchdog.interval_s
            self._timer = self._loop.call_later(delay, self._tick)

    def _tick(self) -> None:
        if self._is_closed:
            return
        try:
            self._watchdog.has_progressed |= self._may_wait_for_trainer()
            if self._process is None:
                self._replace()
            elif stall := self._watchdog.look(self._process):
                self._lose(stall, grace_s=0)
            elif not (self.in_flight.requests and self._owner.training.is_stepping):
                self._send(wire.Ping())
            self._set_timer()
        except Exception as error:
            self._owner.on_error(error)

    def _may_wait_for_trainer(self) -> bool:
        """gloo gives up by itself. NCCL never does, so the watchdog ends that wait in the end."""
        since = time.monotonic() - 2 * self._owner.training.weights.config.timeout
        pending = self._pending.values() if self.state == "serving" else ()
        return any(isinstance(one.query, wire.Control) and one.asked_at > since for one in pending)

    def _fail_suspect_queries(self) -> None:
        """Fail the pending queries that may have crashed the engine. The others are asked again.

        A worker call is never repeated, as it may have side effects. A grammar check always is,
        as it runs in another process. Anything else gets one more try.
        """
        for query_id, pending in list(self._pending.items()):
            pending.num_failures += not isinstance(pending.query, wire.CheckGrammar)
            if pending.num_failures > pending.may_repeat:
                error = EngineDeadError("The engine failed during this call, and is restarting.")
                _fail(self._pending.pop(query_id), error)

    def _new_watchdog(self, allowance_s: float = 0.0) -> Watchdog:
        if num_ranks(self.args) > 1:  # let the executor time out first: it can name the rank
            allowance_s += self.args.distributed_timeout_seconds
        return Watchdog(self.args.engine_stall_timeout, allowance_s)

    def _fail_queries(self, error: Exception) -> None:
        while self._pending:
            _fail(self._pending.popitem()[1], error)

    def _log(self, level: int, message: str) -> None:
        name = f"Replica {self.index}: " if num_engines(self.args) > 1 else ""
        logger.log(level, "%s%s%s", self._owner.label, name, message)


def _fail(pending: _Pending, error: Exception) -> None:
    if not pending.answer.done() and not pending.answer.get_loop().is_closed():
        pending.answer.set_exception(error)
