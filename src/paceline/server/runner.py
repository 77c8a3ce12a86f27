"""A server's life: take the port, start the engine, serve, and leave nothing behind."""

import asyncio
import logging
import resource
import socket
import ssl
from contextlib import ExitStack, suppress
from types import FrameType

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from paceline.api.async_llm import AsyncLLM
from paceline.config import EngineArgs
from paceline.exceptions import ConfigError, EngineDeadError
from paceline.server import limits
from paceline.server.app import build_app
from paceline.server.args import ServerArgs
from paceline.server.listener import bound_socket, url_of
from paceline.server.origins import OriginPolicy
from paceline.server.service import Service
from paceline.server.summary import summarize

logger = logging.getLogger(__name__)


def serve(engine_args: EngineArgs, args: ServerArgs) -> None:
    """Block until SIGINT or SIGTERM, or until the engine stops for good, which raises its error."""
    _check_certificate(args)
    args.adapter_paths(engine_args)  # a wrong flag fails before the model is loaded
    _raise_file_limit()
    logging.getLogger("uvicorn").parent = logger  # one format and one destination
    with ExitStack() as cleanup:
        sock = cleanup.enter_context(bound_socket(args))
        engine = AsyncLLM.from_engine_args(engine_args)
        cleanup.callback(engine.shutdown)
        uvloop.run(_serve(Service(engine, args, args.max_num_queued_reqs), args, sock))


async def _serve(service: Service, args: ServerArgs, sock: socket.socket) -> None:
    await service.load_adapters()
    config = uvicorn.Config(
        OriginPolicy(build_app(service, args), args, None if args.uds else sock.getsockname()[0]),
        http=_HttpProtocol,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level=args.uvicorn_log_level,
        access_log=not args.disable_uvicorn_access_log,
        root_path=args.root_path,
        ssl_certfile=args.ssl_certfile,
        ssl_keyfile=args.ssl_keyfile,
        ssl_ca_certs=args.ssl_ca_certs,
        ssl_cert_reqs=args.ssl_cert_reqs,
        timeout_keep_alive=args.http_timeout_keep_alive,
        server_header=False,
    )
    server = _Server(config, service, args, url_of(sock, args))
    await server.serve([sock])
    if server.failure is not None:
        raise server.failure


class _HttpProtocol(HttpToolsProtocol):
    """uvicorn would buffer a request's headers however long they grew."""

    _head_bytes: int | None = None  # None once they have ended

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > limits.MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"Headers are over {limits.MAX_HEAD_BYTES:,} bytes.")


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, service: Service, args: ServerArgs, url: str
    ) -> None:
        super().__init__(config)
        self.failure: EngineDeadError | None = None
        self._service = service
        self._args = args
        self._url = url
        self._loop, self._signalled = asyncio.get_running_loop(), asyncio.Event()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, which is most of an idle server's CPU time."""
        logger.info("%s", summarize(self._service, self._args, self._url))
        try:
            while not await self.on_tick(0):  # which renews the Date header
                await self._service.engine.check_health()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._signalled.wait(), 1)
        except EngineDeadError as error:
            # A service manager can restart a server that exits, and not one that only answers 503.
            self.failure, self.should_exit = error, True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, does not raise the signal again: a requested stop is a success."""
        self.force_exit = self.should_exit
        self.should_exit = True
        self._loop.call_soon_threadsafe(self._signalled.set)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._args.shutdown_timeout)
        if self.server_state.tasks:
            self._service.engine.shutdown()  # each open request ends with an error that says so
            await asyncio.wait(self.server_state.tasks, timeout=1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining
        await asyncio.gather(*self.server_state.tasks)


def _check_certificate(args: ServerArgs) -> None:
    if args.ssl_certfile is None:
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
        if args.ssl_ca_certs:
            context.load_verify_locations(args.ssl_ca_certs)
    except OSError as error:
        raise ConfigError(f"Cannot load the files that the --ssl flags name: {error}") from None


def _raise_file_limit() -> None:
    """Each client holds a descriptor, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
