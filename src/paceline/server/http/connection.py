"""One client's connection: uvicorn's HTTP protocol, with bounds on what a client can make it hold.

uvicorn times out only the gap between two requests. It would wait for ever on a client that sends
nothing, sends half a request or reads no reply, and would buffer headers however long they grew.
"""

import asyncio
import fcntl
import math
import socket
import sys
import termios
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from typing import Literal, cast

import uvicorn
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from paceline.server import limits
from paceline.server.errors import OPENAI_ERRORS, ApiError
from paceline.server.routes.status import MONITORING_PATHS
from paceline.server.transport import FAILURE, error_response

# What the server waits for from a client: a request's head, more of its body, or room to write.
Awaited = Literal["head", "body", "reading"]

# A full server spares a connection for this many seconds, which a working client does not need.
_GRACE_S: dict[Awaited, float] = {"head": 1, "body": 2, "reading": 10}
_MAX_CHECK_INTERVAL_S = 2.0


class SharedState(ServerState):
    """What the connections of one server have in common."""

    def __init__(self, max_answering: int, timeout_s: float) -> None:
        super().__init__()
        self.max_answering = max_answering
        self.timeout_s = timeout_s
        self.check_interval_s = min(timeout_s / 10, _MAX_CHECK_INTERVAL_S)
        self.open: set[Connection] = set()  # those in a TLS handshake too
        self.answering: set[Connection] = set()  # those with a whole request and no whole reply


class Connection(HttpToolsProtocol):
    def __init__(self, sock: socket.socket, config: uvicorn.Config, shared: SharedState) -> None:
        super().__init__(config, shared, {})
        self._socket = sock
        self._shared = shared
        self._unanswered: list[RequestResponseCycle] = []  # several if the client pipelines
        self._is_in_head = False
        self._head_bytes = 0  # received since the parser last finished a head or a piece of body
        self._body_bytes = 0  # received since the last progress
        self._unread_bytes = 0  # of replies, at the last check
        self._timer: asyncio.TimerHandle | None = None
        self._note_progress()
        shared.open.add(self)

    def expendable_at(self) -> float:
        """When a full server may drop it for a new client, by the loop's clock."""
        awaited = self._awaited()
        return math.inf if awaited is None else self._progressed_at + _GRACE_S[awaited]

    def drop(self) -> None:
        self._abandon_requests()
        self._shared.open.discard(self)
        if self.transport is not None:
            self.transport.abort()
        else:  # the handshake then fails, which closes the socket
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon_requests()
        self._shared.open.discard(self)
        self._unset_keepalive_if_required()
        if self._timer is not None:
            self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > limits.MAX_HEAD_BYTES:  # a chunked body's trailers count too
            self._refuse(400, f"Headers are over {limits.MAX_HEAD_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_head = True
        self._note_progress()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) < limits.MAX_HEADERS:
            super().on_header(name, value)
        else:
            self._refuse(400, f"There are over {limits.MAX_HEADERS} headers.")

    def on_headers_complete(self) -> None:
        self._is_in_head, self._head_bytes = False, 0
        if len(self._unanswered) >= limits.MAX_PIPELINED_REQUESTS:
            self.drop()
        if self.transport.is_closing():
            return
        self._shared.default_headers = [(b"date", formatdate(usegmt=True).encode())]
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._note_progress()

    def on_body(self, body: bytes) -> None:
        if self.transport.is_closing():
            return
        super().on_body(body)
        self._head_bytes = 0
        self._body_bytes += len(body)
        if self._unanswered and self._body_bytes >= limits.MIN_BODY_PROGRESS_BYTES:
            self._note_progress()

    def on_message_complete(self) -> None:
        if self.transport.is_closing() or not self._unanswered:
            return
        shared = self._shared
        is_full = len(shared.answering) >= shared.max_answering and self not in shared.answering
        if is_full and not self.scope["path"].endswith(MONITORING_PATHS):
            self._refuse(503, "The server has too many open requests. Try again shortly.")
            return
        shared.answering.add(self)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
        if not self._unanswered:
            self._shared.answering.discard(self)
        self._note_progress()
        super().on_response_complete()

    def _awaited(self) -> Awaited | None:
        """None while it is the client that waits for the server."""
        if not self._unanswered:
            is_sending = self.transport is not None and self.transport.get_write_buffer_size()
            return "reading" if is_sending or self._unread_bytes else "head"
        if self._unread_bytes:
            return "reading"
        request = self._unanswered[0]
        is_held_back = self.flow.read_paused or request.waiting_for_100_continue
        return "body" if request.more_body and not is_held_back else None

    def _note_progress(self) -> None:
        self._progressed_at = self.loop.time()
        self._waited_s, self._body_bytes = 0.0, 0

    def _schedule_check(self) -> None:
        self._timer = self.loop.call_later(self._shared.check_interval_s, self._check)

    def _check(self) -> None:
        """Time is counted in checks, so that a pause of the server is not held against a client."""
        self._schedule_check()
        before, self._unread_bytes = self._unread_bytes, self._count_unread_bytes()
        awaited = self._awaited()
        if awaited is None or before != self._unread_bytes:
            self._note_progress()
            return
        limit_s = self._shared.timeout_s
        if awaited == "head":
            limit_s = min(limit_s, limits.MAX_HEAD_SECONDS)
            if not self._is_in_head:
                limit_s = max(limit_s, self.timeout_keep_alive)
        if self._waited_s < limit_s:
            self._waited_s += self._shared.check_interval_s
            return
        is_half_sent = awaited == "body" or (awaited == "head" and self._is_in_head)
        if is_half_sent and not self.transport.is_closing():
            self._refuse(408, f"The request's {awaited} stopped coming for {limit_s:g} seconds.")
        else:
            self.drop()

    def _count_unread_bytes(self) -> int:
        """The kernel's queue counts too. It holds megabytes, and only it shows slow reading."""
        if self._socket.fileno() < 0:
            return 0
        queued = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        return int.from_bytes(queued, sys.byteorder) + self.transport.get_write_buffer_size()

    def _refuse(self, status: int, message: str) -> None:
        """Answer in the application's place, unless it has begun a reply, and close."""
        if self.transport.is_closing():
            return
        if not any(cycle.response_started for cycle in self._unanswered):
            failure = ApiError(status, message)
            for cycle in self._unanswered:
                cast(Scope, cycle.scope)[FAILURE] = failure
            reply = error_response(failure, OPENAI_ERRORS)
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
            lines += [b"%b: %b" % header for header in reply.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"connection: close", b"", reply.body]))
            self.logger.warning("A request was refused with %d: %s", status, message)
        self._abandon_requests()
        self.transport.close()

    def _abandon_requests(self) -> None:
        """uvicorn tells only the last of several pipelined requests that its client has gone."""
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered = []
        self._shared.answering.discard(self)
