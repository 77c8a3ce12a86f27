"""The step loop: schedule, run, record."""

from collections.abc import Callable, Iterable
from typing import Any

from paceline.config import EngineArgs
from paceline.config.drafter import read_speculation
from paceline.distributed import create_executor
from paceline.engine.masks import Masks
from paceline.engine.scheduler import Scheduler, Step
from paceline.exceptions import ModelLoadError
from paceline.grammar.service import GrammarService
from paceline.messages import AdapterSpec, EngineInfo, EngineRequest, EngineStats, RequestUpdate
from paceline.process.heap import trim_heap
from paceline.worker.protocol import PendingResult

_IDLE_WAIT_S = 0.005  # for a grammar process, when nothing else can run


class Engine:
    """Runs admitted requests on the calling thread. One thread at a time may use it."""

    def __init__(self, args: EngineArgs, replica: int = 0) -> None:
        speculation = read_speculation(args)
        try:
            self._executor = create_executor(args, replica)
        finally:
            trim_heap()
        self.info: EngineInfo = self._executor.info
        self._scheduler = Scheduler(
            self.info,
            prefix_caching=args.enable_prefix_caching,
            by_priority=args.scheduling_policy == "priority",
            fill_slot=self._executor.load_adapter,
            speculation=speculation,
        )
        self.grammars = GrammarService(args)
        self._masks = Masks(self.grammars, self._scheduler)
        self._in_flight: tuple[Step, PendingResult] | None = None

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
        is_stepping = self._in_flight is not None or self._scheduler.has_requests()
        return is_stepping or bool(self.grammars.compiling)

    def step(self) -> list[RequestUpdate]:
        """Launch one step and return the updates of the one before, which may be none.

        The device is never left waiting for the host: it holds the new forward pass while
        the old tokens are read, and while the caller handles them. If this raises, even
        KeyboardInterrupt, call `recover` or `shutdown` next.
        """
        uses_grammars = bool(self._masks.cursors or self.grammars.compiling)
        if uses_grammars:
            self._masks.refresh()
        step = self._scheduler.schedule()
        if step is not None:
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
        return updates

    def recover(self) -> None:
        """After an interrupted step, drop every request and the prefix cache."""
        self._in_flight = None
        self._masks.cursors.clear()
        self.grammars.close()
        self._scheduler.clear()
        self._executor.clear()

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def reset_prefix_cache(self) -> bool:
        """Forget cached prefixes. Returns False, and does nothing, while requests are running."""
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
    ) -> list[Any]:
        return self._executor.collective_rpc(method, timeout, args, kwargs)

    def shutdown(self) -> None:
        self._in_flight = None
        try:
            self.grammars.close()
        finally:
            self._executor.shutdown()
            trim_heap()
