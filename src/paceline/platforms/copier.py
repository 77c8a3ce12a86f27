"""Copies whole blocks of a cache between a device and host memory, while steps run."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import NamedTuple, Protocol

import numpy as np

from paceline.process.lanes import Lanes


class Span(NamedTuple):
    """One allocation of a pool's blocks. A block is its part of every span, one after another."""

    address: int
    stride: int  # bytes for each block


class Copy(NamedTuple):
    """Blocks of one pool, and their places in host memory. No block is the target twice."""

    pool: int
    on_device: list[int]
    on_host: list[int]


class Copying(Protocol):
    """Copies under way. Any thread may ask."""

    def done(self) -> bool: ...

    def result(self) -> None:
        """Wait for them."""


class Copier(Protocol):
    """Copies run in order, and each after all that the device had been asked to do before it."""

    def attach(self, spans: Sequence[Sequence[Span]], hosts: Sequence[np.ndarray]) -> None:
        """For each pool, its memory on the device and from `host_blocks`. Call it first."""

    def wait_until_writable(self, pool: int, on_host: Sequence[int]) -> None:
        """Call it, from any thread, before writing to these host blocks other than by `copy`."""

    def copy(self, copies: Sequence[Copy], *, to_host: bool) -> Copying: ...

    def hold_device(self, copying: Copying) -> None:
        """What the device is asked to do from now on comes after those copies."""

    def synchronize(self) -> None:
        """Wait for all copies."""

    def close(self) -> None:
        """Wait for all copies, and give back threads and memory."""


def distinct(spans: Sequence[Span]) -> list[Span]:
    """In order, without repeats, and without the later layers of an overlaid block."""
    spans = list(dict.fromkeys(spans))
    return [
        span
        for span in spans
        if span.stride and not any(0 < span.address - start < stride for start, stride in spans)
    ]


def host_stride(block_bytes: int) -> int:
    """What a block takes in host memory: whole pages, so that any run of blocks can be pinned."""
    return max(-(-block_bytes // mmap.PAGESIZE), 1) * mmap.PAGESIZE


def host_blocks(count: int, block_bytes: int) -> np.ndarray:
    """uint8 [count, stride], which takes no room until it is touched."""
    mapping = mmap.mmap(-1, count * host_stride(block_bytes), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8).reshape(count, -1)


class HostCopier:
    """For a device whose memory is the host's: one thread makes the copies."""

    def __init__(self, mark: Callable[[], Callable[[], object]]) -> None:
        """`mark` returns a function that waits for the work that the device has so far."""
        self._mark, self._lane = mark, Lanes("paceline-copier")

    def attach(self, spans: Sequence[Sequence[Span]], hosts: Sequence[np.ndarray]) -> None:
        self._spans, self._hosts = spans, hosts

    def wait_until_writable(self, pool: int, on_host: Sequence[int]) -> None:
        """Plain memory needs no preparation."""

    def copy(self, copies: Sequence[Copy], *, to_host: bool) -> Copying:
        return self._lane.submit(self._copy, self._mark(), copies, to_host)

    def hold_device(self, copying: Copying) -> None:
        copying.result()

    def synchronize(self) -> None:
        wait(self._lane.catch_up())

    def close(self) -> None:
        self.synchronize()
        self._lane.close()

    def _copy(
        self, wait_for_device: Callable[[], object], copies: Sequence[Copy], to_host: bool
    ) -> None:
        wait_for_device()
        for pool, on_device, on_host in copies:
            host, start = self._hosts[pool], 0
            for address, stride in self._spans[pool]:
                memory = (ctypes.c_char * (stride * (max(on_device) + 1))).from_address(address)
                blocks = np.frombuffer(memoryview(memory), np.uint8).reshape(-1, stride)
                if to_host:
                    host[on_host, start : start + stride] = blocks[on_device]
                else:
                    blocks[on_device] = host[on_host, start : start + stride]
                start += stride
