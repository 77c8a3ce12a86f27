"""An engine in the caller's process, whose failed steps cost only the request at fault."""

import logging
import signal
import traceback
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from paceline.api.docket import CULPRIT, Docket, RestartBudget
from paceline.api.request import Request
from paceline.api.sleep import args_for_restart
from paceline.api.tracker import Tracker
from paceline.config import EngineArgs
from paceline.exceptions import ConfigError, EngineDeadError
from paceline.messages import EngineRequest, EngineStats

if TYPE_CHECKING:
    from paceline.engine.core import Engine

logger = logging.getLogger(__name__)


class LocalEngine:
    tracker: Tracker  # the caller sets it

    def __init__(self, args: EngineArgs) -> None:
        self.core: Engine | None = _start(args)  # None while asleep
        self.info = self.core.info
        self._args = args_for_restart(args, self.info)
        self._past_stats = EngineStats()
        self._budget = RestartBudget(args.max_engine_restarts)
        self._docket = Docket(partial(_add, self.core), self.info.max_num_seqs)

    def stats(self) -> EngineStats:
        return self._past_stats if self.core is None else self._past_stats + self.core.stats()

    def add(self, request: Request) -> None:
        self.tracker.open(request)
        self._docket.add([request])

    def abort(self, requests: Iterable[Request]) -> None:
        requests = list(dict.fromkeys(requests))
        sequence_ids = self.tracker.cut_short(requests)
        for request in requests:
            self._docket.remove(request)
        if self.core is not None:
            self.core.abort(sequence_ids)
            self._docket.proceed()

    def step(self) -> dict[Request, None]:
        """Returns the requests that have an output."""
        core, tracker = self.core, self.tracker
        assert core is not None
        if not core.has_work():
            return {}
        try:
            updates = core.step()
        except Exception as error:
            return self._contain(core, error)
        self._budget.has_served |= bool(updates)
        self._docket.review(updates)
        ready, stopped = tracker.record(updates, self.stats() if tracker.observers else None)
        if stopped:
            core.abort(stopped)
        for request in ready:
            if request.finished:
                self._docket.remove(request)
        self._docket.proceed()
        return ready

    def clear(self) -> None:
        """Drop every request, in whatever state an interruption left things."""
        self._docket = Docket(self._docket.send, self.info.max_num_seqs)
        self._budget.used = 0
        if self.core is not None:
            self.core.recover()

    def release(self) -> None:
        """Give the device back. Open requests go on after `restore`."""
        self._past_stats = self.stats().without_load()
        core, self.core = self.core, None
        self._docket.pause()
        if core is not None:
            core.shutdown()

    def restore(self) -> None:
        self.core = self.core or _start(self._args)
        self._docket.send = partial(_add, self.core)
        self._docket.resume()

    def _contain(self, core: "Engine", error: Exception) -> dict[Request, None]:
        if isinstance(error, EngineDeadError) or _comes_from_a_signal(error):
            raise error
        culprit = self._docket.blame()
        self._budget.has_culprit = culprit is not None
        if not self._budget.spend():
            raise error
        logger.error("A step failed. Its requests are run again.", exc_info=error)
        core.recover()
        self._budget.note_ready()
        if culprit is not None:
            self.tracker.cut_short([culprit], "error", f"{CULPRIT} The error was {error!r}.")
            self._docket.remove(culprit)
        self._docket.resume()
        return {} if culprit is None else {culprit: None}


def require_one_replica(args: EngineArgs) -> None:
    if args.data_parallel_size > 1:
        raise ConfigError(
            f"data_parallel_size is {args.data_parallel_size}, but LLM and LLMEngine run one "
            "engine, in the caller's process. For replicas, use AsyncLLM, `paceline serve` or "
            "`paceline run-batch`."
        )


def _start(args: EngineArgs) -> "Engine":
    from paceline.engine.core import Engine

    return Engine(args)


def _add(core: "Engine", sequences: list[EngineRequest]) -> None:
    for sequence in sequences:
        core.add(sequence)


def _comes_from_a_signal(error: Exception) -> bool:
    """A caller's time limit, say, which must reach the caller."""
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
