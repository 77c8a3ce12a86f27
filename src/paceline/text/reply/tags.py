"""Builders of structural tags, the form in which a format's markup reaches the grammar backends."""

from typing import Any

from paceline.text.reply.schemas import Schema

Format = dict[str, Any]

ANY_TEXT: Format = {"type": "any_text"}


def literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}


def json_value(schema: Schema) -> Format:
    return {"type": "json_schema", "json_schema": schema}


def sequence(*parts: Format | str) -> Format:
    return _group("sequence", parts) if parts else literal("")


def either(*options: Format | str) -> Format:
    return _group("or", options)


def optional(part: Format | str) -> Format:
    return {"type": "optional", "content": sequence(part)}


def repeated(part: Format) -> Format:
    """Any number of times, or none."""
    return {"type": "star", "content": part}


def text_without(excluded: list[str]) -> Format:
    return ANY_TEXT | {"excludes": excluded}


def tag(begin: str, content: Format, end: str) -> Format:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def separated(tags: list[Format], separator: str, several: bool) -> Format:
    """At least one of the tags."""
    return {
        "type": "tags_with_separator",
        "tags": tags,
        "separator": separator,
        "at_least_one": True,
        "stop_after_first": not several,
    }


def triggered(triggers: list[str], tags: list[Format], several: bool) -> Format:
    """Free text, in which a trigger must go on as one of the tags."""
    return {
        "type": "triggered_tags",
        "triggers": triggers,
        "tags": tags,
        "stop_after_first": not several,
    }


def _group(kind: str, parts: tuple[Format | str, ...]) -> Format:
    elements = [literal(part) if isinstance(part, str) else part for part in parts]
    return elements[0] if len(elements) == 1 else {"type": kind, "elements": elements}
