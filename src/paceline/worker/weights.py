"""`WeightKeeper`: a worker's part in weight updates and in sleep."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from paceline import checks
from paceline.config import EngineArgs, ModelConfig
from paceline.config.checkpoint_files import file_stamp, find_weight_files
from paceline.config.gguf.names import HAS_OTHER_HEAD_ORDER
from paceline.config.parallel import Place
from paceline.config.weight_transfer import WeightTransferConfig
from paceline.exceptions import (
    ConfigError,
    EngineAsleepError,
    EngineDeadError,
    ModelLoadError,
    ValidationError,
    WeightsMissingError,
    WeightUpdateError,
)
from paceline.models.loading.checkpoint import Checkpoint, open_checkpoint
from paceline.models.loading.manifest import Manifest
from paceline.models.updates import Updater
from paceline.platforms.ops import Ops, Region
from paceline.process.heap import trim_heap
from paceline.transfer import commands
from paceline.transfer.commands import Committed, Copies, Copying, Link
from paceline.transfer.copies import CopyWriter, read_copy
from paceline.transfer.info import UpdateInfo
from paceline.transfer.packing import specs_of
from paceline.transfer.receivers import BroadcastReceiver, IpcReceiver, Receiver

if TYPE_CHECKING:
    from paceline.worker.worker import Worker

_REGIONS = {"weights": (Region.WEIGHTS, Region.HELPERS), "kv_cache": (Region.CACHE,)}


def obey(worker: "Worker", command: Any, replica: int) -> Any:
    """For `collective_rpc`, which turns a command into plain data on its way to a rank."""
    if isinstance(command := msgspec.convert(command, commands.Command), commands.Sleep):
        worker.finish_offloading()
    return worker.weight_keeper.obey(command, replica)


def check_transfer(args: EngineArgs, ops: Ops) -> None:
    backend = (args.weight_transfer_config or {}).get("backend")
    if backend == "ipc" and ops.load_device.type != "cuda":
        raise ConfigError("weight_transfer_config's backend ipc needs a GPU. Use gloo.")


class WeightKeeper:
    """An update is open from `Begin`, or from the first tensor, until `Adopt`."""

    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        place: Place,
        ops: Ops,
        dtype: torch.dtype,
        manifests: Sequence[Manifest],
    ) -> None:
        self.lock: AbstractContextManager[Any] = nullcontext()  # that of an `LLM` in this process
        self.is_updating = False
        self._args, self._place, self._manifests = args, place, manifests
        self._ops: Ops | None = ops
        self._dtype = dtype
        self._has_other_head_order = bool(config.get(HAS_OTHER_HEAD_ORDER))
        self._open_checkpoint = _SameCheckpoint(config, args)
        self._committed = Committed()
        self._is_asleep = False  # whether the weights are
        self._receiver: Receiver | None = None
        self._writer: CopyWriter | None = None
        self._refusal: str | None = None  # of the last call in the open update
        self._end_update()

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        """Returns their names. A list is checked as a whole before any of it is loaded."""
        with self.lock:
            self._require_updatable()
            names, checked = set(), weights if isinstance(weights, list | tuple) else ()
            name = None
            try:
                for pair in checked:
                    name, tensor = _named_tensor(pair)
                    self._updater.check(name, tensor.shape, tensor.dtype)
                for pair in weights:
                    name, tensor = _named_tensor(pair)
                    self._add(name, tensor)
                    names.add(name)
            except BaseException as error:
                if self.is_updating:
                    given = [pair[0] for pair in checked if isinstance(pair, list | tuple) and pair]
                    self._refuse([name, *given], str(error) or type(error).__name__)
                raise
            self._refusal = None
            return names

    def obey(self, command: commands.Command, replica: int) -> Any:
        match command:
            case commands.Probe():
                can_sleep = self._live_ops.can_sleep and bool(self._manifests)
                return commands.Status(self.is_updating, self._committed.serial, can_sleep)
            case commands.Connect():
                self._connect(command, replica)
            case commands.Begin():
                self._begin(command, replica)
            case commands.Check(info):
                for name, shape, dtype in specs_of(info):
                    self._updater.check(name, shape, dtype)
                self._open_receiver().check(info)
            case commands.Refuse(names, reason):
                self._refuse(names, reason)
                self._open_receiver().refuse(reason)
            case commands.Receive(info):
                self._receive(info)
            case commands.Prepare(serial):
                return self._prepare(serial)
            case commands.Adopt(committed):
                return self._adopt(committed)
            case commands.Sleep(level):
                self._sleep(level)
            case commands.Wake(tags):
                self._wake(tags)
        return None

    def close(self) -> None:
        """It then holds nothing of the model."""
        self._use_link(None, 0)
        self._close_writer()
        self._ops, self._manifests = None, ()
        vars(self).pop("_updater", None)

    @property
    def _live_ops(self) -> Ops:
        if self._ops is None:
            raise EngineDeadError("This worker has been shut down. Ask the engine for its worker.")
        return self._ops

    @cached_property
    def _updater(self) -> Updater:
        if not self._manifests:
            raise ValidationError(
                f"{self._args.model} runs through transformers, where weights cannot be updated in "
                "place. Use a built-in family, or replace its files during sleep."
            )
        return Updater(self._manifests, self._open_checkpoint, self._place)

    def _require_updatable(self) -> None:
        self._require_writable()
        if self._has_other_head_order:  # most tensors would fit, and give wrong results
            raise ValidationError(
                f"{self._args.model} has its heads in another order than a trainer does, so its "
                "weights cannot be updated. Use the model's safetensors checkpoint."
            )

    def _require_writable(self) -> None:
        if self._live_ops and self._is_asleep:
            raise EngineAsleepError("The weights are asleep. Call wake_up with their tag first.")

    def _end_update(self) -> None:
        self.is_updating = self._makes_copies = False
        self._sent: Copies = {}
        self._owed: set[str] = set()  # announced or refused, and not yet loaded
        self._refusal = None
        self._prepared: int | None = None
        if self._receiver is not None:
            self._receiver.end_update()

    def _connect(self, connect: commands.Connect, replica: int) -> None:
        self._use_link(None, replica)
        if isinstance(receiver := self._use_link(connect.link, replica), BroadcastReceiver):
            receiver.join()
        if writer := self._writer_for(connect.copying, replica):
            writer.reserve(self._updater.tensor_sizes(self._dtype), self._live_ops.load_device)

    def _writer_for(self, copying: Copying | None, replica: int) -> CopyWriter | None:
        if copying is None or (replica, self._place.rank) != (copying.replica, 0):
            return None
        self._writer = self._writer or CopyWriter(copying.path)
        return self._writer

    def _begin(self, begin: commands.Begin, replica: int) -> None:
        self._require_updatable()
        self._updater.abandon()
        self._end_update()
        self._use_link(begin.link, replica)
        if writer := self._writer_for(begin.copying, replica):
            writer.begin(self._committed.tensors)
            self._makes_copies = True
        self.is_updating = True

    def _add(self, name: str, tensor: torch.Tensor) -> None:
        self._updater.check(name, tensor.shape, tensor.dtype)
        self.is_updating, self._prepared = True, None
        self._owed.add(name)
        self._updater.add(name, tensor)
        writer = self._writer if self._makes_copies and tensor.numel() else None
        self._sent.pop(name, None)
        self._sent[name] = None if writer is None else writer.write(name, tensor)
        self._owed.remove(name)

    def _refuse(self, names: Iterable[object], reason: str) -> None:
        self._owed.update(filter(self._updater.knows, (x for x in names if isinstance(x, str))))
        self._refusal = reason

    def _receive(self, info: UpdateInfo) -> None:
        self._owed.update(filter(self._updater.knows, info.names))
        failure = None
        for name, tensor in self._open_receiver().receive(info):
            if failure is None:
                try:
                    self._add(name, tensor)
                except Exception as error:  # the trainer and the other ranks go on to the end
                    failure = error
        self._live_ops.synchronize()  # the trainer may then change what it has lent
        if failure is not None:
            raise failure
        self._refusal = None

    def _prepare(self, serial: int) -> Copies:
        self._require_open()
        if self._refusal is not None or self._owed:
            cause = self._refusal or f"{min(self._owed)} has not arrived."
            raise WeightUpdateError(f"The update is unfinished, and does not serve. {cause}")
        self._updater.finish()
        self._live_ops.synchronize()
        self._prepared = serial
        return self._sent

    def _adopt(self, committed: Committed) -> str | None:
        if not self._manifests:
            return None
        self._require_writable()
        if self._prepared != committed.serial:
            self._updater.abandon()
        self._use(committed, committed.serial in (self._prepared, self._committed.serial))
        try:
            self._updater.finish()
        except (WeightsMissingError, ModelLoadError, OSError) as error:
            return str(error)
        self._use(committed, are_loaded=True)
        self._live_ops.synchronize()
        trim_heap()
        return None

    def _use(self, committed: Committed, are_loaded: bool) -> None:
        path = committed.path or ""
        tensors = committed.tensors.items()
        readers = {name: partial(read_copy, path, copy) if copy else None for name, copy in tensors}
        self._updater.commit(readers, are_loaded=are_loaded)
        self._committed = committed
        self._end_update()

    def _sleep(self, level: int) -> None:
        """What can fail, for lack of host memory, comes first."""
        release, self._is_asleep = self._live_ops.release_region, True
        release(Region.HELPERS, keeps_contents=True)
        if level == 2:
            self._close_writer()
            self._use(self._committed.without_copies(), are_loaded=True)
            self._updater.lose_all()
        release(Region.WEIGHTS, keeps_contents=level == 1)
        release(Region.CACHE, keeps_contents=False)
        trim_heap()

    def _wake(self, tags: list[str]) -> None:
        """A worker that was started for the first tag has all of its memory already."""
        for tag in sorted(tags, reverse=True):
            for region in _REGIONS[tag] if self._live_ops.can_sleep else ():
                try:
                    self._live_ops.restore_region(region)
                except torch.OutOfMemoryError as error:
                    cure = "Free some of the device's memory, and wake it again."
                    raise ConfigError(f"There is no room for {tag}: {error} {cure}") from None
            self._is_asleep &= tag != "weights"

    def _require_open(self) -> None:
        if not self.is_updating:
            raise WeightUpdateError("A rank has had none of this update. Send it again, whole.")

    def _open_receiver(self) -> Receiver:
        self._require_open()
        assert self._receiver is not None
        return self._receiver

    def _use_link(self, link: Link | None, replica: int) -> Receiver | None:
        if link is None:
            receiver, self._receiver = self._receiver, None
            if receiver is not None:
                with suppress(RuntimeError):  # the trainer may have gone
                    receiver.close()
            return None
        if self._receiver is None:
            self._receiver = self._new_receiver(link, replica)
        if isinstance(self._receiver, BroadcastReceiver):
            self._receiver.use_generation(link.generation)
        return self._receiver

    def _new_receiver(self, link: Link, replica: int) -> Receiver:
        config = WeightTransferConfig(**(self._args.weight_transfer_config or {}))
        device, place = self._live_ops.load_device, self._place
        if config.backend == "ipc":
            return IpcReceiver(link.init, device)
        backend = config.backend if device.type == "cuda" else "gloo"
        index = link.replicas.index(replica) * place.num_ranks + place.rank
        return BroadcastReceiver(backend, link.init, index, device, config.timeout)

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


class _SameCheckpoint:
    """Opens the model's checkpoint again, unless its files have changed since this was made."""

    def __init__(self, config: ModelConfig, args: EngineArgs) -> None:
        self._config, self._args = config, args
        self._stamps = self._take_stamps()

    def __call__(self) -> Checkpoint:
        if self._take_stamps() != self._stamps:
            raise WeightsMissingError(
                f"The engine needs tensors that no update has sent, but the files of "
                f"{self._args.model} have changed. Send an update that has all, buffers too."
            )
        return open_checkpoint(self._config, self._args)

    def _take_stamps(self) -> dict[Path, tuple[int, ...]]:
        """Without the time of the last change of status, which a new link moves too."""
        paths = find_weight_files(self._config.files, self._args.load_format)
        return {Path(os.path.abspath(path)): file_stamp(path)[:3] for path in paths}


def _named_tensor(pair: Any) -> tuple[str, torch.Tensor]:
    match pair:
        case (str(name), torch.Tensor() as tensor):
            return name, tensor
    raise checks.wrong("weights", "a name and a tensor", pair, "Each of weights")
