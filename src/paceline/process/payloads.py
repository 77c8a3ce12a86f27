"""What every kind of child is sent or sends back: options, answers and exceptions."""

import builtins
import json
from contextlib import suppress
from dataclasses import fields
from typing import Any, Self

from msgspec import Struct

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


class Failed(Struct, tag=True, array_like=True):
    """An exception in a child. It is the child's last message, unless it is part of an answer."""

    kind: str  # the nearest exception class that is paceline's or built in
    message: str
    blames_peer: bool = False  # a rank failed only because it lost another

    @classmethod
    def of(cls, error: Exception, message: str | None = None, blames_peer: bool = False) -> Self:
        homes = "builtins", exceptions.__name__
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ in homes)
        text = (message or str(error)).encode(errors="replace").decode()
        return cls(kind.__name__, text, blames_peer)

    def as_error(self) -> Exception:
        kind = getattr(exceptions, self.kind, None) or getattr(builtins, self.kind, None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with suppress(TypeError):  # a few built-in ones take more than a message
                return kind(self.message)
        return RuntimeError(self.message)


class Answer(Struct, tag=True, array_like=True):
    """To the query that had this id."""

    query_id: int
    value: Any = None
    error: Failed | None = None
