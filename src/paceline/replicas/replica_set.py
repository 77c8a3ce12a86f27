"""The replicas behind one `AsyncLLM`, and the open requests that they share out."""

import asyncio
import copy
import logging
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from paceline.config import EngineArgs, ModelConfig
from paceline.config.commits import pin_commits
from paceline.config.parallel import joined_replicas, num_engines, runs_in_lockstep
from paceline.engine.router import Router
from paceline.exceptions import ConfigError, EngineDeadError, ModelChangedError
from paceline.messages import EngineInfo, RequestUpdate
from paceline.process import EXIT_GRACE_S, ProcessContext
from paceline.replicas import wire
from paceline.replicas.engine_process import EngineProcess, Spares
from paceline.replicas.model_version import ModelVersion, require_same_files
from paceline.replicas.replica import Replica
from paceline.replicas.sleep import Sleep
from paceline.replicas.training import Training
from paceline.requests.front_end import ModelText, has_local_worker
from paceline.requests.request import POISON_REQUEST, Request
from paceline.requests.stream import Waker
from paceline.requests.tracker import Tracker
from paceline.transfer import commands

logger = logging.getLogger(__name__)

_SHUT_DOWN = "The engine has been shut down. Make a new one."
_POLL_S = 0.01
_Result = TypeVar("_Result")


class ReplicaSet:
    """The loop's callbacks refer to this and not to the `AsyncLLM`, so `del` can free that one."""

    tracker: Tracker  # the caller sets it, once the engines are ready

    def __init__(self, args: EngineArgs, spares: Spares | None = None, label: str = "") -> None:
        self.label = label
        self.replicas: list[Replica] = []
        self.wakers: dict[Request, Waker] = {}  # of the open requests
        self.sleep = Sleep()
        self.training = Training(args, self)
        self._args = args
        self._spares = spares
        self._context = ProcessContext.now()
        self._owner_pid = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._failure: str | None = None
        self._wake_failure: str | None = None  # during a wake: why kept requests cannot go on
        self._last_change: asyncio.Task[Any] | None = None

    def launch(self) -> None:
        if runs_in_lockstep(self._args):
            raise ConfigError(
                "Only LLM splits a model under 'external_launcher'. Use 'mp' or 'ray'."
            )
        _keep_dense_replicas_apart(self._args)
        for index in range(num_engines(self._args)):
            self.replicas.append(Replica(self._args, index, self))
        pin_commits(self._args)  # while the processes import torch
        for replica in self.replicas:
            replica.load()

    def wait_until_ready(self) -> EngineInfo:
        """Returns the limits that hold on every replica."""
        for replica in self.replicas:
            replica.wait_until_ready()
            require_same_files(
                self.replicas[0].files, replica.files, "between two replicas' starts"
            )
        self.version = ModelVersion(self.replicas[0].files)
        infos = [replica.info for replica in self.replicas]
        self.router = Router(infos, self._args.enable_prefix_caching)
        return replace(infos[0], max_model_len=min(info.max_model_len for info in infos))

    def connect(self) -> None:
        """Use the running loop from now on, or raise EngineDeadError."""
        if self._failure is not None:
            raise EngineDeadError(self._failure)
        if (loop := asyncio.get_running_loop()) is self._loop:
            return
        if self._loop is not None and self._loop.is_running():
            raise RuntimeError("This AsyncLLM is in use on another event loop. Use it from one.")
        self._loop = loop
        for replica in self.replicas:
            replica.join_loop(loop)

    def require_awake(self) -> None:
        self.connect()
        self.sleep.require_awake()

    def submit(self, requests: Sequence[Request], rank: int | None = None) -> list[Waker]:
        """`rank` names a replica, in place of the router's choice."""
        self.require_awake()
        self.training.require_serving()
        if rank is not None and joined_replicas(self._args) > 1:  # their engine routes
            for request in requests:
                for sequence in request.sequences:
                    sequence.replica = rank
            rank = None
        if rank is not None and self.replicas[rank].state == "stopped":
            raise EngineDeadError(f"Replica {rank} has stopped. Leave out data_parallel_rank.")
        for request in requests:
            self.version.admit(request)
            self.tracker.open(request)
            self.wakers[request] = Waker()
        self._assign(requests, rank)
        return [self.wakers[request] for request in requests]

    def abort(self, requests: Sequence[Request]) -> None:
        by_replica = defaultdict[int, list[Request]](list)
        for request in requests:
            if request in self.wakers:
                by_replica[request.replica].append(request)
        for index, group in by_replica.items():
            self.replicas[index].abort(self.tracker.cut_short(group))
            for request in group:
                self._close(request)

    async def ask(self, query: wire.Query) -> Any:
        """Ask the replica with the least load."""
        self.require_awake()
        return await min(self._usable(), key=lambda r: r.in_flight.num_sequences).ask(query)

    async def ask_all(self, query: wire.Query) -> list[Any]:
        self.require_awake()
        return await asyncio.gather(*(r.ask(query) for r in self.remaining()))

    async def call_workers(self, call: wire.CallWorkers) -> list[Any]:
        self.connect()
        self.sleep.require_engines()
        self.version.note_call(call.method, call.read_only)
        try:
            return [one for results in await self.training.ask_each(call) for one in results]
        finally:  # again, since a request that came meanwhile may have run before the call
            self.version.note_call(call.method, call.read_only)

    async def reset_prefix_cache(self, of_running: bool = False) -> bool:
        self.connect()
        if self.sleep.level:
            return True
        if self.training.weights.update == "implicit":
            await self.training.call(self.training.weights.settle)
        if of_running:
            await self.training.call(self.training.recompute)
        if is_done := of_running or all(await self.ask_all(wire.ResetPrefixCache())):
            for replica in self.replicas:
                self.router.forget(replica.index)
        return is_done

    async def fall_asleep(self, level: int, mode: str, *, may_stay: bool = True) -> None:
        training, sleep = self.training, self.sleep

        async def change() -> None:
            await self._notice_dead_sleepers()
            stays = await training.weights.plan_sleep(level, sleep.has_engines) and may_stay
            sleep.begin(level)
            await training.end_requests(mode)
            if stays:
                await training.hold("sleep")
                training.empty()
                await training.control(commands.Sleep(level))
            else:
                await self._release_devices()
            training.weights.note_sleep(level, stays)

        await training.call(change)

    async def wake_up(self, tags: Sequence[str] | None, text: ModelText) -> None:
        training, sleep = self.training, self.sleep

        async def change() -> None:
            if not sleep.level:
                return
            await self._notice_dead_sleepers()
            named, weights = sleep.sleeping_among(tags), training.weights
            if sleep.has_engines and "weights" in named and not weights.have_changed:
                args = self.replicas[0].args
                if await asyncio.to_thread(self.version.has_new_files, args):
                    await self._release_devices()
            if sleep.has_engines:
                await training.control(commands.Wake(named))
            sleep.tags -= set(named)
            if not sleep.has_engines and sleep.calls_for_engines(weights.has_trainer):
                await self._start_engines(text)
            if not sleep.tags:
                await weights.note_wake()
                sleep.end()
                training.let_go("sleep")

        await training.call(change)

    async def unload(self) -> None:
        reason = self.why_not_restart()
        if self.training.weights.have_changed:
            reason = "its files lack the updates of its weights."
        if reason:
            raise ModelChangedError(f"The model is not unloaded: {reason}")
        await self.fall_asleep(2, "wait", may_stay=False)

    async def reload(self, text: ModelText) -> None:
        await self.wake_up(None, text)

    def shutdown(self, grace_s: float = EXIT_GRACE_S, *, is_finalizer: bool = False) -> None:
        """Any thread may call this. A finalizer can run in the middle of the loop's own work."""
        if os.getpid() != self._owner_pid:  # a forked copy, on its way out
            return
        self._failure = self._failure or _SHUT_DOWN
        for process in [p for replica in self.replicas for p in replica.hang_up(grace_s)]:
            process.wait_until_gone()
        loop = self._loop
        if loop is not None and loop.is_running() and (is_finalizer or not _is_current(loop)):
            with suppress(RuntimeError):  # it has closed just now
                loop.call_soon_threadsafe(self._end_requests)
                return
        self._end_requests()

    def new_process(self) -> EngineProcess:
        needs_torch = has_local_worker(self._args)
        if self._spares is not None:
            return self._spares.take(needs_torch)
        return EngineProcess(self._context, needs_torch)

    def on_step(self, replica: Replica, updates: list[RequestUpdate]) -> None:
        ready, stopped = self.tracker.record(updates, replica.stats, replica.index)
        replica.abort(stopped)
        for request in ready:
            if request.finished:
                self._close(request)
            else:
                self.wakers[request].wake()

    def on_ready(self, replica: Replica) -> None:
        self.training.on_ready(replica)
        if self._wake_failure is not None:
            self._fail_requests(list(replica.in_flight.requests), self._wake_failure)

    def why_not_restart(self) -> str | None:
        return self.version.why_not_restart()

    def on_emptied(self, replica: Replica, poison: Request | None) -> None:
        self.router.forget(replica.index)
        self.training.on_emptied()
        if poison is not None:
            logger.error("Request %r is failed. %s", poison.request_id, POISON_REQUEST)
            self._fail_requests([poison], POISON_REQUEST)

    def on_stopped(self, replica: Replica, reason: str) -> None:
        if not self.remaining():
            self._fail(reason)
            return
        logger.error("Replica %d: %s The others take its requests.", replica.index, reason)
        requests = list(replica.in_flight.requests)
        for request in requests:
            replica.in_flight.remove(request)
        self._assign(requests, None)

    def on_error(self, error: Exception) -> None:
        logger.error("The engine's output could not be handled.", exc_info=error)
        self._fail(f"The front end failed with {type(error).__name__}: {error}")

    def _assign(self, requests: Sequence[Request], rank: int | None) -> None:
        if len(self.replicas) == 1:
            self.replicas[0].in_flight.add(requests)
            return
        usable = self._usable() if rank is None else [self.replicas[rank]]
        loads = {replica.index: replica.in_flight.num_sequences for replica in usable}
        groups = defaultdict[int, list[Request]](list)
        for request in requests:
            request.replica = self.router.choose(request.sequences[0], loads)
            loads[request.replica] += len(request.sequences)
            groups[request.replica].append(request)
        for index, group in groups.items():
            self.replicas[index].in_flight.add(group)

    def remaining(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state != "stopped"]

    def _usable(self) -> list[Replica]:
        """If none can serve now, requests wait for one that is restarting."""
        return [replica for replica in self.replicas if replica.is_healthy] or self.remaining()

    def _fail_requests(self, requests: list[Request], cause: str) -> None:
        """For requests that no engine holds."""
        self.tracker.cut_short(requests, "error", cause)
        for request in requests:
            self._close(request)

    def _close(self, request: Request) -> None:
        self.replicas[request.replica].in_flight.remove(request)
        self.wakers.pop(request).wake()

    async def _start_engines(self, text: ModelText) -> None:
        plan = self.replicas[0].args, text, self.training.weights.have_changed
        wake = await asyncio.to_thread(self.version.plan_wake, *plan)
        self._wake_failure = wake.failure
        await self.training.hold("sleep")
        for replica in self.replicas:
            replica.wake(wake.files)
        await self.until(lambda: all(r.state != "waking" for r in self.replicas))
        self._wake_failure = None
        if errors := [r.wake_error for r in self.replicas if r.wake_error is not None]:
            await self._release_devices()
            raise copy.copy(errors[0])
        self.version.note_wake(wake, self.sleep.level)
        self.sleep.has_engines = True

    async def _notice_dead_sleepers(self) -> None:
        """If one engine has died in its sleep, all are started anew."""
        if self.training.is_asleep and any(r.state != "serving" for r in self.remaining()):
            await self._release_devices()
            self.training.weights.note_sleep(1, has_engines=False)

    async def _release_devices(self) -> None:
        self.sleep.has_engines = False
        for replica in self.replicas:
            replica.sleep()
        await self.until(lambda: not any(replica.has_process for replica in self.replicas))

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await asyncio.sleep(_POLL_S)
        self.connect()

    async def in_turn(self, change: Callable[[], Awaitable[_Result]]) -> _Result:
        """Run a change after those before it. Cancelling the caller does not stop it."""
        self.connect()
        earlier = self._last_change

        async def run() -> _Result:
            if earlier is not None and not earlier.done():
                await asyncio.wait([earlier])
            self.connect()
            return await change()

        self._last_change = task = asyncio.create_task(run())
        return await asyncio.shield(task)

    def _fail(self, message: str) -> None:
        if self._failure is None:
            self._failure = message
            logger.error("%s%s", self.label, message)
        self.shutdown()

    def _end_requests(self) -> None:
        assert self._failure is not None
        for replica in self.replicas:
            replica.close(self._failure)
        self.training.weights.close()
        wakers, self.wakers = self.wakers, {}
        for waker in wakers.values():
            waker.failure = self._failure
            waker.wake()
        if wakers:
            self.tracker.cut_short(wakers, "abort" if self._failure == _SHUT_DOWN else "error")


def _keep_dense_replicas_apart(args: EngineArgs) -> None:
    """With no experts to share, joining would only make them wait for each other."""
    if joined_replicas(args) > 1:
        pin_commits(args)
        if not ModelConfig.load(args).get("num_local_experts"):
            logger.warning("enable_expert_parallel has no effect: %s has no experts.", args.model)
            args.enable_expert_parallel = False


def _is_current(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
