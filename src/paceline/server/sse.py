"""Server-sent events."""

from collections.abc import AsyncGenerator, Iterator

from msgspec import Struct
from msgspec.json import encode

from paceline.server.encoding import json_parts

Events = AsyncGenerator[bytes, None]

DONE = b"data: [DONE]\n\n"


def data_event(payload: Struct) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_event(name: str, payload: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode(payload))


def event_parts(payload: object, name: str = "") -> Iterator[bytes]:
    """An event that may hold logprobs. A slow reader's can have those of a whole sample."""
    before = b"event: %b\ndata: " % name.encode() if name else b"data: "
    return json_parts(payload, before, b"\n\n")
