"""An engine in the caller's process, whose failed steps cost only the request at fault."""

import logging
import signal
import traceback
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from paceline.config import EngineArgs
from paceline.config.checkpoint_files import changed_files, take_fingerprint
from paceline.config.parallel import ALONE, num_engines, runs_in_lockstep
from paceline.exceptions import (
    ConfigError,
    EngineAsleepError,
    EngineDeadError,
    ValidationError,
    WeightsMissingError,
)
from paceline.messages import EngineRequest, EngineStats
from paceline.replicas.in_flight import InFlight, RestartBudget
from paceline.replicas.model_version import ModelVersion, args_for_restart, start_engine
from paceline.replicas.sleep import ASLEEP
from paceline.replicas.weights import Weights
from paceline.requests.front_end import ModelText
from paceline.requests.request import POISON_REQUEST, Request
from paceline.requests.tracker import Tracker
from paceline.transfer import commands

if TYPE_CHECKING:
    from paceline.engine.core import Engine

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")


class LocalEngine:
    tracker: Tracker  # the caller sets it

    def __init__(self, args: EngineArgs) -> None:
        args.seed = args.seed or 0  # as in vLLM, a script gives the same samples each time
        core, files = start_engine(args, 0, None)
        self.core: Engine | None = core  # None while asleep
        self.version = ModelVersion(files)
        self.info = self.core.info
        self._args = args_for_restart(args, self.info)
        self._past_stats = EngineStats()
        # A rank that ran a step again alone would leave the others waiting.
        self._budget = RestartBudget(0 if runs_in_lockstep(args) else args.max_engine_restarts)
        self._most_running = self.info.max_num_seqs * self.info.num_replicas
        self._in_flight = InFlight(partial(_add, self.core), self._most_running, probes=False)
        self.weights = Weights(args, self, keeps_copies=False)
        # Requests that got an output in `holding`. The caller takes them.
        self.drained: dict[Request, None] = {}

    def stats(self) -> EngineStats:
        return self._past_stats if self.core is None else self._past_stats + self.core.stats()

    def add(self, request: Request) -> None:
        self.tracker.open(request)
        self._in_flight.add([request])

    def abort(self, requests: Iterable[Request]) -> None:
        requests = list(dict.fromkeys(requests))
        sequence_ids = self.tracker.cut_short(requests)
        for request in requests:
            self._in_flight.remove(request)
        if self.core is not None:
            self.core.abort(sequence_ids)
            self._in_flight.after_updates()

    def step(self) -> dict[Request, None]:
        """Returns the requests that have an output."""
        core, tracker = self.core, self.tracker
        assert core is not None
        if not core.has_work():
            if core.is_unsettled and not core.is_held:  # new ranks have taken the place of ours
                raise WeightsMissingError(
                    "The engine has lost its updated weights. Send them again."
                )
            return {}
        try:
            updates = core.step()
        except Exception as error:
            return self._retry_after(core, error)
        self._budget.has_served |= bool(updates)
        self._in_flight.before_updates(updates)
        ready, stopped = tracker.record(updates, self.stats() if tracker.observers else None)
        if stopped:
            core.abort(stopped)
        for request in ready:
            if request.finished:
                self._in_flight.remove(request)
        self._in_flight.after_updates()
        return ready

    def clear(self) -> None:
        """Drop every request, in whatever state an interruption left things."""
        self._in_flight = InFlight(self._in_flight.send, self._most_running, probes=False)
        self._budget.used = 0
        if self.core is not None:
            self.core.recover()

    def indices(self) -> list[int]:
        return [0]

    async def control(self, command: commands.Command) -> list[Any]:
        return self._live_core().control(command)

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        core = self._live_core()
        try:
            core.is_held = True
            self.drained |= self.step()
            yield
        finally:
            core.is_held = False

    def empty(self) -> None:
        self._live_core().empty()
        self._in_flight.pause()
        self._in_flight.resume()

    async def recompute(self) -> None:
        async with self.holding():
            self.empty()

    def notice_loading(self) -> None:
        """A worker in this process can be handed tensors at any time."""
        if (core := self.core) is not None:
            worker = core.local_worker
            if core.is_updating if worker is None else worker.weight_keeper.is_updating:
                self.weights.note_loading()

    async def fall_asleep(self, level: int, stays: bool) -> None:
        if stays:
            async with self.holding():
                self.empty()
                await self.control(commands.Sleep(level))
        else:
            self.release()
        self.weights.note_sleep(level, stays)

    def has_new_files(self) -> bool:
        return not self.weights.have_changed and self.version.has_new_files(self._args)

    def save_weights(self, folder: Path, max_size: int | None) -> None:
        """From the model's files, since the device holds them in its kernels' own layouts."""
        from paceline.models.loading.sharded_state import save_parts
        from paceline.models.loading.weight_files import list_tensors
        from paceline.worker.factory import find_for

        args = self._args
        self.notice_loading()
        if self.weights.have_changed or self.version.is_changed:
            problem = "an update or collective_rpc has changed them"
        elif changed := changed_files(self.version.files, take_fingerprint(args)):
            problem = f"{changed[0]} has changed since they were loaded"
        else:
            config, _, found = find_for(args, ALONE)
            if args.load_format != "dummy" and config.files.gguf is None and found.network:
                return save_parts(list_tensors(config.files, args.load_format), folder, max_size)
            problem = "these are dummy weights, are in GGUF, or run through transformers"
        raise ValidationError(
            f"save_sharded_state copies the weights from the model's checkpoint, but {problem}."
        )

    def release(self) -> None:
        """Give the device back. Open requests go on after `restore`."""
        self._past_stats = self.stats().without_load()
        core, self.core = self.core, None
        self._in_flight.pause()
        self._in_flight.send = _refuse  # or it would keep the core alive
        if core is not None:
            core.shutdown()

    def restore(self, text: ModelText, level: int) -> dict[Request, None]:
        """Returns the kept requests that have failed because the model has changed."""
        wake = self.version.plan_wake(self._args, text, self.weights.have_changed)
        self.core = self.core or start_engine(self._args, 0, wake.files)[0]
        self.version.note_wake(wake, level)
        failed = {} if wake.failure is None else self._fail(self._in_flight.requests, wake.failure)
        self._in_flight.send = partial(_add, self.core)
        self._in_flight.resume()
        if self.weights.have_changed:
            run_now(self.weights.restore())
        return failed

    def _live_core(self) -> "Engine":
        if self.core is None:
            raise EngineAsleepError(ASLEEP)
        return self.core

    def _fail(self, requests: Iterable[Request], cause: str) -> dict[Request, None]:
        failed = dict.fromkeys(requests)
        self.tracker.cut_short(failed, "error", cause)
        for request in failed:
            self._in_flight.remove(request)
        return failed

    def _retry_after(self, core: "Engine", error: Exception) -> dict[Request, None]:
        """Empty the engine and add its requests again. Returns the poison request, if found."""
        if isinstance(error, EngineDeadError) or _comes_from_a_signal(error):
            raise error
        poison = self._in_flight.note_failure()
        self._budget.found_poison = poison is not None
        if not self._budget.spend():
            raise error
        logger.error("A step failed. Its requests are run again.", exc_info=error)
        core.recover()
        self._budget.note_ready()
        cause = f"{POISON_REQUEST} The error was {error!r}."
        failed = self._fail([] if poison is None else [poison], cause)
        self._in_flight.resume()
        return failed


def run_now(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """For one that awaits only a `LocalEngine`, and so never suspends. It needs no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(_Result, done.value)
    raise AssertionError("the coroutine waited for something")


def require_one_replica(args: EngineArgs) -> None:
    if num_engines(args) > 1:
        raise ConfigError(
            f"data_parallel_size is {args.data_parallel_size}, but LLM and LLMEngine run one "
            "engine, in the caller's process. For replicas, use AsyncLLM, `paceline serve` or "
            "`paceline run-batch`."
        )


def _refuse(*sent: object) -> None:
    raise EngineAsleepError(ASLEEP)


def _add(core: "Engine", sequences: list[EngineRequest]) -> None:
    for sequence in sequences:
        core.add(sequence)


def _comes_from_a_signal(error: Exception) -> bool:
    """Whether a signal handler raised it, as a caller's time limit does. That is no fault."""
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
