"""Writes docs/options.md from the dataclasses that the command lines are made from.

python scripts/write_options.py
"""

import re
from collections.abc import Iterable
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any

from paceline.cli.bench.offline import LatencyOptions, ThroughputOptions
from paceline.cli.bench.serve import ServeOptions
from paceline.cli.chat import ChatOptions, CompleteOptions
from paceline.cli.doctor import DoctorOptions
from paceline.cli.generate import GenerateOptions
from paceline.cli.run_batch import BatchOptions
from paceline.cli.transcribe import TranscribeOptions
from paceline.compat.options import SHORT_FLAGS
from paceline.config import EngineArgs
from paceline.config.flag_values import argparse_settings, plain_type
from paceline.server.args import ServerArgs, ServiceArgs

PAGE = Path(__file__).resolve().parents[1] / "docs" / "options.md"

HEAD = """\
# Options

Every flag of every command. [cli.md](cli.md#writing-flags) shows how values are written, and
[vllm.md](vllm.md#flags) what becomes of vLLM's other flags. Each command also takes
`--config FILE`, and each switch has a `--no-` form.

`python scripts/write_options.py` writes this page from the code.
"""
_ENGINE = "It also takes the [engine](#engine) options."
_BOTH = "It also takes the [engine](#engine) and [request](#requests) options."
SECTIONS: dict[str, tuple[type, str]] = {
    "Engine": (
        EngineArgs,
        "For each command that loads a model. In snake case, they are the keywords of `LLM` and\n"
        "`EngineArgs`.",
    ),
    "Requests": (ServiceArgs, "How `serve` and `run-batch` answer requests."),
    "serve": (ServerArgs, _BOTH),
    "generate": (GenerateOptions, _ENGINE),
    "chat": (ChatOptions, ""),
    "complete": (CompleteOptions, ""),
    "transcribe": (TranscribeOptions, _ENGINE),
    "run-batch": (BatchOptions, _BOTH),
    "doctor": (DoctorOptions, ""),
    "bench latency": (LatencyOptions, _ENGINE),
    "bench throughput": (ThroughputOptions, _ENGINE),
    "bench serve": (ServeOptions, ""),
}
_RUN = "It takes a script, or `-m` and a module. The words after that are the script's own.\n"
_KINDS = {bool: "switch", int: "integer", float: "number", list: "list", dict: "JSON"}


def render() -> str:
    parts = [HEAD]
    for title, (options, note) in SECTIONS.items():
        listed_above = fields(ServiceArgs) if ServiceArgs in options.__mro__[1:] else ()
        own = [option for option in fields(options) if option not in listed_above]
        parts += [f"## {title}\n", note and f"{note}\n", _table(own, options is EngineArgs)]
    parts += ["## run\n", _RUN]
    return "\n".join(filter(None, parts))


def _table(options: Iterable[Field[Any]], has_short_flags: bool) -> str:
    rows = [("Flag", "Value", "Default", "Meaning"), ("---",) * 4]
    for option in options:
        meaning, _, stated_default = option.metadata["help"].partition("Default: ")
        meaning = meaning.strip()
        if variables := option.metadata.get("env"):
            meaning += f" Or set {' or '.join(variables)}."
        default = _prose(stated_default.removesuffix(".")) or _default(option)
        rows.append((_spellings(option, has_short_flags), _value(option), default, _prose(meaning)))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _spellings(option: Field[Any], has_short_flags: bool) -> str:
    if option.metadata.get("positional"):
        return f"`{option.name.upper()}`"
    flags = ["--" + option.name.replace("_", "-"), *option.metadata.get("also", ())]
    flags += [flag for flag, name in SHORT_FLAGS.items() if has_short_flags and name == option.name]
    return _codes(flags)


def _value(option: Field[Any]) -> str:
    shown = argparse_settings(option.type, checked_later=True).get("metavar", "")
    if shown.startswith("{"):
        return _codes(shown.strip("{}").split(","))
    return _KINDS.get(plain_type(option.type), "text")


def _default(option: Field[Any]) -> str:
    default = option.default
    if default is MISSING:
        return "required"
    if isinstance(default, bool):
        return "on" if default else "off"
    if default in (None, ""):
        return ""
    return _codes(default if isinstance(default, tuple) else [default])


def _codes(values: Iterable[object]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def _prose(text: str) -> str:
    """Help is written for a terminal: quoted values, flags and variables become code."""
    literal = r"`([^`]+)`|(?<!\w)'([^']+)'(?!\w)|(--[\w-]+|\b[A-Z]+_[A-Z_]+\b(?:=\w+)?)|[<*]"

    def mark(match: re.Match[str]) -> str:
        return f"`{match[match.lastindex]}`" if match.lastindex else f"\\{match[0]}"

    return re.sub(literal, mark, text).replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(render())
