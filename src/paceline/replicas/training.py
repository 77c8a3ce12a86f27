"""What a trainer does to a `ReplicaSet`: pauses, and weight updates that outlive an engine."""

import asyncio
import copy
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from paceline.config import EngineArgs
from paceline.exceptions import EngineAsleepError, EngineDeadError, EnginePausedError, PacelineError
from paceline.replicas import wire
from paceline.replicas.replica import Replica
from paceline.replicas.weights import Weights
from paceline.requests.tracker import Tracker
from paceline.transfer import commands

if TYPE_CHECKING:
    from paceline.replicas.replica_set import ReplicaSet

logger = logging.getLogger(__name__)

_QUIET_S = 1.0  # with no further call for so long, an implicit update counts as complete


class Training:
    """The `Engines` of `Weights`. Its coroutines run in the set's turn, unless they take one."""

    def __init__(self, args: EngineArgs, replica_set: "ReplicaSet") -> None:
        # Ray's ranks may be on other machines, which cannot reach the front end's file.
        keeps_copies = args.max_engine_restarts > 0 and args.distributed_executor_backend != "ray"
        self.weights = Weights(args, self, keeps_copies=keeps_copies)
        self.pause_mode: str | None = None
        self._set = replica_set
        self._holders: set[str] = set()  # the reasons for which the engines take no steps
        self._num_calls = 0  # a timer that finds this changed has been overtaken
        self._cleanups: set[asyncio.Task[None]] = set()

    @property
    def tracker(self) -> Tracker:
        return self._set.tracker

    @property
    def is_stepping(self) -> bool:
        """If not, open requests wait."""
        return not (self._holders or self.weights.update or self.weights.lacking)

    @property
    def is_asleep(self) -> bool:
        """Whether the engines are held for a sleep, from its start to the end of waking."""
        return "sleep" in self._holders

    def require_serving(self) -> None:
        self.weights.require_present()
        if self.pause_mode in ("abort", "wait"):
            raise EnginePausedError("Generation is paused. Send the request again after resume.")

    def indices(self) -> list[int]:
        return [replica.index for replica in self._set.remaining()]

    async def control(self, command: commands.Command) -> list[Any]:
        return [one for ranks in await self.ask_each(wire.Control(command)) for one in ranks]

    async def ask_each(self, query: wire.Query) -> list[Any]:
        replicas = self._set.remaining()
        if any(replica.state == "asleep" for replica in replicas):
            raise EngineAsleepError("The engine is asleep. Call wake_up with the tag 'weights'.")
        answers = await asyncio.gather(*(r.ask(query) for r in replicas), return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return answers

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        try:
            await self.hold("call")
            yield
        finally:
            self.let_go("call")

    async def hold(self, reason: str) -> None:
        self._holders.add(reason)
        self._tell_engines()
        if self._set.sleep.has_engines:
            await self.ask_each(wire.Drain())

    def let_go(self, reason: str) -> None:
        if reason in self._holders:
            self._holders.remove(reason)
            self._tell_engines()

    def empty(self) -> None:
        for replica in self._set.remaining():
            replica.empty()
            self._set.router.forget(replica.index)

    async def call(self, step: Callable[[], Awaitable[None]]) -> None:
        """Takes a turn for one of a trainer's calls."""

        async def change() -> Exception | None:
            try:
                await step()
            except PacelineError as error:
                return copy.copy(error)  # with a traceback, it would keep the `AsyncLLM` alive
            finally:
                self._watch_update()
            return None

        if error := await self._set.in_turn(change):
            raise copy.copy(error)

    async def pause(self, mode: str, clears_cache: bool) -> None:
        self.pause_mode = mode
        await self.end_requests(mode)
        self.weights.keeps_cache = not clears_cache
        await self.hold("pause")
        if clears_cache:
            self.empty()

    async def resume(self) -> None:
        await self.weights.settle()
        self.pause_mode, self.weights.keeps_cache = None, False
        self.let_go("pause")

    async def end_requests(self, mode: str) -> None:
        """As the mode of a pause or a sleep says. None can end while the engines take no steps."""
        if mode == "abort":
            self._set.abort(list(self._set.wakers))
        elif mode == "wait" and self._set.sleep.has_engines:
            await self.weights.settle()
            await self._set.until(lambda: not (self._set.wakers and self.is_stepping))

    async def recompute(self) -> None:
        """Forget all cached state, also that of running requests."""
        async with self.holding():
            self.empty()

    def on_updating(self) -> None:
        """A `collective_rpc` has left an update open in some worker."""
        self.weights.note_loading()
        self._watch_update()

    def on_ready(self, replica: Replica) -> None:
        """A new engine has the checkpoint's weights. It hears of ours before it gets a request."""
        replica.hold(bool(self._holders))
        if self.weights.committed.tensors:
            adopted = replica.post(wire.Control(commands.Adopt(self.weights.committed)))
            adopted.add_done_callback(self._note_adopted)

    def on_emptied(self) -> None:
        self.weights.note_lost_link()
        if self.weights.update is not None:
            cause = "An engine failed during the update."
            self._begin_cleanup(self._num_calls, partial(self._drop, cause))

    def _note_adopted(self, adopted: asyncio.Future[list[str | None]]) -> None:
        if isinstance(error := adopted.exception(), EngineAsleepError | EngineDeadError):
            return  # the next engine is asked again
        if lacking := str(error) if error else next(filter(None, adopted.result()), None):
            self.weights.lacking = lacking
            logger.error("%sThe new engine does not serve. %s", self._set.label, lacking)
        elif len(self.indices()) == 1:  # or else another replica may be the one that lacks them
            self.weights.lacking = None

    def _tell_engines(self) -> None:
        for replica in self._set.replicas:
            replica.hold(bool(self._holders))

    def _watch_update(self) -> None:
        """An open update must not hold the engines for ever if its trainer has gone."""
        self._num_calls += 1
        later = asyncio.get_running_loop().call_later
        if self.weights.update == "explicit":
            seconds = self.weights.config.timeout
            drop = partial(self._drop, f"Its trainer made no call for {seconds:g} s.")
            later(seconds, self._begin_cleanup, self._num_calls, drop)
        elif self.weights.update == "implicit" and not self._holders - {"call"}:
            later(_QUIET_S, self._begin_cleanup, self._num_calls, self.weights.settle)

    async def _drop(self, cause: str) -> None:
        if self.weights.update is not None:
            await self.weights.roll_back(cause)

    def _begin_cleanup(self, num_calls: int, step: Callable[[], Awaitable[None]]) -> None:
        """Run `step` in its turn, unless a trainer has made a call since the count `num_calls`."""

        async def unless_overtaken() -> None:
            if num_calls == self._num_calls:
                await step()

        async def run() -> None:
            try:
                await self._set.in_turn(unless_overtaken)
            except PacelineError as error:  # the engines have stopped or are asleep
                logger.debug("An open update was left as it is. %s", error)

        if num_calls == self._num_calls:
            self._cleanups.add(task := asyncio.create_task(run()))
            task.add_done_callback(self._cleanups.discard)
