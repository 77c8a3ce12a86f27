"""From a flag's text to a value of its field's type."""

import argparse
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin

from paceline.config.option_types import without_none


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
        items = list(getattr(namespace, self.dest, []))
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
