"""What a child process needs in order to see paceline as its parent does."""

import builtins
import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from paceline import exceptions
from paceline.config import EngineArgs
from paceline.exceptions import ConfigError


def module_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def child_environment() -> dict[str, str]:
    """With the parent's import path: this copy of paceline, and any logits processors."""
    paths = [os.path.abspath(path) for path in sys.path]
    home = str(Path(__file__).parents[1])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths if home in paths else [home, *paths])}


def encode_options(args: EngineArgs) -> str:
    options = {option.name: getattr(args, option.name) for option in fields(args)}
    options["logits_processors"] = names = [*map(_class_name, args.logits_processors or ())]
    for name in filter(_is_local, names):
        raise ConfigError(
            f"The engine runs in its own process, which cannot import the logits processor {name}. "
            "Define it at the top level of a module other than the main script."
        )
    return json.dumps(options)


def can_encode_options(args: EngineArgs) -> bool:
    return not any(_is_local(_class_name(entry)) for entry in args.logits_processors or ())


def decode_options(options: str) -> EngineArgs:
    return EngineArgs(**json.loads(options))


def _class_name(entry: str | type) -> str:
    return entry if isinstance(entry, str) else f"{entry.__module__}:{entry.__qualname__}"


def _is_local(name: str) -> bool:
    return name.startswith("__main__:") or "<locals>" in name


def describe_status(status: int) -> str:
    """How a child ended, as in "was killed"."""
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory (see gpu_memory_utilization)"
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def encode_error(error: Exception, message: str | None = None) -> tuple[str, str]:
    """The name of its nearest class that is ours or built in, and a message that can be sent."""
    homes = "builtins", exceptions.__name__
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ in homes)
    return kind.__name__, (message or str(error)).encode(errors="replace").decode()


def decode_error(name: str, message: str) -> Exception:
    kind = getattr(exceptions, name, None) or getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with suppress(TypeError):  # a few built-in ones take more than a message
            return kind(message)
    return RuntimeError(message)
