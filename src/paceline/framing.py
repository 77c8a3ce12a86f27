"""Messages over a socket between paceline's processes: MessagePack, each after its length."""

import socket
from typing import Any, Generic, TypeVar

import msgspec

READ_SIZE = 2**16
_HEADER_SIZE = 8

T = TypeVar("T")


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_HEADER_SIZE, "little") + body


def flush(connection: socket.socket, outbox: bytearray) -> None:
    """Send as much as a non-blocking socket takes, and leave the rest."""
    try:
        del outbox[: connection.send(outbox, getattr(socket, "MSG_NOSIGNAL", 0))]
    except BlockingIOError:
        pass
    except OSError:  # the other end has gone, which `Inbox.receive` reports
        outbox.clear()


class Inbox(Generic[T]):
    """Cuts a stream of bytes back into messages."""

    def __init__(self, kinds: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._buffer = bytearray()

    def receive(self, connection: socket.socket, size: int = READ_SIZE) -> list[T] | None:
        """What has arrived, or None once the other end has gone."""
        try:
            data = connection.recv(size)
        except BlockingIOError:
            return []
        except OSError:
            return None
        return self.feed(data) if data else None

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
