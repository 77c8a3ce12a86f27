"""A worker's end of a transfer."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from paceline.exceptions import ValidationError, WeightUpdateError
from paceline.transfer import groups
from paceline.transfer.info import InitInfo, IpcHandles, UpdateInfo
from paceline.transfer.packing import TensorSpec, Unpacker, specs_of

# Each lasts until the next is asked for, in the order of the current stream.
Tensors: TypeAlias = Iterator[tuple[str, torch.Tensor]]


class Receiver(Protocol):
    def check(self, info: UpdateInfo) -> None:
        """Raises if `receive` could not even begin. It does not wait for the trainer."""

    def refuse(self, reason: str) -> None:
        """Tell the trainer, if it listens, that this call's tensors will not be taken."""

    def receive(self, info: UpdateInfo) -> Tensors: ...

    def end_update(self) -> None: ...

    def close(self) -> None: ...


class BroadcastReceiver:
    """The first worker announces each step to paceline's own trainer side, through the store.

    So that side learns of a refusal before it broadcasts, and forms the group anew with an
    engine that has been restarted. Any other trainer has to begin again with a new init.
    """

    def __init__(
        self, backend: str, init: InitInfo, index: int, device: torch.device, timeout_s: float
    ) -> None:
        """`index` is this worker's, among those of all replicas."""
        self._backend, self._init, self._device = backend, init, device
        self._rank, self._is_first, self._timeout_s = init.rank_offset + index, not index, timeout_s
        self._store: Any = None
        self._group: groups.Group | None = None
        self._generation = ""

    def join(self) -> None:
        init = self._init
        if (unique_id := init.nccl_id) is None:
            self._open_store()
            self._announce(f"{self._backend} ")
            self._form_group()
        elif self._backend == "nccl":
            self._group = groups.Nccl(unique_id, self._rank, init.world_size, self._device)
        else:
            raise ValidationError("gloo has no unique id. Give master_address and master_port.")

    def use_generation(self, generation: str) -> None:
        """A new one says that some worker has lost the group."""
        if generation != self._generation:
            self._leave_group()
            self._generation = generation

    def check(self, info: UpdateInfo) -> None:
        if info.src >= self._init.rank_offset or info.ipc_handles is not None:
            raise ValidationError(
                f"Over {self._backend}, update_info has no ipc_handles, and its src is below "
                f"rank_offset ({self._init.rank_offset})."
            )
        if self._group is None and not self._can_rejoin():
            raise WeightUpdateError(
                "The connection to the trainer was lost. Call init_weight_transfer_engine again."
            )

    def refuse(self, reason: str) -> None:
        if self._init.packed and self._store is not None:
            self._announce(f"refused {reason}")

    def receive(self, info: UpdateInfo) -> Tensors:
        try:
            if self._init.packed and self._store is not None:
                self._announce(f"{self._backend} {self._generation}")
            group, specs = self._group or self._form_group(), specs_of(info)
            if self._init.packed:
                yield from self._receive_packed(group, specs, info.src)
                return
            for spec in specs:
                group.broadcast(tensor := spec.empty(group.device), info.src)
                yield spec.name, tensor
        except BaseException:  # the others may be anywhere in the run of broadcasts
            self._leave_group()
            raise

    def end_update(self) -> None:
        pass

    def close(self) -> None:
        self._leave_group()
        self._store = None

    def _receive_packed(self, group: groups.Group, specs: list[TensorSpec], src: int) -> Tensors:
        unpacker = Unpacker(self._init.packed_buffer_size_bytes)
        unpacker.expect(specs)
        size = min(self._init.packed_buffer_size_bytes, sum(spec.nbytes + 16 for spec in specs))
        buffer = torch.empty(size, dtype=torch.uint8, device=group.device)
        while not unpacker.is_done:
            group.broadcast(chunk := buffer[: unpacker.next_size()], src)
            yield from unpacker.unpack(chunk)

    def _can_rejoin(self) -> bool:
        if not self._init.packed or self._init.nccl_id is not None:
            return False
        self._open_store()
        return bool(self._store.check([groups.TRAINER_KEY]))

    def _open_store(self) -> None:
        host, port = self._init.master_address, self._init.master_port
        assert host is not None and port is not None
        if self._store is None:
            self._store = groups.open_store(host, port, self._init.world_size, self._timeout_s)

    def _announce(self, text: str) -> None:
        if self._is_first:
            key = groups.ANNOUNCEMENTS_KEY
            self._store.set(f"{key}/{self._store.add(key, 1)}", text)

    def _form_group(self) -> groups.Group:
        place = self._generation, self._rank, self._init.world_size, self._device
        self._group = groups.join(self._backend, self._store, *place)
        return self._group

    def _leave_group(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()


class IpcReceiver:
    """Reads the trainer's tensors where they lie, on the same GPU."""

    def __init__(self, init: InitInfo, device: torch.device) -> None:
        self._is_packed, self._device = init.packed, device
        self._gpu = str(torch.cuda.get_device_properties(device).uuid)
        self._packed: tuple[Unpacker, torch.Tensor] | None = None  # from call to call

    def check(self, info: UpdateInfo) -> None:
        handles = info.ipc_handles
        if not self._is_packed and isinstance(handles, list):
            opened = handles
        elif self._is_packed and self._packed is not None:
            opened = []
        elif self._is_packed and isinstance(handles, dict) and info.chunk_capacity:
            opened = [handles]
        else:
            raise ValidationError(
                "Over CUDA IPC, update_info needs ipc_handles: one for each name, or if init_info "
                "said packed, the buffer's, with its chunk_capacity."
            )
        if any(self._gpu not in one for one in opened):
            raise ValidationError(f"ipc_handles has none for this worker's GPU, {self._gpu}.")

    def refuse(self, reason: str) -> None:
        self._packed = None

    def receive(self, info: UpdateInfo) -> Tensors:
        specs, handles = specs_of(info), info.ipc_handles
        if not self._is_packed:
            assert isinstance(handles, list)
            # All are opened first: closing one waits for the device, and tensors share handles.
            tensors = list(map(self._open, specs, handles))
            yield from zip(info.names, tensors, strict=True)
            return
        if self._packed is None:
            assert isinstance(handles, dict) and info.chunk_capacity
            handle = handles[self._gpu]
            spec = TensorSpec("", [max(handle.storage_bytes - handle.offset, 0)], torch.uint8)
            self._packed = Unpacker(info.chunk_capacity), self._open(spec, handles)
        unpacker, buffer = self._packed
        if info.last:
            self._packed = None
        unpacker.expect(specs)
        yield from unpacker.unpack(buffer)

    def end_update(self) -> None:
        self._packed = None

    def close(self) -> None:
        self._packed = None

    def _open(self, spec: TensorSpec, handles: IpcHandles) -> torch.Tensor:
        handle = handles[self._gpu]
        tensor: torch.Tensor = rebuild_cuda_tensor(  # type: ignore[no-untyped-call]
            torch.Tensor,
            torch.Size(spec.shape),
            tuple(handle.stride),
            handle.offset,
            torch.storage.TypedStorage,
            spec.dtype,
            self._device.index,
            handle.memory,
            handle.storage_bytes,
            handle.storage_offset,
            False,
            handle.counter_file,
            handle.counter_offset,
            handle.event,
            handle.waits_for_event,
        )
        return tensor
