"""What a trainer says of a transfer, in vLLM's fields, checked. This needs no torch."""

import base64
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from paceline import checks
from paceline.exceptions import ValidationError

PACKED_ALIGNMENT = 16
PACKED_BYTES = 2**30
NCCL_ID_BYTES = 128

_Info = TypeVar("_Info", bound=Struct)
_Natural: TypeAlias = Annotated[int, Meta(ge=0, le=2**48)]
_Capacity: TypeAlias = Annotated[int, Meta(ge=PACKED_ALIGNMENT, le=2**48)]
_Shape: TypeAlias = Annotated[list[_Natural], Meta(max_length=8)]
_Rank: TypeAlias = Annotated[int, Meta(ge=0, le=2**16)]
_COUNTER_FILE = re.compile(rb"/torch_\d+_\d+_\d+")


class InitInfo(Struct, frozen=True, kw_only=True):
    """Where the trainer waits. Over CUDA IPC, only `packed` counts."""

    master_address: Annotated[str, Meta(pattern=r"^[\w.:-]{1,253}\Z")] | None = None
    master_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    nccl_unique_id_b64: str | None = None  # in place of those two
    rank_offset: _Rank = 1  # that of the first worker; the trainer's ranks come before it
    world_size: _Rank = 0
    packed: bool = False
    packed_buffer_size_bytes: _Capacity = PACKED_BYTES

    @property
    def nccl_id(self) -> bytes | None:
        if self.nccl_unique_id_b64 is None:
            return None
        try:
            unique_id = base64.b64decode(self.nccl_unique_id_b64, validate=True)
        except ValueError:
            unique_id = b""
        if len(unique_id) != NCCL_ID_BYTES:
            raise ValidationError(f"nccl_unique_id_b64 must be {NCCL_ID_BYTES} bytes in base64.")
        return unique_id


class IpcHandle(Struct, frozen=True):
    """The plain values among the arguments that torch's `reduce_tensor` gives for a CUDA tensor."""

    stride: _Shape
    offset: _Natural  # in elements, within the storage
    memory: bytes
    storage_bytes: _Natural
    storage_offset: _Natural  # in bytes, within that memory
    counter_file: bytes
    counter_offset: Annotated[int, Meta(ge=0, lt=10_000)]  # PyTorch's files have so many
    event: bytes | None
    waits_for_event: bool

    def __post_init__(self) -> None:
        if not _COUNTER_FILE.fullmatch(self.counter_file):  # PyTorch writes to it
            raise ValueError("counter_file is not one of PyTorch's")


IpcHandles: TypeAlias = dict[str, IpcHandle]  # of one tensor, by the UUID of the GPU that has it


class UpdateInfo(Struct, frozen=True, kw_only=True):
    """The tensors of one call, in the order in which they come."""

    names: list[Annotated[str, Meta(max_length=1000)]] = []
    dtype_names: list[str] = []
    shapes: list[_Shape] = []
    src: _Rank = 0  # the rank that broadcasts
    ipc_handles: list[IpcHandles] | IpcHandles | None = None  # if packed, of the one buffer
    chunk_capacity: _Capacity | None = None  # with that buffer, in the first call of a transfer
    last: bool = False

    def __post_init__(self) -> None:
        others: list[Any] = [self.dtype_names, self.shapes, self.ipc_handles]
        if any(isinstance(one, list) and len(one) != len(self.names) for one in others):
            raise ValueError("dtype_names, shapes and ipc_handles need an item for each of names")


def read_init_info(given: Any, backend: str, num_workers: int) -> InitInfo:
    info = _convert("init_info", given, InitInfo)
    if backend in ("nccl", "gloo"):
        place = [info.master_address, info.master_port]
        if place.count(None) != (0 if info.nccl_id is None else 2):
            raise ValidationError(
                "init_info needs master_address and master_port, or else nccl_unique_id_b64.",
                parameter="init_info",
            )
        if not 0 < info.rank_offset <= info.world_size - num_workers:
            raise ValidationError(
                f"init_info's world_size must hold the trainer's ranks, and {num_workers} more "
                f"from rank_offset on, but they are {info.world_size} and {info.rank_offset}.",
                parameter="init_info",
            )
    return info


def read_update_info(given: Any) -> UpdateInfo:
    if isinstance(given, Mapping):
        if given.get("ipc_handles_pickled") is not None:
            raise ValidationError(
                "ipc_handles_pickled is refused, since a pickle can run code. Send ipc_handles as "
                "JSON, as paceline.transfer.trainer.describe_for_ipc writes them.",
                parameter="update_info",
            )
        given = {**given, "ipc_handles": plain_ipc_handles(given.get("ipc_handles"))}
    return _convert("update_info", given, UpdateInfo)


def plain_ipc_handles(handles: Any) -> Any:
    """In Python, a trainer may give the arguments from `reduce_tensor` as they are."""
    if isinstance(handles, list):
        return [_plain_by_gpu(one) for one in handles]
    return _plain_by_gpu(handles)


def _plain_by_gpu(handles: Any) -> Any:
    def plain(one: Any) -> Any:
        if not (isinstance(one, tuple) and len(one) == 15):
            return one
        values = list(one[2]), one[3], *one[7:10], *one[11:]
        return dict(zip(IpcHandle.__struct_fields__, values, strict=True))

    if not isinstance(handles, Mapping):
        return handles
    return {gpu: plain(one) for gpu, one in handles.items()}


def _convert(name: str, given: Any, kind: type[_Info]) -> _Info:
    if not isinstance(given, Mapping):
        raise checks.wrong(name, "a dict", given)
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise ValidationError(f"{name} is not valid: {error}.", parameter=name) from None
