"""JSON that is written a part at a time, so that a large reply is never whole in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.json import encode

T = TypeVar("T")

PART_BYTES = 2**16
_GAP = b"\0"  # where a lazy list goes; JSON escapes this byte, so nothing else can be taken for it


class LazyList(Sequence[T]):
    """Stands for `[make(i) for i in indices]`. Only `json_parts` can encode it."""

    def __init__(self, indices: range, make: Callable[[int], T]) -> None:
        self._indices, self._make = indices, make

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyList(self._indices[index], self._make)
        return self._make(self._indices[index])

    def __iter__(self) -> Iterator[T]:
        return map(self._make, self._indices)


def json_parts(payload: object, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """The encoded payload between `before` and `after`. Only the last part is under PART_BYTES."""
    lists: list[LazyList[Any]] = []

    def leave_gap(value: Any) -> Raw:
        if not isinstance(value, LazyList):
            raise NotImplementedError(f"{type(value)} has no JSON form")
        lists.append(value)
        return Raw(_GAP)

    outline = encode(payload, enc_hook=leave_gap)
    if not lists:
        yield b"".join((before, outline, after))
        return
    *starts, end = outline.split(_GAP)
    del outline
    part = bytearray(before)
    for start, items in zip(starts, lists, strict=True):
        part += start + b"["
        for index, item in enumerate(items):
            if len(part) >= PART_BYTES:
                yield bytes(part)
                part.clear()
            part += b"," + encode(item) if index else encode(item)
        part += b"]"
    yield b"".join((part, end, after))
