"""From a flag's text to a value of its field's type."""

import argparse
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin

from paceline.compat.options import LACKING, SHORT_FLAGS
from paceline.config.option_types import without_none

_SWITCHES = ("enable_", "disable_", "async_", "use_", "skip_")


def plain_type(annotation: Any) -> Any:
    """`dict` for `dict[str, Any] | None`, and so on."""
    annotation = without_none(annotation)
    if get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    kind = get_origin(annotation) or annotation
    return {Mapping: dict, Sequence: list}.get(kind, kind)


def argparse_settings(annotation: Any, *, checked_later: bool) -> dict[str, Any]:
    """`EngineArgs` checks its values later, and takes spellings such as "8k" and "half"."""
    kind = plain_type(annotation)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind is list:
        return {"action": _ListAction, "nargs": "+", "metavar": "TEXT"}
    if kind is dict:
        return {"type": _json_object, "metavar": "JSON"}
    if kind is Literal:
        choices = {str(choice): choice for choice in get_args(without_none(annotation))}
        read = str if checked_later else partial(_choice, choices)
        return {"type": read, "metavar": "{" + ",".join(choices) + "}"}
    if kind in (int, float):
        return {"type": json_or_text if checked_later else kind, "metavar": "N"}
    return {"metavar": "TEXT"}


def add_flags(parser: argparse.ArgumentParser, options: Iterable[Field[Any]], model: str) -> None:
    """Engine options for a script's own parser. vLLM's others are set only where they are given."""
    short = {name: flag for flag, name in SHORT_FLAGS.items()}
    group = parser.add_argument_group("engine options")

    def add(name: str, **settings: Any) -> None:
        flags = [f"--{name.replace('_', '-')}", *filter(None, [short.get(name)])]
        group.add_argument(*flags, dest=name, **settings)

    for option in options:
        add(
            option.name,
            default=model if option.name == "model" else option.default,
            help=option.metadata["help"].replace("%", "%%"),
            **argparse_settings(option.type, checked_later=True),
        )
    hidden = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    for name in (name for lacking in LACKING for name in lacking.options):
        with suppress(argparse.ArgumentError):  # the script has a flag of that name already
            if name.startswith(_SWITCHES):
                add(name, action=argparse.BooleanOptionalAction, **hidden)
            else:
                add(name, type=json_or_text, nargs="?", const=True, **hidden)


def json_or_text(text: str) -> Any:
    for read in (json.loads, float):
        try:
            return read(text)
        except (ValueError, RecursionError):
            continue
    return {"True": True, "False": False, "None": None}.get(text, text)


class _ListAction(argparse.Action):
    """Takes a list as several words, as a repeated flag, or as one JSON array."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        items = list(getattr(namespace, self.dest, None) or [])
        for text in values:
            parsed = json_or_text(text)
            items += map(_as_text, parsed) if isinstance(parsed, list) else [text]
        setattr(namespace, self.dest, items)


def _as_text(item: Any) -> str:
    return json.dumps(item) if isinstance(item, dict) else str(item)


def _json_object(text: str) -> dict[str, Any]:
    value = json_or_text(text)
    if value in ("", None, []):  # as from a launch script's unset variable
        return {}
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object like '{{"key": 1}}'""")
    return value


def _choice(choices: dict[str, Any], text: str) -> Any:
    if text not in choices:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
    return choices[text]
