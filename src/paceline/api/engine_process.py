"""The parent's handle on an engine process, over a socket pair that only the two of them hold."""

import asyncio
import builtins
import json
import logging
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields

from paceline import exceptions
from paceline.api import wire
from paceline.children import child_environment, module_command
from paceline.config import EngineArgs
from paceline.exceptions import ConfigError, EngineDeadError
from paceline.framing import READ_SIZE, Inbox, frame
from paceline.messages import EngineInfo

_EXIT_GRACE_S = 3.0


class EngineProcess:
    """Starts at once. After `wait_until_ready`, it never blocks the event loop that it joins."""

    def __init__(self, args: EngineArgs) -> None:
        start = wire.Start(_options(args), logging.getLogger("paceline").getEffectiveLevel())
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                module_command("paceline.api.engine_main", theirs.fileno(), os.getpid()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=child_environment(),
                start_new_session=True,  # the terminal's Ctrl-C is the parent's to handle
            )
        self._owner_pid = os.getpid()
        self._inbox = Inbox[wire.Event](wire.Event)
        self._outbox = bytearray()
        self.loop: asyncio.AbstractEventLoop | None = None
        with suppress(ConnectionError):  # then `wait_until_ready` says why
            self._socket.sendall(frame(start))

    def wait_until_ready(self) -> EngineInfo:
        events: list[wire.Event] = []
        while not events:
            events = self.receive()
        if isinstance(events[0], wire.Failed):
            raise _exception(events[0])
        assert isinstance(events[0], wire.Ready)
        self._socket.setblocking(False)
        return events[0].info

    def join_loop(self, on_readable: Callable[[], None]) -> None:
        """Use the running loop from now on. It may follow another that has stopped."""
        loop = asyncio.get_running_loop()
        if loop is self.loop:
            return
        if self.loop is not None and self.loop.is_running():
            raise RuntimeError("This AsyncLLM is in use on another event loop. Use it from one.")
        self._leave_loop()
        self.loop = loop
        loop.add_reader(self._socket.fileno(), on_readable)
        if self._outbox:
            self._flush()

    def send(self, command: wire.Command) -> None:
        was_empty = not self._outbox
        self._outbox += frame(command)
        if was_empty:
            self._flush()

    def receive(self) -> list[wire.Event]:
        """What has arrived. The end of the process arrives as `Failed`."""
        try:
            data = self._socket.recv(READ_SIZE)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        return self._inbox.feed(data) if data else [self.describe_exit()]

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def describe_exit(self) -> wire.Failed:
        self.stop()
        status = self._process.returncode
        if status == -signal.SIGKILL:
            how = "was killed, perhaps for lack of memory (see gpu_memory_utilization)"
        elif status < 0:
            how = f"was ended by a signal ({signal.strsignal(-status)})"
        else:
            how = f"exited with status {status}"
        return wire.Failed(EngineDeadError.__name__, f"The engine process {how}. Start a new one.")

    def stop(self, grace_s: float = _EXIT_GRACE_S) -> None:
        """End the process. Any thread may call this; the loop then sees the socket end."""
        if os.getpid() != self._owner_pid:  # a forked copy, on its way out
            return
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(grace_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def close(self, grace_s: float = _EXIT_GRACE_S) -> None:
        self.stop(grace_s)
        if not self.loop_runs_elsewhere():
            self._leave_loop()
            self._socket.close()

    def loop_runs_elsewhere(self) -> bool:
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self.loop:
                return False
        return self.loop is not None and self.loop.is_running()

    def _flush(self) -> None:
        try:
            del self._outbox[: self._socket.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:  # the process has gone, which `receive` reports
            self._outbox.clear()
        if self.loop is None or self.loop.is_closed():
            return
        if self._outbox:
            self.loop.add_writer(self._socket.fileno(), self._flush)
        else:
            self.loop.remove_writer(self._socket.fileno())

    def _leave_loop(self) -> None:
        if self.loop is not None and not self.loop.is_closed():
            self.loop.remove_reader(self._socket.fileno())
            self.loop.remove_writer(self._socket.fileno())
        self.loop = None


def _exception(failed: wire.Failed) -> Exception:
    kind: type[Exception] = getattr(exceptions, failed.kind, None) or getattr(builtins, failed.kind)
    try:
        return kind(failed.message)
    except TypeError:  # a few built-in ones take more than a message
        return EngineDeadError(failed.message)


def _options(args: EngineArgs) -> str:
    options = {option.name: getattr(args, option.name) for option in fields(args)}
    options["logits_processors"] = [_class_name(c) for c in args.logits_processors or ()]
    return json.dumps(options)


def _class_name(entry: str | type) -> str:
    name = entry if isinstance(entry, str) else f"{entry.__module__}:{entry.__qualname__}"
    if name.startswith("__main__:") or "<locals>" in name:
        raise ConfigError(
            f"The engine runs in its own process, which cannot import the logits processor {name}. "
            "Define it at the top level of a module other than the main script."
        )
    return name
