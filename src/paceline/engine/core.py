"""The step loop: schedule, run, record."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import msgspec

from paceline.config import EngineArgs
from paceline.config.drafter import read_speculation
from paceline.distributed import create_executor
from paceline.engine.cache.offload import Offload
from paceline.engine.joint import JointScheduler
from paceline.engine.masks import Masks
from paceline.engine.router import Router
from paceline.engine.scheduler import Scheduler, Step
from paceline.exceptions import EngineDeadError, ModelLoadError
from paceline.grammar.service import GrammarService
from paceline.messages import AdapterSpec, EngineInfo, EngineRequest, EngineStats, RequestUpdate
from paceline.process.heap import trim_heap
from paceline.transfer import commands
from paceline.worker.protocol import PendingResult

if TYPE_CHECKING:
    from paceline.worker.worker import Worker

_OBEY = "paceline.worker.weights:obey"
_IDLE_WAIT_S = 0.005  # for a grammar process, when nothing else can run
_TRANSFER_WAIT_S = 0.0005  # likewise, for a transfer that a request may be waiting for
_LAST_SAVES_S = 1.5  # at shutdown, of a child's few seconds of grace


class Engine:
    """Runs admitted requests on the calling thread. One thread at a time may use it."""

    def __init__(self, args: EngineArgs, replica: int = 0) -> None:
        speculation = read_speculation(args)
        try:
            self._executor = create_executor(args, replica)
        finally:
            trim_heap()
        self.info: EngineInfo = self._executor.info
        writes_store = args.kv_role != "kv_consumer"
        self._offload = Offload(self.info, writes_store) if self.info.host_blocks else None
        self._is_producer = args.kv_role == "kv_producer"
        self._settled_in: int | None = None  # our process id; None while a step is half done
        schedulers = [
            Scheduler(
                self.info,
                prefix_caching=args.enable_prefix_caching,
                by_priority=args.scheduling_policy == "priority",
                fill_slot=partial(self._executor.load_adapter, replica=index),
                speculation=speculation,
                offload=self._offload,
            )
            for index in range(self.info.num_replicas)
        ]
        self._scheduler: Scheduler | JointScheduler = schedulers[0]
        if len(schedulers) > 1:
            router = Router([self.info] * len(schedulers), args.enable_prefix_caching)
            self._scheduler = JointScheduler(schedulers, router)
        self.grammars = GrammarService(args)
        self._masks = Masks(self.grammars, self._scheduler)
        self._in_flight: tuple[Step, PendingResult] | None = None
        self.is_held = False  # if so, or if it is unsettled, requests wait
        self.is_unsettled = False  # the workers hold other weights than the committed ones
        self.is_updating = False  # as last seen, some worker had an update open
        self._replica, self._committed = replica, commands.Committed()

    @property
    def local_worker(self) -> "Worker | None":
        """The one worker, if it is in this process."""
        return cast("Worker", self._executor) if hasattr(self._executor, "place") else None

    def add(self, request: EngineRequest) -> None:
        self._scheduler.add(request)

    def check_adapter(self, adapter: AdapterSpec) -> str | None:
        """Read an adapter into host memory. Returns what is wrong with it, if anything."""
        try:
            self._executor.load_adapter(None, adapter)
        except ModelLoadError as error:
            return str(error)
        return None

    def abort(self, request_ids: Iterable[str]) -> None:
        """Drop requests at once, with no further update. Unknown ids are ignored."""
        for request_id in request_ids:
            self._scheduler.abort(request_id)

    def has_work(self) -> bool:
        if self._in_flight is not None or self.grammars.compiling:
            return True
        if self._offload is not None and self._offload.is_busy:
            return True
        return self._scheduler.has_requests() and not (self.is_held or self.is_unsettled)

    def step(self) -> list[RequestUpdate]:
        """Launch one step and return the updates of the one before, which may be none.

        The device is never left waiting for the host: it holds the new forward pass while
        the old tokens are read, and while the caller handles them. If this raises, even
        KeyboardInterrupt, call `recover` or `shutdown` next.
        """
        uses_grammars = bool(self._masks.cursors or self.grammars.compiling)
        if uses_grammars:
            self._masks.refresh()
        if (offload := self._offload) is not None:
            self._settled_in = None
            offload.begin_step(self._executor.take_outcomes() if offload.has_jobs else {})
        step = None if self.is_held or self.is_unsettled else self._scheduler.schedule()
        if step is not None:
            if offload is not None:
                step.plan.transfers = offload.take_transfers(before_step=True)
            self._executor.forward(step.plan)
        elif uses_grammars and self._in_flight is None:
            self.grammars.pump(_IDLE_WAIT_S)
        updates = []
        if self._in_flight is not None:
            previous, result = self._in_flight
            updates = self._scheduler.record(previous, result())
        while self._scheduler.failures:
            updates.append(self._scheduler.failures.pop())
        masks = self._masks.collect(step, updates) if step and step.constrained else None
        self._in_flight = None if step is None else (step, self._executor.sample(masks))
        if offload is not None:
            # Once the last request has ended, a script may take no further step.
            if step is None or not self._scheduler.has_requests():
                self._transfer(offload, may_wait=step is None and not updates)
            self._settled_in = os.getpid()
            if self._is_producer and updates:  # a consumer may be asked as soon as these are out
                self.finish_transfers(_LAST_SAVES_S)
        return updates

    def finish_transfers(self, limit_s: float) -> None:
        """Go on saving what has been computed, until all of it is saved or the time is up."""
        offload, deadline = self._offload, time.monotonic() + limit_s
        if offload is None or self._settled_in != os.getpid():
            return
        self._settled_in = None
        while offload.is_busy and time.monotonic() < deadline:
            offload.begin_step(self._executor.take_outcomes())
            self._transfer(offload, may_wait=True)
        self._settled_in = os.getpid()

    def note_weights_changed(self) -> None:
        """The store's keys name the model's files, which these weights no longer equal."""
        if self._offload is not None:
            self._offload.leave_store()

    def _transfer(self, offload: Offload, may_wait: bool) -> None:
        """Start the transfers that have no step to go with."""
        if (transfers := offload.take_transfers(before_step=False)) is not None:
            self._executor.start_transfers(transfers)
        elif may_wait and offload.has_jobs:
            time.sleep(_TRANSFER_WAIT_S if self._scheduler.has_requests() else _IDLE_WAIT_S)

    def recover(self) -> None:
        """After an interrupted step, drop every request and the prefix cache."""
        self._in_flight = None
        self._masks.cursors.clear()
        self.grammars.close()
        self._scheduler.clear()
        self._executor.clear()
        if self._committed.tensors and self._probe()[0].serial != self._committed.serial:
            self.control(commands.Adopt(self._committed))  # new ranks have only the files' weights

    def empty(self) -> None:
        """Drop every request and all cached state. No step may be in flight."""
        self._scheduler.abort_all()
        self._masks.refresh()
        self.reset_prefix_cache()

    def control(self, command: commands.Command) -> list[Any]:
        """Each rank's answer to a command about its weights."""
        if isinstance(command, commands.Begin | commands.Adopt):
            self.is_unsettled = True
        if isinstance(command, commands.Adopt) and command.committed.tensors:
            self.note_weights_changed()
        answers = self._call_workers(_OBEY, None, (command, self._replica))
        if isinstance(command, commands.Adopt):
            self._committed, self.is_unsettled = command.committed, any(answers)
            # After sleep at level 2, that has read the files again.
            if self.info.has_store and not all(self._call_workers("has_hashed_files")):
                self.note_weights_changed()
        if isinstance(command, commands.Adopt | commands.Sleep):
            self.is_updating = any(status.is_updating for status in self._probe())
        return answers

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        if self._offload is not None:
            stats.num_restored_tokens = self._offload.num_restored_tokens
            stats.transfers_by_kind = [*self._offload.counts.values()]
        return stats

    def reset_prefix_cache(self) -> bool:
        """Forget cached prefixes, but for the store's. Returns False while requests are running."""
        if not self._scheduler.has_requests():
            self.finish_transfers(_LAST_SAVES_S)
        return self._scheduler.reset_prefix_cache()

    def check_health(self) -> None:
        """Raises EngineDeadError if a rank has failed. A step finds that out by itself."""
        self._executor.check_health()

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        read_only: bool = False,
    ) -> list[Any]:
        """The call may load weights. Then no step runs until that update has been committed."""
        if not read_only and method != "report":
            self.note_weights_changed()
        try:
            answers = self._call_workers(method, timeout, args, kwargs)
        except (EngineDeadError, TimeoutError):
            raise
        except Exception:
            self._notice_update()
            raise
        self._notice_update()
        return answers

    def _notice_update(self) -> None:
        self.is_updating = any(status.is_updating for status in self._probe())
        self.is_unsettled |= self.is_updating

    def _probe(self) -> list[commands.Status]:
        return msgspec.convert(self.control(commands.Probe()), list[commands.Status])

    def _call_workers(self, *call: Any) -> list[Any]:
        if self._in_flight is not None:  # a pipeline may not have launched all of that step yet
            step, pending = self._in_flight
            result = pending()
            self._in_flight = step, lambda: result
        return self._executor.collective_rpc(*call)

    def shutdown(self) -> None:
        self._in_flight = None
        try:
            self.grammars.close()
            with suppress(EngineDeadError):
                self.finish_transfers(_LAST_SAVES_S if self.info.has_store else 0)
        finally:
            self._settled_in = None
            self._executor.shutdown()
            trim_heap()
