"""`Weights`: which weights the engines serve, and the order of the steps that change them.

An update is committed in two steps. Every rank first completes its weights, and only then does
the front end take the update for its own and let the engines go on. Until then, a failure leads
back to the weights that were committed before.

`LLM` and `AsyncLLM` share this. For an engine in the caller's process, no `await` here suspends.

The front end commits, because only it survives restarts. Open requests are then added again, as
after a restart, so their output is the same whether or not the engine dies later.
"""

import logging
import os
import secrets
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Literal, Protocol

import msgspec
from msgspec.structs import replace

from paceline import checks
from paceline.config import EngineArgs
from paceline.config.parallel import num_ranks
from paceline.config.weight_transfer import WeightTransferConfig
from paceline.exceptions import (
    PacelineError,
    ValidationError,
    WeightsMissingError,
    WeightUpdateError,
)
from paceline.requests.tracker import Tracker
from paceline.transfer import commands
from paceline.transfer.commands import Committed, Copies, Copying, Link
from paceline.transfer.info import UpdateInfo, read_init_info, read_update_info

logger = logging.getLogger(__name__)

_MAX_VERSION_CHARS = 256


class Engines(Protocol):
    @property
    def tracker(self) -> Tracker: ...

    def indices(self) -> list[int]:
        """Of the replicas that have not stopped for good."""

    async def control(self, command: commands.Command) -> list[Any]:
        """Every rank's answer. An error is raised only once all have answered."""

    def holding(self) -> AbstractAsyncContextManager[None]:
        """Inside, no step runs, and every token that was drawn has been recorded."""

    def empty(self) -> None:
        """While they are held: forget all cached state, so that open requests compute it again."""


class Weights:
    """One call at a time."""

    def __init__(self, args: EngineArgs, engines: Engines, *, keeps_copies: bool) -> None:
        """With `keeps_copies`, committed tensors outlive the engines' processes."""
        self._args, self._engines, self._keeps_copies = args, engines, keeps_copies
        self.config = WeightTransferConfig(**(args.weight_transfer_config or {}))
        self.committed = Committed()
        self.lacking: str | None = None  # why the engines cannot serve
        # An update is implicit if `load_weights` opened it, and then no call says when it ends.
        self.update: Literal["explicit", "implicit"] | None = None
        self.keeps_cache = False  # whether a commit leaves what other weights have computed
        self._ending = "Call start_weight_update first."  # why no update is open
        self._link: Link | None = None
        self._last_info: UpdateInfo | None = None
        self._file: int | None = None

    @property
    def have_changed(self) -> bool:
        return bool(self.committed.tensors) or self.update is not None

    @property
    def has_trainer(self) -> bool:
        """Whether sleep should keep the engines, and each tag wake its own part."""
        args = self._args
        return (
            args.enable_sleep_mode or args.weight_transfer_config is not None or self.have_changed
        )

    @property
    def world_size(self) -> int:
        return num_ranks(self._args) * len(self._engines.indices())

    def require_present(self) -> None:
        if self.lacking is not None:
            raise WeightsMissingError(self.lacking)

    async def connect(self, init_info: Any) -> None:
        if self._args.weight_transfer_config is None:
            raise ValidationError(
                "Weight transfer is off. Start the engine with weight_transfer_config, "
                'such as {"backend": "nccl"}.'
            )
        init = read_init_info(init_info, self.config.backend, self.world_size)
        await self.disconnect()
        if self.config.backend != "inproc":
            link = Link(init, self._engines.indices())
            await self._with_trainer(commands.Connect(link, self._copying()))
            self._link = link

    async def disconnect(self) -> None:
        if self.update == "explicit":
            await self.roll_back("The connection to its trainer was closed.")
        self._link = self._last_info = None
        await self._engines.control(commands.Connect(None))

    async def start(self) -> None:
        """An explicit update that is open is dropped, as when its trainer has started afresh."""
        await self.settle()
        if self._link is not None and self._link.replicas != self._engines.indices():
            self._link = None
        async with self._engines.holding():
            self.update = "explicit"
            try:
                await self._engines.control(commands.Begin(self._link, self._copying()))
            except Exception:
                await self.roll_back("It could not be started.")
                raise

    async def receive(self, update_info: Any) -> None:
        self.require_explicit()
        info = UpdateInfo()
        try:
            if self._link is None:
                raise WeightUpdateError(
                    "No trainer is connected: call init_weight_transfer_engine."
                )
            info = read_update_info(update_info)
            if self.config.backend != "ipc" and not info.names and self._last_info is not None:
                info = replace(self._last_info, src=info.src)
            await self._with_trainer(commands.Check(info))
        except ValidationError as error:  # nothing has been touched, so the trainer may try again
            await self._engines.control(commands.Refuse(info.names, str(error)))
            raise
        except Exception as error:
            await self.roll_back(str(error))
            raise
        self._last_info = info
        try:
            await self._with_trainer(commands.Receive(info))
        except Exception as error:
            self.note_lost_link()
            await self.roll_back(str(error))
            raise

    async def finish(self, version: Any = None) -> None:
        self.require_explicit()
        label = None if version is None else _checked_version("weight_version", version)
        try:
            await self._commit(label)
        except Exception as error:
            if self.update is not None:
                await self.roll_back(str(error))
            raise

    def note_loading(self) -> None:
        """A worker has an update open. Requests may wait for it."""
        if self.update != "explicit":
            self.update, self.lacking = "implicit", None

    async def settle(self) -> None:
        """Commit an implicit update. If it is unfinished, it stays open, and nothing serves."""
        if self.update == "implicit":
            try:
                await self._commit(None)
            except (WeightUpdateError, WeightsMissingError) as error:
                self.lacking = str(error)

    async def rename(self, version: Any) -> None:
        label = _checked_version("new_version", version)
        await self.settle()
        async with self._engines.holding():
            self._engines.tracker.begin_version(label)

    async def roll_back(self, cause: str) -> None:
        logger.warning("A weight update is dropped. %s", cause)
        self.update = None
        self._ending = f"The last one was dropped. {cause} Begin again with start_weight_update."
        await self.restore()

    async def restore(self) -> None:
        """Bring the engines to the committed weights, if those are still to be had."""
        try:
            answers = await self._engines.control(commands.Adopt(self.committed))
        except Exception as error:
            self.lacking = f"The engine could not restore its weights: {error}"
            raise
        self.lacking = next(filter(None, answers), None)

    def note_lost_link(self) -> None:
        if self._link is not None:
            self._link = replace(self._link, generation=secrets.token_hex(4))

    def require_explicit(self) -> None:
        if self.update != "explicit":
            raise WeightUpdateError(f"No update is open. {self._ending}")

    async def plan_sleep(self, level: int, has_engines: bool) -> bool:
        """Refuses a sleep that would lose weights. Returns whether the engines can stay."""
        if self.update == "explicit":
            raise WeightUpdateError("An update is open. Call finish_weight_update before sleep.")
        if not (has_engines and self.has_trainer):
            return False
        await self.settle()
        answers = await self._engines.control(commands.Probe())
        stays = all(msgspec.convert(answer, commands.Status).can_sleep for answer in answers)
        has_only_copy = self.update is not None or None in self.committed.tensors.values()
        if level == 1 and not stays and has_only_copy:
            raise ValidationError(
                "This engine sleeps by shutting down, which would lose its updated weights. On "
                "CUDA, start it with enable_sleep_mode. Or sleep at level 2, and send them again.",
                parameter="level",
            )
        return stays

    def note_sleep(self, level: int, has_engines: bool) -> None:
        if level == 2 or not has_engines:
            self.update = None
        if not has_engines:
            self.note_lost_link()
        if level == 2:
            self.committed = self.committed.without_copies()
            if self._file is not None:
                os.ftruncate(self._file, 0)

    async def note_wake(self) -> None:
        """Both tags are awake."""
        if self.update is not None:
            await self.settle()
        elif self.has_trainer or self.lacking:
            await self.restore()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    async def _commit(self, version: str | None) -> None:
        engines, old = self._engines, self.committed
        async with engines.holding():
            answers = await engines.control(commands.Prepare(old.serial + 1))
            sent, *others = (msgspec.convert(answer, Copies) for answer in answers)
            if any(other.keys() != sent.keys() for other in others):
                raise WeightUpdateError("The update is unfinished: some ranks lack some tensors.")
            kept = {name: copy for name, copy in old.tensors.items() if name not in sent}
            self.committed, self.update = Committed(old.serial + 1, kept | sent, self._path), None
            self._ending = "Call start_weight_update first."
            engines.tracker.begin_version(version or str(self.committed.serial))
            if not self.keeps_cache:
                engines.empty()
            await self.restore()
        self.require_present()

    async def _with_trainer(self, command: commands.Command) -> None:
        """For a command that fails if the trainer does. The libraries raise many kinds of error."""
        try:
            await self._engines.control(command)
        except PacelineError:
            raise
        except Exception as error:
            raise WeightUpdateError(f"The transfer failed: {error}") from None

    @property
    def _path(self) -> str | None:
        return None if self._file is None else f"/proc/{os.getpid()}/fd/{self._file}"

    def _copying(self) -> Copying | None:
        """To a file in memory. It has no name, so it ends with this process, however that ends.

        Only this user's processes can open it, and only on this machine.
        """
        if self._file is None and self._keeps_copies:
            with suppress(AttributeError):  # a system other than Linux
                self._file = os.memfd_create("paceline-weights")
                os.fchmod(self._file, 0o600)
        return None if self._path is None else Copying(self._engines.indices()[0], self._path)


def _checked_version(name: str, value: Any) -> str:
    return checks.unicode_text(name, checks.short_text(name, value, _MAX_VERSION_CHARS))
