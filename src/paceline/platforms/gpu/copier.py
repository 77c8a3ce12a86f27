"""Copies cache blocks to and from pinned host memory, on a stream of their own.

A block lies in as many allocations as the model has layers. A kernel gathers many blocks into one
staging buffer, from which each run of neighbours in host memory takes a single DMA.
"""

import ctypes
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from paceline.platforms.copier import Copy, Copying, Span, host_stride
from paceline.platforms.gpu.kernels.blocks import move_blocks
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.ops import MemoryOps
from paceline.process.lanes import Lanes

logger = logging.getLogger(__name__)

_STAGING_BYTES = 128 * 2**20
_SLAB_BYTES = 64 * 2**20  # pinned by one call, which may hold up other calls to the driver
_PIECE_WORDS = 4096
_PINNING_THREADS = 4


class _Event:
    def __init__(self, stream: Any) -> None:
        self.event: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        self.event.record(stream)

    def done(self) -> bool:
        return bool(self.event.query())

    def result(self) -> None:
        self.event.synchronize()


class _Pool:
    def __init__(self, spans: Sequence[Span], host: np.ndarray, device: torch.device) -> None:
        self.pieces = torch.tensor([*_pieces(spans)], dtype=torch.int64, device=device)
        self.host = torch.from_numpy(host)
        self.slab_blocks = max(_SLAB_BYTES // host.shape[1], 1)
        self.slabs = self.host.split(self.slab_blocks)  # type: ignore[no-untyped-call]
        self.pins: dict[int, Future[bool]] = {}  # by slab: whether it could be pinned


class GpuCopier:
    """Host memory is pinned in the background, from its start, which is also where use begins."""

    def __init__(self, ops: MemoryOps, launcher: Launcher, block_bytes: Sequence[int]) -> None:
        self._ops, self._launcher, self._device = ops, launcher, ops.load_device
        size = max(_STAGING_BYTES, *map(host_stride, block_bytes))
        self._staging = torch.zeros(size // 4, dtype=torch.int32, device=self._device)
        self._stream = torch.cuda.Stream(priority=-1)  # type: ignore[no-untyped-call]
        self._pools: dict[int, _Pool] = {}  # a pipeline stage may have nothing in a pool
        self._pinners = Lanes("paceline-pinner", _PINNING_THREADS)
        self._has_warned = False

    def attach(self, spans: Sequence[Sequence[Span]], hosts: Sequence[np.ndarray]) -> None:
        for number, (own, host) in enumerate(zip(spans, hosts, strict=True)):
            if own:
                self._pools[number] = _Pool(own, host, self._device)
        slabs = [(pool, at) for pool in self._pools.values() for at in range(len(pool.slabs))]
        for pool, at in sorted(slabs, key=lambda slab: slab[1]):
            pool.pins[at] = self._pinners.submit(self._pin, pool.slabs[at])
        for to_host in (True, False):  # compiles both kernels, and changes no block
            self.copy([Copy(number, [0], [0]) for number in self._pools], to_host=to_host)

    def wait_until_writable(self, pool: int, on_host: Sequence[int]) -> None:
        """A slab is filled with zeros as it is pinned, which would erase an earlier write."""
        if (own := self._pools.get(pool)) is not None:
            wait({own.pins[block // own.slab_blocks] for block in on_host})

    def copy(self, copies: Sequence[Copy], *, to_host: bool) -> Copying:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for copy in copies:
                if copy.pool in self._pools:
                    self._copy(self._pools[copy.pool], copy, to_host)
        return _Event(self._stream)

    def hold_device(self, copying: Copying) -> None:
        assert isinstance(copying, _Event)
        torch.cuda.current_stream().wait_event(copying.event)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def wait_until_pinned(self) -> None:
        """For benchmarks. A copy waits only for the memory that it touches."""
        wait(self._pinners.catch_up())

    def close(self) -> None:
        pins = [(p.slabs[at], pin) for p in self._pools.values() for at, pin in p.pins.items()]
        begun = [(slab, pin) for slab, pin in reversed(pins) if not pin.cancel()]
        self._pinners.close()
        self.synchronize()
        for slab, pin in begun:
            if pin.result():
                _runtime().cudaHostUnregister(slab.data_ptr())
        self._pools.clear()
        del self._staging

    def _copy(self, pool: _Pool, copy: Copy, to_host: bool) -> None:
        on_host, on_device = zip(
            *sorted(zip(copy.on_host, copy.on_device, strict=True)), strict=True
        )
        blocks = self._ops.upload(np.array(on_device, np.int32))
        stride = pool.host.shape[1]
        lines = self._staging.view(torch.uint8)
        lines = lines[: len(lines) // stride * stride].view(-1, stride)
        for first in range(0, len(on_host), len(lines)):
            places = on_host[first : first + len(lines)]
            grid = len(pool.pieces), len(places)
            arguments = self._staging, pool.pieces, blocks, first, stride // 4
            if to_host:
                self._launcher.run(move_blocks, grid, *arguments, GATHERS=True, PIECE=_PIECE_WORDS)
            for start, stop in _runs(places, pool.slab_blocks):
                pool.pins[places[start] // pool.slab_blocks].result()
                host, staged = pool.host[places[start] : places[stop - 1] + 1], lines[start:stop]
                target, source = (host, staged) if to_host else (staged, host)
                target.copy_(source, non_blocking=True)
            if not to_host:
                self._launcher.run(move_blocks, grid, *arguments, GATHERS=False, PIECE=_PIECE_WORDS)

    def _pin(self, slab: torch.Tensor) -> bool:
        """Memory that cannot be pinned still serves, but the step loop waits for its copies."""
        # Touch each page first. The driver would fault them in while it holds its lock.
        ctypes.memset(slab.data_ptr(), 0, slab.nbytes)
        with torch.cuda.device(self._device):
            status = int(_runtime().cudaHostRegister(slab.data_ptr(), slab.nbytes, 0))
        if status and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Host memory for the KV cache could not be pinned (error %d), so its copies will "
                "delay steps. Lower kv_offloading_size.",
                status,
            )
        return not status


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


def _pieces(spans: Sequence[Span]) -> Iterator[tuple[int, int, int, int]]:
    """The lines that `move_blocks` takes."""
    place = 0
    for address, stride in spans:
        words, rest = divmod(stride, 4)
        assert not rest
        for at in range(0, words, _PIECE_WORDS):
            yield address + 4 * at, words, place + at, min(words - at, _PIECE_WORDS)
        place += words


def _runs(places: Sequence[int], slab_blocks: int) -> Iterator[tuple[int, int]]:
    """Index ranges of consecutive `places`. No copy may cross from one pinned slab to another."""
    starts = (
        index
        for index, place in enumerate(places)
        if not index or place != places[index - 1] + 1 or not place % slab_blocks
    )
    return pairwise([*starts, len(places)])
