"""Options and exceptions as plain data, in which form they pass between processes."""

import builtins
import json
from contextlib import suppress
from dataclasses import fields

from paceline import exceptions
from paceline.config import EngineArgs
from paceline.exceptions import ConfigError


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
