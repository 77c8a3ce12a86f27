"""Decodes and resizes a prompt's images and video, within a budget, and keeps recent results."""

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from paceline.console.units import format_bytes
from paceline.exceptions import ValidationError
from paceline.media.errors import MediaError
from paceline.media.layout import Layout, Size
from paceline.media.placing import Span
from paceline.messages import Media
from paceline.requests.memory import ThreadBudget, process_memory

_Parts = list[tuple[bytes, bytes]]  # the digest and the pixels of each of an item's spans
_ENTRY_BYTES = 4096  # a key, with its layout


class Opened(Protocol):
    """An image or a video whose size is known."""

    size: Size
    num_pixels: int  # that must be decoded to read it
    max_prompt_pixels: int  # the limit on their sum over a prompt's items of this class

    def fingerprint(self) -> bytes | None:
        """Of its file. None for pixels, which take about as long to hash as to resize."""

    def scratch_bytes(self, layout: Layout) -> int: ...

    def pixels(self, layout: Layout) -> list[bytes]: ...


@dataclass(frozen=True)
class PlacedItem:
    kind: Any
    name: str  # for messages
    opened: Opened
    layout: Layout
    spans: list[Span]

    @property
    def num_bytes(self) -> int:
        return math.prod(self.layout.shape)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turns what goes wrong with one item into a refusal of the request."""
    try:
        yield
    except MediaError as error:
        raise ValidationError(f"{name} {error}", parameter="prompt") from None


class PixelDecoder:
    """Any thread may use it, and may have to wait for memory."""

    def __init__(self, cache_gb: float | None) -> None:
        memory = process_memory()
        self._scratch = ThreadBudget(memory // 4)
        self._room = min(memory // 32, 4 * 2**30) if cache_gb is None else int(cache_gb * 2**30)
        self._cache = OrderedDict[object, _Parts]()  # least recently used first
        self._lock = threading.Lock()

    def decode(self, item: PlacedItem, cache_salt: str | None) -> list[Media]:
        layout = item.layout
        needed = item.opened.scratch_bytes(layout) + 2 * item.num_bytes
        with naming(item.name):
            if needed > self._scratch.largest:
                raise MediaError(
                    f"could take {format_bytes(needed)} to decode, and the limit is "
                    f"{format_bytes(self._scratch.largest)}, a quarter of the memory. "
                    "Scale it down."
                )
            with self._scratch.holding(needed):
                parts = self._find_parts(item, cache_salt)
        shape = (1, *layout.shape[1:]) if layout.are_separate else layout.shape
        return [
            Media(item.kind, digest, start, length, shape, data, layout.frame_seconds)
            for (digest, data), (start, length) in zip(parts, item.spans, strict=True)
        ]

    def _find_parts(self, item: PlacedItem, cache_salt: str | None) -> _Parts:
        """The salt keeps a quick cache hit from revealing another client's image."""
        if (fingerprint := item.opened.fingerprint()) is None:
            parts = _parts(item)  # prompts with equal ones still share their memory
            return self._keep((cache_salt, *(digest for digest, _ in parts)), parts)
        key = cache_salt, item.kind, fingerprint, item.layout
        return self._recall(key) or self._keep(key, _parts(item))

    def _recall(self, key: object) -> _Parts | None:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
            return self._cache.get(key)

    def _keep(self, key: object, parts: _Parts) -> _Parts:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
            self._cache[key] = parts
            self._room -= _size(parts)
            while self._room < 0:
                self._room += _size(self._cache.popitem(last=False)[1])
        return parts


def _parts(item: PlacedItem) -> _Parts:
    layout = item.layout
    frames = item.opened.pixels(layout)
    described = repr((item.kind, layout.size, layout.frame_seconds)).encode()
    parts = []
    for data in frames if layout.are_separate else [b"".join(frames)]:
        digest = hashlib.blake2b(described, digest_size=32)
        digest.update(data)
        parts.append((digest.digest(), data))
    return parts


def _size(parts: _Parts) -> int:
    return _ENTRY_BYTES + sum(len(data) for _, data in parts)
