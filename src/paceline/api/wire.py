"""The messages between `AsyncLLM` and its engine process: MessagePack, each after its length."""

from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from paceline.messages import EngineInfo, EngineRequest, EngineStats, RequestUpdate

READ_SIZE = 2**16
_HEADER_SIZE = 8


class _Message(Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    options: str  # EngineArgs' fields, as JSON
    log_level: int


class Add(_Message):
    sequences: list[EngineRequest]


class Abort(_Message):
    sequence_ids: list[str]


class ResetPrefixCache(_Message):
    pass


class Ready(_Message):
    info: EngineInfo


class Stepped(_Message):
    updates: list[RequestUpdate]
    stats: EngineStats


class WasReset(_Message):
    done: bool


class Failed(_Message):
    """The engine's last message."""

    kind: str  # the nearest exception class that is paceline's or built in
    message: str


Command = Start | Add | Abort | ResetPrefixCache
Event = Ready | Stepped | WasReset | Failed

T = TypeVar("T")


def frame(message: Command | Event) -> bytes:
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
