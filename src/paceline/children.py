"""What a child process needs in order to see paceline as its parent does."""

import json
import os
import sys
from dataclasses import fields
from pathlib import Path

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
