"""A trainer and the workers that it broadcasts to, outside of any default process group.

They meet at a TCP store that the trainer hosts. NCCL is called directly and not through PyTorch,
since that is what a trainer with vLLM's own code does at the other end.
"""

import ctypes
import functools
import pickletools
import socket
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from paceline.transfer.info import NCCL_ID_BYTES
from paceline.transfer.packing import bytes_of

# Keys in the store. Only paceline's own trainer side reads or writes those under paceline/.
NCCL_ID_KEY = "broadcast_from/0/0"
TRAINER_KEY = "paceline/trainer"  # set if the trainer reads the workers' announcements
ANNOUNCEMENTS_KEY = "paceline/announcements"  # their count; and with /N, each of them

_NCCL_UINT8, _NCCL_FLOAT32, _NCCL_SUM = 1, 7, 0


class Group(Protocol):
    device: torch.device  # where its tensors must be

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        """Of a contiguous tensor, in order with the current stream."""

    def close(self) -> None: ...


def open_store(host: str, port: int, size: int, timeout_s: float, *, hosts: bool = False) -> Any:
    listener = None
    if hosts:  # left to itself, the store listens on every interface
        family = socket.getaddrinfo(host, port)[0][0]
        listener = socket.create_server((host, port), family=family).detach()
    return dist.TCPStore(  # type: ignore[attr-defined]
        host,
        port,
        size,
        is_master=hosts,
        timeout=timedelta(seconds=timeout_s),
        wait_for_workers=not hosts,  # a worker then counts itself in, as vLLM's trainers expect
        master_listen_fd=listener,
    )


def join(
    backend: str, store: Any, generation: str, rank: int, size: int, device: torch.device
) -> Group:
    """Waits for all the others. A group that is formed anew at one store has a new `generation`."""
    if backend == "gloo":
        return _Gloo(store, generation, rank, size)
    if rank == 0:
        store.set(NCCL_ID_KEY + generation, Nccl.new_id())
    return Nccl(read_nccl_id(store.get(NCCL_ID_KEY + generation)), rank, size, device)


def read_nccl_id(stored: bytes) -> bytes:
    """vLLM's trainers store it pickled. Its bytes are picked out, and nothing is unpickled."""
    if len(stored) == NCCL_ID_BYTES:
        return stored
    for _, value, _ in pickletools.genops(stored):
        if isinstance(value, bytes) and len(value) == NCCL_ID_BYTES:
            return value
    raise ValueError("The trainer's store holds no NCCL id.")


class _Gloo:
    device = torch.device("cpu")

    def __init__(self, store: Any, generation: str, rank: int, size: int) -> None:
        kind: Any = dist.ProcessGroupGloo
        options = kind._Options()
        options._timeout = store.timeout
        options._devices = [kind.create_device(hostname=_address_towards(store.host, store.port))]
        own = dist.PrefixStore(f"paceline/gloo{generation}", store)  # type: ignore[attr-defined]
        self._group = kind(own, rank, size, options)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        self._group.broadcast(bytes_of(tensor), src).wait()

    def close(self) -> None:
        self._group = None  # its sockets close, which ends the others' waits


def _address_towards(host: str, port: int) -> str:
    """This machine's, on the way to the host. A datagram socket finds it, and sends nothing."""
    family, _, _, _, target = socket.getaddrinfo(host, port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


class _NcclId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * NCCL_ID_BYTES),)


class Nccl:
    def __init__(self, unique_id: bytes, rank: int, size: int, device: torch.device) -> None:
        self.device, self._handle = device, c_void_p()
        with torch.cuda.device(device):
            probe, own = torch.zeros(1, device=device), _NcclId.from_buffer_copy(unique_id)
            _call_nccl("ncclCommInitRank", byref(self._handle), size, own, rank)
            self._collect("ncclAllReduce", probe, _NCCL_FLOAT32, _NCCL_SUM)  # as vLLM's side does
            torch.cuda.synchronize()

    @staticmethod
    def new_id() -> bytes:
        _call_nccl("ncclGetUniqueId", byref(unique_id := _NcclId()))
        return bytes(unique_id)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        with torch.cuda.device(self.device):
            self._collect("ncclBroadcast", bytes_of(tensor), _NCCL_UINT8, src)

    def close(self) -> None:
        handle, self._handle = self._handle, c_void_p()
        if handle:
            _call_nccl("ncclCommAbort", handle)  # destroying it would wait for the others

    def _collect(self, name: str, tensor: torch.Tensor, kind: int, op_or_root: int) -> None:
        address, stream = tensor.data_ptr(), torch.cuda.current_stream().cuda_stream
        _call_nccl(name, address, address, tensor.numel(), kind, op_or_root, self._handle, stream)


@functools.cache
def _nccl() -> ctypes.CDLL:
    """The one that PyTorch has loaded."""
    library = ctypes.CDLL("librccl.so" if torch.version.hip else "libnccl.so.2")
    collective = c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
    library.ncclAllReduce.argtypes = library.ncclBroadcast.argtypes = collective
    library.ncclGetUniqueId.argtypes = (POINTER(_NcclId),)
    library.ncclCommInitRank.argtypes = POINTER(c_void_p), c_int, _NcclId, c_int
    library.ncclCommAbort.argtypes = (c_void_p,)
    library.ncclGetErrorString.restype = c_char_p
    return library


def _call_nccl(name: str, *arguments: object) -> None:
    if status := getattr(_nccl(), name)(*arguments):
        raise RuntimeError(f"{name} failed: {_nccl().ncclGetErrorString(status).decode()}.")
