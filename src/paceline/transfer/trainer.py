"""A trainer's end of a transfer. The functions that vLLM has too take the same arguments."""

import os
import socket
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
from torch.multiprocessing.reductions import reduce_tensor

from paceline.exceptions import WeightUpdateError
from paceline.transfer import groups
from paceline.transfer.info import PACKED_BYTES, plain_ipc_handles
from paceline.transfer.packing import dtype_name, pack

_TIMEOUT_S = 300.0


class Communicator:
    """Rank 0 of a transfer. The workers say whether it runs over NCCL or gloo."""

    def __init__(self, host: str, port: int, world_size: int) -> None:
        self.world_size = world_size
        store = groups.open_store(host, port, world_size, _TIMEOUT_S, hosts=True)
        self.group = SimpleNamespace(store=store)  # trainers drop the store to free the port
        store.set(groups.TRAINER_KEY, "")
        self._num_heard = 0
        self._generation: str | None = None
        self.await_workers()

    @property
    def device(self) -> torch.device:
        return self._joined.device

    def broadcast(self, tensor: torch.Tensor, src: int = 0, stream: Any = None) -> None:
        with torch.cuda.stream(stream):
            self._joined.broadcast(tensor.to(self.device).contiguous(), src)

    def await_workers(self) -> None:
        """Follow their next announcement. After a restart, that is to form the group anew."""
        store, self._num_heard = self.group.store, self._num_heard + 1
        text = store.get(f"{groups.ANNOUNCEMENTS_KEY}/{self._num_heard}").decode()
        backend, _, detail = text.partition(" ")
        if backend == "refused":
            raise WeightUpdateError(f"The engine refused the update. {detail}")
        if detail != self._generation:
            if self._generation is not None:
                self._joined.close()
            on_gpu = backend == "nccl"
            device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else None
            self._joined: groups.Group = groups.join(
                backend, store, detail, 0, self.world_size, device or torch.device("cpu")
            )
            self._generation = detail


def trainer_init(init_info: Any) -> Communicator:
    """Call it while the engine handles `init_weight_transfer_engine` with the same `init_info`."""
    info = init_info if isinstance(init_info, Mapping) else vars(init_info)
    return Communicator(info["master_address"], info["master_port"], info["world_size"])


def packed_nccl_broadcast_producer(
    iterator: Iterable[tuple[str, torch.Tensor]],
    group: Communicator,
    src: int = 0,
    post_iter_func: Callable[[tuple[str, torch.Tensor]], torch.Tensor] = lambda item: item[1],
    buffer_size_bytes: int = PACKED_BYTES,
    num_buffers: int = 1,
) -> None:
    """Call it while the engine handles `update_weights`, if `init_info` said packed.

    One buffer serves, whatever `num_buffers` says.
    """
    group.await_workers()
    for chunk in pack(map(post_iter_func, iterator), buffer_size_bytes, group.device):
        group.broadcast(chunk, src)
    if group.device.type == "cuda":
        torch.cuda.current_stream(group.device).synchronize()


def describe(named_tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, Any]:
    """The `update_info` for tensors that will be broadcast in this order."""
    tensors = dict(named_tensors)
    return {
        "names": list(tensors),
        "dtype_names": [dtype_name(tensor.dtype) for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


def describe_for_ipc(named_tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, Any]:
    """The `update_info`, fit for JSON, for CUDA tensors that stay as they are during the call."""
    tensors, handles = dict(named_tensors), []
    for tensor in tensors.values():
        gpu = str(torch.cuda.get_device_properties(tensor.device).uuid)
        handles.append({gpu: reduce_tensor(tensor.detach())[1]})  # type: ignore[no-untyped-call]
    plain = msgspec.to_builtins(plain_ipc_handles(handles))
    return describe(tensors.items()) | {"ipc_handles": plain}


def get_ip() -> str:
    """Where a trainer waits for the workers. Across machines, set VLLM_HOST_IP."""
    return os.environ.get("VLLM_HOST_IP") or "127.0.0.1"


def get_open_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
