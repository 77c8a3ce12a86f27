"""Many tensors as a few large chunks of bytes, in the layout that vLLM's trainers send.

The tensors lie end to end, each at a multiple of 16 bytes. That run is cut wherever a chunk is
full, also within a tensor. A chunk ends with its last tensor's last byte, without padding.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from paceline.checks import shown
from paceline.exceptions import ValidationError
from paceline.transfer.info import PACKED_ALIGNMENT, UpdateInfo


class TensorSpec(NamedTuple):
    name: str
    shape: Sequence[int]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)


def specs_of(info: UpdateInfo) -> list[TensorSpec]:
    return list(map(TensorSpec, info.names, info.shapes, map(named_dtype, info.dtype_names)))


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise ValidationError(f"{shown(name)} is none of PyTorch's dtypes.")
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view, if the tensor is contiguous."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def pack(
    tensors: Iterable[torch.Tensor], capacity: int, device: torch.device
) -> Iterator[torch.Tensor]:
    """Each chunk lasts until the next is asked for. A tensor is copied before the next is taken."""
    capacity -= capacity % PACKED_ALIGNMENT
    buffer, used = torch.empty(capacity, dtype=torch.uint8, device=device), 0
    for rest in map(bytes_of, tensors):
        while len(rest):
            start = _aligned(used)
            used = min(start + len(rest), capacity)
            buffer[start:used].copy_(rest[: used - start])
            rest = rest[used - start :]
            if _aligned(used) == capacity:
                yield buffer[:used]
                used = 0
    if used:
        yield buffer[:used]


class Unpacker:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity - capacity % PACKED_ALIGNMENT
        # Positions count from the start of the first chunk.
        self._expected: deque[tuple[TensorSpec, int]] = deque()  # each with its position
        self._chunk_start = self._end = 0
        self._partial: torch.Tensor | None = None  # a tensor that chunks cut through

    @property
    def is_done(self) -> bool:
        return not self._expected

    def expect(self, specs: Iterable[TensorSpec]) -> None:
        """A tensor with no elements is in no chunk, and is passed over."""
        for spec in specs:
            if spec.nbytes:
                self._expected.append((spec, _aligned(self._end)))
                self._end = _aligned(self._end) + spec.nbytes

    def next_size(self) -> int:
        stop = self._chunk_start + self._capacity
        ends = (min(at + spec.nbytes, stop) for spec, at in self._expected if at < stop)
        return max(ends, default=self._chunk_start) - self._chunk_start

    def unpack(self, chunk: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that the next chunk completes. Most are views of it."""
        if len(chunk) < self.next_size():
            raise ValidationError("The packed buffer is smaller than the tensors said to be in it.")
        first, stop = self._chunk_start, self._chunk_start + self._capacity
        self._chunk_start = stop
        while self._expected and self._expected[0][1] < stop:
            spec, start = self._expected[0]
            end = start + spec.nbytes
            piece = chunk[max(start, first) - first : min(end, stop) - first]
            if first <= start and end <= stop:
                tensor = piece.view(spec.dtype).view(spec.shape)
            else:
                tensor = spec.empty(chunk.device) if self._partial is None else self._partial
                bytes_of(tensor)[max(first - start, 0) :][: len(piece)].copy_(piece)
                self._partial = tensor if end > stop else None
                if end > stop:
                    return
            self._expected.popleft()
            yield spec.name, tensor


def _aligned(size: int) -> int:
    return size + -size % PACKED_ALIGNMENT
