"""Messages over a socket between paceline's processes: MessagePack, each after its length."""

from typing import Any, Generic, TypeVar

import msgspec

READ_SIZE = 2**16
_HEADER_SIZE = 8

T = TypeVar("T")


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_HEADER_SIZE, "little") + body


class Inbox(Generic[T]):
    """Cuts a stream of bytes back into messages."""

    def __init__(self, kinds: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _HEADER_SIZE:
            end = _HEADER_SIZE + int.from_bytes(buffer[:_HEADER_SIZE], "little")
            if len(buffer) < end:
                break
            messages.append(self._decode(buffer[_HEADER_SIZE:end]))
            del buffer[:end]
        return messages
