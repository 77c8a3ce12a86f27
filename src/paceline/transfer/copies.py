"""The committed tensors, in a file in memory that the front end owns and so outlives an engine.

Each tensor has two places in it. An update writes to the one that is not committed, so a commit is
only the front end's taking over a new list of places, and nothing can leave the file half valid.
"""

import logging
import mmap
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch

from paceline.console.units import format_bytes
from paceline.platforms.gpu.driver import cuda_driver
from paceline.process.host import HostMemory
from paceline.transfer.commands import TensorCopy
from paceline.transfer.packing import TensorSpec, bytes_of, dtype_name, named_dtype

logger = logging.getLogger(__name__)

_SPARE_BYTES = 2**28  # of the host's memory, that copies leave free


def read_copy(path: str, copy: TensorCopy) -> torch.Tensor:
    spec = TensorSpec("", copy.shape, named_dtype(copy.dtype))
    with open(path, "rb") as file:
        pages = mmap.mmap(file.fileno(), spec.nbytes, access=mmap.ACCESS_COPY, offset=copy.offset)
    return torch.frombuffer(pages, dtype=spec.dtype).view(spec.shape)


class CopyWriter:
    """Places stay mapped, and pinned if a GPU writes to them, since both take long."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._places: dict[tuple[int, int], torch.Tensor] = {}  # by offset and size
        self._slab: torch.Tensor | None = None  # the file's start, in which places need no mapping
        self._pinned: list[int] = []
        self._committed: Mapping[str, TensorCopy | None] = {}
        self._end = 0
        self._memory = HostMemory()
        self._has_warned = False

    def reserve(self, sizes: Iterable[int], device: torch.device) -> None:
        """Make room for tensors of these sizes ahead, so that the first updates are quick too."""
        if self._slab is None:
            with suppress(OSError):  # then `write` makes what room it can
                self._slab = self._map(0, 2 * sum(map(_room_for, sizes)), device.type == "cuda")

    def begin(self, committed: Mapping[str, TensorCopy | None]) -> None:
        self._committed = committed
        ends = (max(one.offset, one.spare) + one.room for one in committed.values() if one)
        self._end = max(ends, default=0)

    def write(self, name: str, tensor: torch.Tensor) -> TensorCopy | None:
        """None if the host has no room for it."""
        if (old := self._committed.get(name)) is not None and tensor.nbytes <= old.room:
            offset, spare, room = old.spare, old.offset, old.room
        else:
            room = _room_for(tensor.nbytes)
            offset, spare, self._end = self._end, self._end + room, self._end + 2 * room
        place: torch.Tensor | None
        try:
            if self._slab is not None and offset + room <= len(self._slab):
                place = self._slab[offset:]
            elif (place := self._places.get((offset, room))) is None:
                place = self._places[offset, room] = self._map(offset, room, tensor.is_cuda)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("If the engine dies, it will need a full update: %s.", error)
            return None
        place[: tensor.nbytes].copy_(bytes_of(tensor))
        return TensorCopy(dtype_name(tensor.dtype), tuple(tensor.shape), offset, spare, room)

    def close(self) -> None:
        while self._pinned:
            cuda_driver().unpin(self._pinned.pop())
        self._places, self._slab = {}, None

    def _map(self, offset: int, size: int, pins: bool) -> torch.Tensor:
        if (free := self._memory.usage().free) < size + _SPARE_BYTES:
            raise OSError(f"{format_bytes(free)} of host memory is too little for a copy")
        with open(self._path, "r+b") as file:
            os.posix_fallocate(file.fileno(), offset, size)
            pages = mmap.mmap(file.fileno(), size, offset=offset)
        place = torch.frombuffer(pages, dtype=torch.uint8)
        if pins and torch.version.cuda:
            try:
                cuda_driver().pin(place.data_ptr(), size)
                self._pinned.append(place.data_ptr())
            except RuntimeError as error:  # copies still work, more slowly
                logger.debug("The copy of a tensor is not pinned. %s", error)
        return place


def _room_for(size: int) -> int:
    return size + -size % mmap.ALLOCATIONGRANULARITY
