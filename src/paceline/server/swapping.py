"""Several models behind one server: each loads when it is asked for, and makes way for others.

All of this runs on the server's event loop. Every event ends in `_settle`, which looks at the
whole state afresh and starts whatever comes next. A model has at most one task at a time.

Unloading ends the engine's process, because only an exit frees a GPU's context. The front end
stays, with its tokenizer, adapters, counters and sequence of seeds.
"""

import asyncio
import concurrent.futures
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from paceline.api.async_llm import AsyncLLM
from paceline.config import EngineArgs, ModelConfig
from paceline.config.checkpoint_files import Fingerprint, find_weight_files, take_fingerprint
from paceline.config.commits import pin_commits
from paceline.exceptions import ConfigError, EngineDeadError, PacelineError
from paceline.messages import MemoryNeed
from paceline.replicas.engine_process import Spares
from paceline.replicas.survey import survey
from paceline.server.args import ServerArgs
from paceline.server.errors import ApiError
from paceline.server.models import Needs, ServedModel, ServedModels
from paceline.server.service import Service
from paceline.server.shares import Claim, Wish, divide

logger = logging.getLogger(__name__)

T = TypeVar("T")
_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 300.0


class SwappedModel(ServedModel):
    args: ServerArgs

    def __init__(self, engine_args: EngineArgs, args: ServerArgs) -> None:
        super().__init__(engine_args, args)
        self.need: MemoryNeed | None = None  # None until its config has been read
        self.claim: Claim | None = None
        self.files: Fingerprint | None = None
        self.is_prepared = False  # its files are at hand, and it waits only for room
        self.holds_memory = False
        self.is_leaving = False  # another waits for its memory, so it takes no new requests
        self.was_controlled = False  # its files may no longer be the model that clients know
        self.task: asyncio.Task[None] | None = None
        self.num_users = 0
        self.waiters: dict[asyncio.Future[None], float] = {}  # oldest first, with their arrivals
        self.last_used = -math.inf
        self.failure = ""
        self.retry_at = self.retry_s = 0.0
        self.num_loads = self.num_failures = 0
        self.load_s = 0.0

    @property
    def num_waiting(self) -> int:
        return len(self.waiters)


class SwappedModels(ServedModels):
    all: Sequence[SwappedModel]
    swaps = True

    def __init__(self, models: Sequence[SwappedModel], total_share: float | None) -> None:
        """Blocks while it reads the models' configs. `total_share` is theirs, of each device."""
        super().__init__(models)
        _check_together(models)
        self._total_share = total_share
        self._is_closed = False
        self._spares = Spares(model.engine_args.platform for model in models)
        try:
            self._read_needs()
        except BaseException:
            self._spares.close()
            raise

    async def load_pinned(self) -> None:
        """In turn, since one that turns out to need more changes the others' shares."""
        for model in self.all:
            if model.args.pinned and model.state != "failed":
                try:
                    (await self.hold(model, "engine"))()
                except ApiError:  # it has been logged, and the other models can still serve
                    continue

    async def hold(self, model: ServedModel, needs: Needs) -> Callable[[], None]:
        assert isinstance(model, SwappedModel)
        if needs == "text" and model.service is not None:
            return lambda: None
        if needs == "control" and not model.args.pinned:
            message = f"Unloading `{model.name}` would undo this call. Serve it as pinned."
            raise ApiError(400, message, "model")
        if model.state == "loaded" and not model.is_leaving:
            model.num_users += 1
            model.last_used = time.monotonic()
        else:
            await self._wait_for(model)
        model.was_controlled |= needs == "control"
        return partial(self._release, model)

    async def check_health(self) -> None:
        """The runner calls this every second, which is also when idle models are found."""
        for model in self.all:
            if model.state == "loaded" and model.service is not None:
                try:
                    await model.service.engine.check_health()
                except EngineDeadError as error:
                    self._fail(model, error, "has stopped")
                    self._forget_engine(model)
        self._settle()

    async def check_ready(self) -> None:
        """Always: only a request would make a failed model try again."""

    def close(self) -> None:
        """Leaves no process. Call it while the loop rests; open requests fail once it runs."""
        self._is_closed = True
        try:
            for model in self.all:
                _answer_waiters(model, "The server is shutting down.")
                if model.service is not None:
                    model.service.engine.shutdown()
        finally:
            self._spares.close()

    async def _wait_for(self, model: SwappedModel) -> None:
        """On return, the caller is one of the model's users."""
        if self._is_closed:
            raise ApiError(503, "The server is shutting down.")
        if model.state == "failed" and time.monotonic() < model.retry_at:
            raise ApiError(503, model.failure)
        if model.num_waiting >= model.args.max_num_queued_reqs:
            raise ApiError(503, f"The queue for `{model.name}` is full. Try again shortly.")
        turn = asyncio.get_running_loop().create_future()
        model.waiters[turn] = time.monotonic()
        self._settle()
        try:
            await asyncio.shield(turn)  # so that only `_answer_waiters` completes it
        except asyncio.CancelledError:
            if not turn.done():
                del model.waiters[turn]
                self._settle()
            elif turn.exception() is None:
                self._release(model)
            raise
        if model.service is None:  # its engine stopped before this task had its turn
            self._release(model)
            raise ApiError(503, model.failure)

    def _release(self, model: SwappedModel) -> None:
        model.num_users -= 1
        if not model.num_users:
            model.last_used = time.monotonic()
            self._settle()

    def _settle(self) -> None:
        """Models get their turns in the order of their oldest waiting requests."""
        if self._is_closed:
            return
        leaving: set[SwappedModel] = set()
        awaited: set[str] = set()  # devices on which an earlier model waits for room
        wanted = [model for model in self.all if model.waiters]
        for model in sorted(wanted, key=lambda one: next(iter(one.waiters.values()))):
            if model.state == "loaded":
                if model not in leaving:
                    _answer_waiters(model)
            elif model.task is None and not model.is_prepared:
                model.state = "loading"
                self._begin(model, self._prepare)
            elif model.task is None:
                assert model.claim is not None
                if awaited.isdisjoint(model.claim.devices):
                    leaving.update(self._make_way_for(model, model.claim))
                if model.is_prepared:
                    awaited |= model.claim.devices
        now = time.monotonic()
        for model in self.all:
            model.is_leaving, idle_s = model in leaving, model.args.unload_after or math.inf
            if model.state == "loading" and not model.waiters and model.task is None:
                model.is_prepared, model.state = False, "unloaded"  # its clients have gone
            is_idle = model.state == "loaded" and not model.num_users and not model.args.pinned
            if is_idle and now - model.last_used >= idle_s:
                self._begin_unload(model, f"it has been idle for {idle_s:g} s")

    def _make_way_for(self, model: SwappedModel, claim: Claim) -> list[SwappedModel]:
        """Loads it if it fits. Returns the models that are in its way."""
        in_the_way = self._in_the_way(model, claim)
        if in_the_way is None:
            self._fail(model, ConfigError("The pinned models leave no room for it."))
            self._forget_engine(model)  # so that its share is worked out again
        elif not in_the_way:
            model.is_prepared, model.holds_memory = False, True
            self._begin(model, self._load)
        elif not any(other.num_users or other.state == "loading" for other in in_the_way):
            for other in in_the_way:
                if other.state == "loaded":
                    self._begin_unload(other, f"{model.name} needs its memory")
        return in_the_way or []

    def _in_the_way(self, model: SwappedModel, claim: Claim) -> list[SwappedModel] | None:
        """Those that are going anyway, then idle ones, then busy ones; least recently used first.

        A pinned model's memory is kept for it even while it has failed.
        """

        def fits_without(gone: list[SwappedModel]) -> bool:
            staying = (other for other in others if other not in gone)
            return claim.fits_beside(other.claim for other in staying if other.claim)

        def reluctance(other: SwappedModel) -> tuple[bool, bool, float]:
            is_busy = bool(other.num_users) or other.state == "loading"
            return other.state != "unloading", is_busy, other.last_used

        others = [m for m in self.all if m is not model and (m.holds_memory or m.args.pinned)]
        gone = sorted((other for other in others if not other.args.pinned), key=reluctance)
        if not fits_without(gone):
            return None
        for other in gone[::-1]:  # spare each that can stay, the most deserving first
            if fits_without(fewer := [one for one in gone if one is not other]):
                gone = fewer
        return gone

    def _begin(self, model: SwappedModel, work: Callable[[SwappedModel], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await work(model)
            except Exception as error:
                if not self._is_closed:
                    self._fail(model, error)
            model.task = None
            self._settle()

        assert model.task is None
        model.task = asyncio.create_task(run())

    async def _prepare(self, model: SwappedModel) -> None:
        """All that can be done or can fail before another model has to make way."""
        files = await _in_thread(partial(_fetch, model.engine_args))
        if model.files not in (None, files):
            logger.info("%s: its files have changed, so it starts anew.", model.name)
            self._forget_engine(model)
            model.need = None
        model.files = files
        if model.need is None:
            [need] = await _in_thread(partial(survey, [model.engine_args]))
            if isinstance(need, Exception):
                raise need
            model.need, model.max_model_len = need, need.max_model_len
        if model.service is None:
            try:
                self._share_out()
            except ConfigError:
                model.need = None  # or no other model's share could be worked out
                raise
        model.is_prepared = True

    async def _load(self, model: SwappedModel) -> None:
        claim = model.claim
        assert claim is not None
        logger.info("%s is loading.", model.name)
        started = time.monotonic()
        if model.service is not None:
            try:
                await model.service.engine.reload()
            except (ConfigError, EngineDeadError) as error:  # as when less memory is free now
                if self._is_closed:
                    raise
                logger.warning("%s starts anew: %s", model.name, error)
                await _in_thread(model.service.engine.shutdown)
                model.service = None
        if model.service is None:
            try:
                await self._start(model, claim)
            except ConfigError as error:
                if not self._ask_for_more(model, claim):
                    raise
                logger.info("%s tries again with more memory: %s", model.name, error)
                model.holds_memory = False
                return
        model.load_s, model.retry_s = time.monotonic() - started, 0.0
        model.num_loads += 1
        logger.info("%s is loaded, after %.1f s.", model.name, model.load_s)
        # Its requests go in now, or a model that waits behind it would unload it unused.
        model.state, model.last_used = "loaded", time.monotonic()
        _answer_waiters(model)

    async def _start(self, model: SwappedModel, claim: Claim) -> None:
        args = dataclasses.replace(model.engine_args, gpu_memory_utilization=claim.engine_share)
        start = partial(AsyncLLM, args, spares=self._spares, label=f"{model.name}: ")
        engine = await _in_thread(start)
        try:
            serve = partial(Service, engine, model.args, model.args.max_num_queued_reqs)
            service = await _in_thread(serve)
            service.adapters.is_taken = partial(self._is_taken, model)
            await service.load_adapters()
            await engine.check_health()  # which puts it under the loop's supervision
        except Exception:
            await _in_thread(engine.shutdown)
            raise
        self._adopt(model, service)

    def _ask_for_more(self, model: SwappedModel, claim: Claim) -> bool:
        """A need is an estimate, so a share that was made from one is doubled before giving up."""
        if (need := model.need) is None or model.engine_args.gpu_memory_utilization:
            return False
        model.need = replace(need, share=need.share and 2 * claim.share)
        try:
            has_grown = self._divide()[model.name].parts > claim.parts
        except ConfigError:
            has_grown = False
        if not has_grown:
            model.need = need
        return has_grown

    def _begin_unload(self, model: SwappedModel, reason: str) -> None:
        logger.info("%s is unloading: %s.", model.name, reason)
        model.state = "unloading"
        self._begin(model, self._unload)

    async def _unload(self, model: SwappedModel) -> None:
        assert model.service is not None
        try:
            await model.service.engine.unload()
        except EngineDeadError:  # it has just stopped, which frees its memory too
            self._forget_engine(model)
        model.state, model.holds_memory = "unloaded", False
        logger.info("%s is unloaded.", model.name)

    def _fail(self, model: SwappedModel, error: Exception, verb: str = "failed to load") -> None:
        """For a model that has no process. For a while, its requests are refused at once."""
        is_foreseen = isinstance(error, PacelineError | ApiError | OSError)
        model.failure = f"The model `{model.name}` {verb}. {error}"
        model.retry_s = min(2 * model.retry_s or _FIRST_RETRY_S, _LAST_RETRY_S)
        model.retry_at = time.monotonic() + model.retry_s
        if model.was_controlled:
            model.retry_at = math.inf
            model.failure += " Calls may have changed it, so it is not loaded from its files again."
        logger.error("%s", model.failure, exc_info=None if is_foreseen else error)
        model.state, model.is_prepared, model.holds_memory = "failed", False, False
        model.num_failures += 1
        _answer_waiters(model, model.failure)

    def _forget_engine(self, model: SwappedModel) -> None:
        """For one that has no process. Its next load is as its first was."""
        if (service := model.service) is not None:
            model.service = None
            service.engine.shutdown()

    def _read_needs(self) -> None:
        needs = survey([model.engine_args for model in self.all])
        if all(isinstance(need, Exception) for need in needs):
            raise ConfigError(" ".join(dict.fromkeys(map(str, needs))))
        for model, need in zip(self.all, needs, strict=True):
            if isinstance(need, Exception):
                self._fail(model, need, "cannot be loaded")
            else:
                model.need, model.max_model_len = need, need.max_model_len
        self._share_out()

    def _share_out(self) -> None:
        """A model that has been started keeps the share that it has."""
        claims = self._divide()
        for model in self.all:
            if model.service is None and not model.holds_memory:
                model.claim = claims.get(model.name)

    def _divide(self) -> dict[str, Claim]:
        wishes = {}
        for model in self.all:
            given = model.engine_args.gpu_memory_utilization
            if model.args.pinned and model.service is not None and model.claim is not None:
                given = model.claim.share
            if model.need is not None:
                wishes[model.name] = Wish(model.need, given, model.args.pinned)
        return divide(wishes, self._total_share)

    def _is_taken(self, asker: SwappedModel, name: str) -> bool:
        others = (model for model in self.all if model is not asker)
        return any(model.answers_to(name) or name in model.named_adapters for model in others)


def _check_together(models: Sequence[SwappedModel]) -> None:
    seen: set[str] = set()
    for model in models:
        if model.engine_args.distributed_executor_backend == "ray":
            raise ConfigError("Ray assigns devices by itself, so its models cannot be swapped.")
        names = {*model.names, *model.named_adapters}
        if twice := names & seen:
            raise ConfigError(
                f"`{min(twice)}` names two models or adapters. Give served-model-name and "
                "lora-modules for each model, in --models or in the config file."
            )
        seen |= names


def _answer_waiters(model: SwappedModel, refusal: str | None = None) -> None:
    """Without a refusal they become its users, so that it stays until their tasks have run."""
    waiters, model.waiters = model.waiters, {}
    for turn in waiters:
        if refusal is None:
            model.num_users += 1
            model.last_used = time.monotonic()
            turn.set_result(None)
        else:
            turn.set_exception(ApiError(503, refusal))


def _fetch(args: EngineArgs) -> Fingerprint:
    """Downloads what is missing. A hub model keeps its commit for as long as the server runs."""
    pin_commits(args)
    files = ModelConfig.load(args).files
    if args.load_format != "dummy":
        find_weight_files(files, args.load_format)
    return take_fingerprint(args)


async def _in_thread(work: Callable[[], T]) -> T:
    """Unlike a thread of the loop's pool, this does not keep a server from exiting mid-download."""
    result = concurrent.futures.Future[T]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="paceline-load", daemon=True).start()
    return await asyncio.wrap_future(result)
