"""Server-sent events."""

from collections.abc import AsyncGenerator

from msgspec import Struct
from msgspec.json import encode

Events = AsyncGenerator[bytes, None]

DONE = b"data: [DONE]\n\n"


def data_event(payload: Struct) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_event(name: str, payload: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode(payload))
