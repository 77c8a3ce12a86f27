"""Builders of structural tags, the form in which a format's markup reaches the grammar backends."""

import re
from itertools import groupby
from typing import Any

from paceline.text.reply.schemas import Schema

Format = dict[str, Any]

ANY_TEXT: Format = {"type": "any_text"}
SPACE = r"[ \t\r\n]{0,24}"
GAP: Format = {"type": "whitespace"}  # the same, as a part of its own
TEXT_RULES = ("minLength", "maxLength", "pattern", "format")
_KEY_CHARACTERS = "A-Za-z0-9_."


def literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}


def json_value(schema: Schema) -> Format:
    return {"type": "json_schema", "json_schema": schema}


def arguments(schema: Schema, strict: bool, is_forced: bool) -> Format:
    """JSON with keys in any order. Unless it is strict, no valid value is ever masked.

    A model that is forced towards a key that it did not mean would spell the key in escapes.
    """
    return json_value(schema) | {
        "any_order" if strict else "lenient": True,
        "plain_words": is_forced,
    }


def grammar(gbnf: str) -> Format:
    return {"type": "grammar", "grammar": gbnf}


def bare_text(schema: Schema, excluded: str, strict: bool, also: str = "") -> Format:
    """A string of the schema, and of the pattern `also`, with no quotes or escapes."""
    string = {"type": "string"} | {key: schema[key] for key in TEXT_RULES if key in schema}
    string |= {"allOf": [{"pattern": also}]} if also else {}
    return {"type": "bare_text", "json_schema": string, "excludes": excluded, "lenient": not strict}


def key_other_than(names: list[str]) -> Format:
    """A key made of word characters, dots and dashes, which is none of the names."""
    word = f"[{_KEY_CHARACTERS}-]"
    names = sorted({name for name in names if re.fullmatch(f"{word}{{1,64}}", name)})
    alphabet = [chr(code) for code in range(128) if re.fullmatch(word, chr(code))]

    def after(tails: list[str], may_end: bool) -> str:
        runs = {first: list(run) for first, run in groupby(filter(None, tails), lambda t: t[0])}
        unused = "".join(re.escape(letter) for letter in alphabet if letter not in runs)
        ways = [f"[{unused}]{word}{{0,63}}" if runs else f"{word}{{1,64}}"] * bool(unused)
        ways += [
            re.escape(c) + after([t[1:] for t in run], c not in run) for c, run in runs.items()
        ]
        return f"({'|'.join(ways)}){'?' * may_end}"

    return regex(after(names, may_end=False))


def unordered(
    parts: list[Format], required: list[int], others: Format | None, separator: str, exact: bool
) -> Format:
    """With `exact`, a backend that cannot track the required parts keeps them all in order."""
    if not (parts or others):
        return sequence()
    fields = {"parts": parts, "required": required, "others": others, "exact": exact}
    return {
        "type": "unordered",
        **fields,
        "separator": sequence(separator, GAP if separator else ""),
    }


def sequence(*parts: Format | str) -> Format:
    """Flat, with neighbouring texts joined and no gap after a gap."""
    flat: list[Format] = []
    for part in parts:
        given = literal(part) if isinstance(part, str) else part
        for element in given["elements"] if given["type"] == "sequence" else [given]:
            last = flat[-1] if flat else {}
            if "value" in element and "value" in last:
                flat[-1] = literal(last["value"] + element["value"])
            elif element.get("value") != "" and not (element is GAP and last is GAP):
                flat.append(element)
    return _group("sequence", tuple(flat)) if flat else literal("")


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


def separated(part: Format, separator: str = "") -> Format:
    """Once or more."""
    return {"type": "plus", "content": part, "separator": separator}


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
