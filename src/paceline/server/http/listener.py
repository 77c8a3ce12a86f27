"""The server's socket. It is taken before the model loads, so a busy port is found at once."""

import errno
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paceline.exceptions import ConfigError
from paceline.server.args import ServerArgs

_BACKLOG = 4096  # clients that may wait in the kernel to be accepted


@contextmanager
def bound_socket(args: ServerArgs) -> Iterator[socket.socket]:
    with ExitStack() as cleanup:
        try:
            if args.uds:
                sock = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                _remove_if_stale(args.uds)
                sock.bind(args.uds)
                cleanup.callback(Path(args.uds).unlink, missing_ok=True)
            else:
                family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
                sock = cleanup.enter_context(socket.socket(family))
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind((args.host, args.port))
            sock.listen(_BACKLOG)  # only listening reserves the port
        except OSError as error:
            place, flag = (
                (args.uds, "--uds") if args.uds else (f"{args.host}:{args.port}", "--port")
            )
            if error.errno == errno.EADDRINUSE:
                cause = f"it is already in use. Stop what uses it, or choose another {flag}"
            else:
                cause = error.strerror or str(error)
            raise ConfigError(f"Cannot listen on {place}: {cause}.") from None
        yield sock


def url_of(sock: socket.socket, args: ServerArgs) -> str:
    if args.uds:
        return f"unix:{args.uds}"
    host = f"[{args.host}]" if ":" in args.host else args.host
    return f"{'https' if args.ssl_certfile else 'http'}://{host}:{sock.getsockname()[1]}"


def _remove_if_stale(path: str) -> None:
    """A killed server leaves its socket's file behind."""
    if os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path) == errno.ECONNREFUSED:
                os.unlink(path)
