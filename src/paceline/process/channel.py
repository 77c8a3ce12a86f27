"""Messages over a socket between paceline's processes: MessagePack, each after its length."""

import select
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_HEADER_SIZE = 8
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)

T = TypeVar("T")


def encode(message: object) -> bytes:
    """For `Channel.write`. A message for several channels is encoded once."""
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_HEADER_SIZE, "little") + body


class Channel(Generic[T]):
    """One end of a socket, which receives messages of the type `kinds`.

    Calls block until the channel joins a `Poller` or an event loop, which then sends whatever the
    socket could not take at once. Sending never raises: receiving reports that the peer has gone.
    """

    def __init__(self, connection: socket.socket, kinds: Any, read_size: int = 2**16) -> None:
        self.socket = connection
        self._decode = msgspec.msgpack.Decoder(kinds).decode
        self._read_size = read_size
        self._inbox, self._outbox = bytearray(), bytearray()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._watch_writes: Callable[[bool], object] | None = None
        self._loop: AbstractEventLoop | None = None

    def send(self, message: object) -> None:
        self.write(encode(message))

    def write(self, data: bytes) -> None:
        if self._outbox:
            self._outbox += data
            return
        try:  # nearly always, the socket takes it all
            num_sent = self.socket.send(data, _NO_SIGPIPE)
        except OSError:  # it is full or closed, which `_flush` tells apart
            num_sent = 0
        if num_sent < len(data):
            self._outbox += data[num_sent:]
            if not self._flush() and self._watch_writes:
                self._watch_writes(True)

    def receive(self) -> list[T] | None:
        """The messages that one read completes, or None once the peer has gone."""
        try:
            data = self.socket.recv(self._read_size)
        except BlockingIOError:
            return []
        except OSError:
            return None
        inbox, messages = self._inbox, []
        inbox += data
        while len(inbox) >= _HEADER_SIZE:
            end = _HEADER_SIZE + int.from_bytes(inbox[:_HEADER_SIZE], "little")
            if len(inbox) < end:
                break
            messages.append(self._decode(inbox[_HEADER_SIZE:end]))
            del inbox[:end]
        return messages if data else None

    def receive_all(self, wait: bool) -> list[T] | None:
        """Everything that has arrived. With `wait`, that is at least one message."""
        messages: list[T] = []
        while self._readable.poll(None if wait and not messages else 0):
            if (more := self.receive()) is None:
                return messages or None
            messages += more
        return messages

    def __iter__(self) -> Iterator[T]:
        """Each message, until the peer has gone."""
        while (messages := self.receive()) is not None:
            yield from messages

    def join_loop(self, loop: "AbstractEventLoop", on_readable: Callable[[], None]) -> None:
        """Use this event loop from now on. It may follow another that has stopped."""
        self._leave_loop()
        self._loop, descriptor = loop, self.socket.fileno()

        def watch_writes(is_wanted: bool) -> None:
            if is_wanted and not loop.is_closed():
                loop.add_writer(descriptor, self._on_writable)
            elif not is_wanted:
                loop.remove_writer(descriptor)

        loop.add_reader(descriptor, on_readable)
        self._stop_blocking(watch_writes)

    def hang_up(self) -> None:
        """Both ends find the other gone. Unlike `close`, any thread may call this."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._leave_loop()
        self.socket.close()

    def _flush(self) -> bool:
        """Whether nothing is left to send."""
        try:
            while self._outbox:
                del self._outbox[: self.socket.send(self._outbox, _NO_SIGPIPE)]
        except BlockingIOError:
            return False
        except OSError:
            self._outbox.clear()
        return True

    def _on_writable(self) -> None:
        if self._flush() and self._watch_writes:
            self._watch_writes(False)

    def _stop_blocking(self, watch_writes: Callable[[bool], object]) -> None:
        self.socket.setblocking(False)
        self._watch_writes = watch_writes
        if self._outbox:
            watch_writes(True)

    def _leave_loop(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self.socket.fileno())
            self._loop.remove_writer(self.socket.fileno())
        self._loop = self._watch_writes = None


class Poller(Generic[T]):
    """Waits on many channels without an event loop. Each has an owner, of the type T."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._watched: dict[int, tuple[Channel[Any], T]] = {}

    def add(self, channel: Channel[Any], owner: T) -> None:
        descriptor, poll = channel.socket.fileno(), self._poll
        self._watched[descriptor] = channel, owner
        poll.register(descriptor, select.POLLIN)
        channel._stop_blocking(
            lambda is_wanted: poll.modify(descriptor, select.POLLIN | select.POLLOUT * is_wanted)
        )

    def remove(self, channel: Channel[Any]) -> None:
        del self._watched[channel.socket.fileno()]
        self._poll.unregister(channel.socket)

    def wait(self, timeout_s: float) -> list[tuple[int, int]]:
        """For `readable`. It changes nothing, so an interrupt here loses nothing."""
        return self._poll.poll(1000 * timeout_s)

    def readable(self, events: list[tuple[int, int]]) -> Iterator[tuple[Channel[Any], T]]:
        """Sends backlogs, and gives the channels to read. The caller may remove any meanwhile."""
        for descriptor, flags in events:
            if watched := self._watched.get(descriptor):
                if flags & select.POLLOUT:
                    watched[0]._on_writable()
                if flags & ~select.POLLOUT:
                    yield watched
