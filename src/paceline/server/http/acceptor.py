"""Accepts clients, and keeps their number below the process's limit on file descriptors.

Without a descriptor to spare, the server could neither watch its engine nor start another. A full
server makes room by dropping a connection that keeps it waiting. If there is none, new clients
stay in the kernel's queue.
"""

import asyncio
import resource
import socket
from contextlib import suppress
from typing import Any

import psutil
import uvicorn
from starlette.types import ASGIApp

from paceline.server import limits
from paceline.server.args import ServerArgs
from paceline.server.http.connection import Connection, SharedState

_RESERVED_DESCRIPTORS = 128  # for engines, files, and dropped connections that have yet to close
_SPARE_CONNECTIONS = 8192  # beyond those that fill the queue; each one costs memory
_PROBE_CONNECTIONS = 64
_ACCEPTS_AT_ONCE = 32
_RETRY_S = 0.05
_TLS_CLOSE_S = 86_400.0  # the default would cut off a slow reader; `Connection` times that out


class Acceptor:
    """It accepts whenever `loop` runs, in whichever thread."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, sock: socket.socket, app: ASGIApp, args: ServerArgs
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._config = _http_config(app, args)
        self._capacity = _max_connections(args)
        # The rest never hold a long request, so that probes always get in.
        max_answering = self._capacity - min(_PROBE_CONNECTIONS, self._capacity // 2)
        self._shared = SharedState(max_answering, args.http_timeout_client)
        self._handshakes: set[asyncio.Task[None]] = set()
        self._tls: dict[str, Any] = {}
        if self._config.ssl is not None:
            self._tls = {
                "ssl": self._config.ssl,
                "ssl_handshake_timeout": min(args.http_timeout_client, limits.MAX_HEAD_SECONDS),
                "ssl_shutdown_timeout": _TLS_CLOSE_S,
            }
        sock.setblocking(False)
        self._listen()

    @property
    def is_drained(self) -> bool:
        return not (self._shared.open or self._shared.tasks)

    def stop(self) -> None:
        """Take no more clients. Each connection closes once its open request is answered."""
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
        for connection in list(self._shared.open):
            if connection.transport is None:
                connection.drop()
            else:
                connection.shutdown()

    async def close(self) -> None:
        """Give open requests a second to send their errors, and drop every connection."""
        self.stop()
        if self._shared.tasks:
            await asyncio.wait(self._shared.tasks, timeout=1)
        for connection in list(self._shared.open):
            connection.drop()
        await asyncio.gather(*self._shared.tasks, *self._handshakes)

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _pause(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(_RETRY_S, self._listen)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            idlest = None
            if len(self._shared.open) >= self._capacity:
                idlest = min(self._shared.open, key=Connection.expendable_at)
                if idlest.expendable_at() > self._loop.time():
                    return self._pause()
            try:
                client, _ = self._socket.accept()
            except BlockingIOError:
                return None
            except OSError:  # the machine is out of descriptors or memory, or the client has gone
                return self._pause()
            if idlest is not None:
                idlest.drop()
            connection = Connection(client, self._config, self._shared)
            handshake = self._loop.create_task(self._connect(client, connection))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)
        return None

    async def _connect(self, client: socket.socket, connection: Connection) -> None:
        with suppress(OSError):  # which TLS errors and time-outs are too
            await self._loop.connect_accepted_socket(lambda: connection, client, **self._tls)
        if connection.transport is None:
            self._shared.open.discard(connection)


def raise_file_limit() -> None:
    """Each client holds a descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _max_connections(args: ServerArgs) -> int:
    free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - psutil.Process().num_fds()
    needed = args.max_num_queued_reqs + _SPARE_CONNECTIONS
    return min(max(free - _RESERVED_DESCRIPTORS, free // 2), needed)


def _http_config(app: ASGIApp, args: ServerArgs) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="httptools",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=args.uvicorn_log_level,
        access_log=not args.disable_uvicorn_access_log,
        ssl_certfile=args.ssl_certfile,
        ssl_keyfile=args.ssl_keyfile,
        ssl_ca_certs=args.ssl_ca_certs,
        ssl_cert_reqs=args.ssl_cert_reqs,
        timeout_keep_alive=args.http_timeout_keep_alive,
    )
    config.load()
    return config
