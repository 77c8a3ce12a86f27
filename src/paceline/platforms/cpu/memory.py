"""The device's memory. It stays mapped until the device closes, so no queued call can dangle."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

WordType: TypeAlias = type[np.int32] | type[np.float32]

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB_SIZE = 256 << 20


@dataclass(slots=True, weakref_slot=True, eq=False)
class Array:
    """Row-major 32-bit words at an address."""

    address: int
    shape: tuple[int, ...]
    dtype: WordType
    base: "Array | None" = None  # a view keeps the array that it shows in use
    gap: int = 0  # words between one leading index and the next; only in an overlaid plain cache

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    def split(self, count: int) -> list["Array"]:
        """Views of `count` equal runs of its rows."""
        shape, size = (self.shape[0] // count, *self.shape[1:]), self.nbytes // count
        return [Array(self.address + i * size, shape, self.dtype, self) for i in range(count)]


def view_of(array: Array) -> torch.Tensor:
    """The array's own memory, which is safe to touch only while the queue is idle."""
    dtype = getattr(torch, array.dtype.__name__)
    if not array.gap:
        return tensor_at(array.address, array.shape, dtype)
    count, rows, width = array.shape
    stride = rows * width + array.gap
    words = tensor_at(array.address, (count * stride - array.gap,), dtype)
    return words.as_strided(array.shape, (stride, width, 1))


def tensor_at(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Arena:
    """Hands out zeroed memory, which takes no room until it is touched."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []
        self._free = range(0)  # the addresses left in the newest slab

    def dense(self, size: int) -> int:
        """For what is used whole: consecutive, and on huge pages where the system has them."""
        size = round_up(max(size, 1), CACHE_LINE)
        if size > len(self._free):
            slab_size = round_up(max(size, _SLAB_SIZE), _HUGE_PAGE)
            start = round_up(self._map(slab_size + _HUGE_PAGE, "MADV_HUGEPAGE"), _HUGE_PAGE)
            self._free = range(start, start + slab_size)
        address, self._free = self._free.start, self._free[size:]
        return address

    def sparse(self, size: int) -> int:
        """For what is used here and there, where a huge page would mostly be waste."""
        return self._map(max(size, 1), "MADV_NOHUGEPAGE")

    def give_back(self, address: int, size: int) -> None:
        """The whole pages among these bytes take no room again, and lose what they held."""
        for mapping in self._mappings:
            if 0 <= (offset := address - _address_of(mapping)) < len(mapping):
                start = round_up(offset, mmap.PAGESIZE)
                if (length := (offset + size - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                    mapping.madvise(mmap.MADV_DONTNEED, start, length)

    def close(self) -> None:
        self._free = range(0)
        while self._mappings:
            self._mappings.pop().close()

    def _map(self, size: int, advice: str) -> int:
        try:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"Could not reserve {size:,} bytes of memory: {error}") from error
        self._mappings.append(mapping)
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            mapping.madvise(getattr(mmap, advice))
        return _address_of(mapping)


def _address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


class ScratchPool:
    """Buffers that are reused once their array is dropped.

    Calls run in order, so the next user cannot overtake one still queued. Arrays have no
    finalizer, because Python discards a KeyboardInterrupt that lands in one.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        # For each size, a power of two: the buffers' addresses, and their last users.
        self._buffers: dict[int, dict[int, weakref.ref[Array] | None]] = defaultdict(dict)

    def empty(self, shape: tuple[int, ...], dtype: WordType) -> Array:
        size = 1 << (4 * math.prod(shape) - 1 | CACHE_LINE - 1).bit_length()
        buffers = self._buffers[size]
        free = (address for address, user in buffers.items() if user is None or user() is None)
        array = Array(next(free, None) or self._arena.dense(size), shape, dtype)
        buffers[array.address] = weakref.ref(array)
        return array

    def release_all(self) -> None:
        """Let every buffer be handed out again, even if its array lives."""
        for buffers in self._buffers.values():
            buffers.update(dict.fromkeys(buffers))

    @property
    def nbytes(self) -> int:
        return sum(size * len(buffers) for size, buffers in self._buffers.items())
