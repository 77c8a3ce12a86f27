"""Reads spans of files onto a device, through two buffers of pinned host memory."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

_NUM_THREADS = 16  # they wait on the disk, or copy from the page cache, without the GIL
_LEAST_PIECE_BYTES = 2**18


class FileReader:
    """While the device copies from one buffer, threads fill the other, each with a piece.

    Only the caller's thread talks to the device, on its current stream, so whatever it launches
    next finds a tensor complete. Host memory stays at the two buffers, however large the files.
    """

    least_bytes = _LEAST_PIECE_BYTES  # a smaller tensor gains nothing from this

    def __init__(
        self,
        device: torch.device,
        new_buffer: Callable[[], torch.Tensor],
        new_event: Callable[[], Any],
    ) -> None:
        """Buffers are of uint8, and are made on first use. Events are as `torch.cuda.Event`."""
        self.device = device
        self._new_buffer, self._new_event = new_buffer, new_event
        self._slots: list[tuple[torch.Tensor, Any]] = []  # a buffer, and the end of its last copy
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "paceline-read")

    def read(self, path: Path, offset: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """A contiguous tensor that starts at `offset`. A file that ends early raises EOFError."""
        result = torch.empty(shape, dtype=dtype, device=self.device)
        target, start = result.view(-1).view(torch.uint8), 0
        with open(path, "rb", buffering=0) as file:
            while start < len(target):
                buffer, copied = self._next_slot()
                part = buffer[: len(target) - start]
                self._fill(part.numpy().data, file.fileno(), offset + start)
                target[start : start + len(part)].copy_(part, non_blocking=True)
                copied.record()
                start += len(part)
        return result

    def close(self) -> None:
        """PyTorch keeps a pinned buffer from reuse until the copies from it have ended."""
        self._threads.shutdown()
        self._slots.clear()

    def _next_slot(self) -> tuple[torch.Tensor, Any]:
        if len(self._slots) < 2:
            self._slots.append((self._new_buffer(), self._new_event()))
        else:
            self._slots.reverse()
            self._slots[-1][1].synchronize()
        return self._slots[-1]

    def _fill(self, memory: memoryview, descriptor: int, offset: int) -> None:
        size = max(-(-len(memory) // _NUM_THREADS), _LEAST_PIECE_BYTES)
        pieces = [
            self._threads.submit(_read_fully, memory[at : at + size], descriptor, offset + at)
            for at in range(0, len(memory), size)
        ]
        wait(pieces)  # all of them, so that none outlives the descriptor if another fails
        for piece in pieces:
            piece.result()


def _read_fully(memory: memoryview, descriptor: int, offset: int) -> None:
    while len(memory):
        if not (count := os.preadv(descriptor, [memory], offset)):
            raise EOFError("it ends before its last tensor does")
        memory, offset = memory[count:], offset + count
