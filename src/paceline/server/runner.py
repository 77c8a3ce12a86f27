"""A server's life: take the port, start the engine, serve, and leave nothing behind."""

import asyncio
import logging
import signal
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from types import FrameType
from typing import TYPE_CHECKING

import uvloop

from paceline.api.async_llm import AsyncLLM
from paceline.config import EngineArgs
from paceline.console.log import use_config_file
from paceline.exceptions import ConfigError, install_command
from paceline.server.app import build_app
from paceline.server.args import ServerArgs
from paceline.server.http.acceptor import Acceptor, raise_file_limit
from paceline.server.http.gate import Gate
from paceline.server.http.listener import bound_socket, url_of
from paceline.server.http.monitor import HttpMonitor, filter_access_log
from paceline.server.http.origins import OriginPolicy
from paceline.server.models import ServedModels
from paceline.server.service import Service
from paceline.server.summary import summarize
from paceline.server.swapping import SwappedModel, SwappedModels

if TYPE_CHECKING:
    from paceline.server.tracing import Tracer

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_DRAIN_POLL_S = 0.05


def serve(
    args: ServerArgs, options: Sequence[tuple[ServerArgs, EngineArgs]], total_share: float | None
) -> None:
    """Block until SIGINT or SIGTERM, or until a lone engine stops for good, which raises its error.

    `options` are each model's. `total_share` is the part of a device that several may take.
    """
    if args.log_config_file:
        use_config_file(args.log_config_file)
    _check_certificate(args)
    for own, engine_args in options:
        own.adapter_paths(engine_args)  # a wrong flag fails before a model is loaded
    raise_file_limit()
    logging.getLogger("uvicorn").parent = logger  # one format and one destination
    filter_access_log(args)
    with ExitStack() as cleanup:
        tracer = _start_tracer(args.otlp_traces_endpoint, cleanup)
        sock = cleanup.enter_context(bound_socket(args))
        runner = cleanup.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        for number in _STOP_SIGNALS:
            cleanup.callback(signal.signal, number, signal.getsignal(number))
        gate = Gate(args.root_path)
        app = HttpMonitor(OriginPolicy(gate, args, None if args.uds else sock.getsockname()[0]))
        acceptor = Acceptor(runner.get_loop(), sock, app, args)
        # These run last to first: the engine's end fails open requests, which then say so.
        cleanup.callback(lambda: runner.run(acceptor.close()))
        cleanup.callback(gate.close)
        if len(options) == 1 and options[0][0].unload_after is None:
            models = _start_alone(*options[0], runner, cleanup)
        else:
            models = _start_swapped(options, total_share, runner, cleanup)
        models.tracer = tracer
        gate.open(build_app(models, args, app))
        runner.run(_serve(models, acceptor, args, summarize(models, args, url_of(sock, args))))


def _start_tracer(endpoint: str | None, cleanup: ExitStack) -> "Tracer | None":
    if not endpoint:
        return None
    try:
        from paceline.server.tracing import Tracer

        return cleanup.enter_context(closing(Tracer(endpoint)))
    except ModuleNotFoundError as error:
        cure = f"Run {install_command('otel')}."
        raise ConfigError(f"--otlp-traces-endpoint needs {error.name}. {cure}") from None


def _start_alone(
    args: ServerArgs, engine_args: EngineArgs, runner: asyncio.Runner, cleanup: ExitStack
) -> ServedModels:
    with _running_in_a_thread(runner.get_loop()):
        engine = AsyncLLM.from_engine_args(engine_args)
        cleanup.callback(engine.shutdown)
    service = Service(engine, args, args.max_num_queued_reqs)
    runner.run(service.load_adapters())
    return ServedModels.alone(service)


def _start_swapped(
    options: Sequence[tuple[ServerArgs, EngineArgs]],
    total_share: float | None,
    runner: asyncio.Runner,
    cleanup: ExitStack,
) -> ServedModels:
    with _running_in_a_thread(runner.get_loop()):
        models = SwappedModels([SwappedModel(engine, own) for own, engine in options], total_share)
        cleanup.callback(models.close)
    runner.run(models.load_pinned())
    return models


@contextmanager
def _running_in_a_thread(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """The loop answers probes there, while the main thread, which gets Ctrl-C, loads the model."""
    thread = threading.Thread(target=loop.run_forever, name="paceline-probes", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


async def _serve(models: ServedModels, acceptor: Acceptor, args: ServerArgs, summary: str) -> None:
    """The first signal starts the draining of open requests, and a second ends it."""
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()

    def on_signal(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(signals.put_nowait, number)

    async def is_signalled_within(seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return bool(await signals.get())
        return False

    for number in _STOP_SIGNALS:
        signal.signal(number, on_signal)
    logger.info("%s", summary)
    try:
        while not await is_signalled_within(1):
            # This raises once a lone engine has stopped for good. A service manager can restart a
            # server that exits, and not one that only answers 503.
            await models.check_health()
    finally:
        logger.info("Shutting down. Open requests have %d s to finish.", args.shutdown_timeout)
        acceptor.stop()
        deadline = loop.time() + args.shutdown_timeout
        while not acceptor.is_drained and loop.time() < deadline:
            if await is_signalled_within(_DRAIN_POLL_S):
                break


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
