"""Sample replies, written by a checkpoint's `response_template`.

That describes how transformers is to parse a reply: the text or the pattern on either side of
each field, and how to read what is between. Here it is run backwards.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from paceline.text.reply.probing.authors import IDS, Author, Call

_MAX_PATTERN_CHARS = 2048
_MAX_REPEATS = 8


class ResponseTemplateAuthor(Author):
    is_exact = False

    def __init__(self, template: Any) -> None:
        self._template = template

    def write(self, content: str = "", reasoning: str = "", calls: Sequence[Call] = ()) -> str:
        try:
            fields = self._template["fields"]
            text = ""
            if reasoning:
                field = next(fields[key] for key in fields if re.match("think|reason", key))
                text += _between(field, reasoning, {})
            if content:
                text += _between(fields.get("content", {}), content, {})
            return text + ("".join(_calls(fields["tool_calls"], calls)) if calls else "")
        except Exception:  # the file is a stranger's, and may have any shape
            return ""


def _between(field: Mapping[str, Any], body: str, groups: dict[str, str]) -> str:
    def side(name: str) -> str:
        if (given := field.get(name)) is not None:
            return str(given if isinstance(given, str) else given[0])
        return _example(field.get(f"{name}_pattern", ""), groups)

    return side("open") + body + side("close")


def _calls(field: Mapping[str, Any], calls: Sequence[Call]) -> Iterator[str]:
    """The transform says where a call's name and arguments are: in groups, or in the content."""
    transform = field.get("transform") or {}
    function = transform.get("function", "{content}")
    if isinstance(function, str):
        function = {key: f"{function[:-1]}.{key}}}" for key in ("name", "arguments")}
    scopes = []
    for index, (name, arguments) in enumerate(calls):
        scope: dict[str, Any] = {}
        places = [(function["name"], name), (function["arguments"], arguments)]
        for place, value in places + [(transform.get("id"), IDS[index])] * ("id" in transform):
            *parents, last = place.strip("{}").split(".")
            inner = scope
            for parent in parents:
                inner = inner.setdefault(parent, {})
            inner[last] = value
        scopes.append(scope)
    if field.get("transform_each"):
        yield _between(field, json.dumps(scopes, ensure_ascii=False), {})
        return
    for scope in scopes if field.get("repeats") else scopes[:1]:
        yield _between(field, _content(field, scope.pop("content")), scope)


def _content(field: Mapping[str, Any], value: dict[str, Any]) -> str:
    options = field.get("content_args", {})
    if field["content"] == "json":
        return _literal(value, options)
    if field["content"] != "xml-inline":
        raise ValueError
    texts = {key: v if isinstance(v, str) else _literal(v, {}) for key, v in value.items()}
    return "".join(_example(options["tag_pattern"], {"key": k, "value": texts[k]}) for k in texts)


def _literal(value: Any, options: Mapping[str, Any]) -> str:
    if isinstance(value, dict):
        keys = value if options.get("unquoted_keys") else (_literal(key, options) for key in value)
        members = zip(keys, value.values(), strict=True)
        return "{" + ", ".join(f"{key}: {_literal(inner, options)}" for key, inner in members) + "}"
    if isinstance(value, list):
        return f"[{', '.join(_literal(item, options) for item in value)}]"
    if isinstance(value, str) and (quotes := options.get("string_delims")):
        return f"{quotes[0][0]}{value}{quotes[0][1]}"
    return json.dumps(value, ensure_ascii=False)


def _example(pattern: str, groups: dict[str, str]) -> str:
    """A short text that the pattern matches, with these texts in its named groups."""
    if len(pattern) > _MAX_PATTERN_CHARS:
        raise ValueError
    parsed = _parser.parse(pattern)
    texts = {number: groups.get(name) for name, number in parsed.state.groupdict.items()}

    def write(items: Any) -> str:
        text = "".join(one(str(kind), value) for kind, value in items)
        if len(text) > _MAX_PATTERN_CHARS:
            raise ValueError
        return text

    def one(kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(value)
            case "SUBPATTERN":
                return texts.get(value[0]) or write(value[-1])
            case "GROUPREF":
                return texts[value] or ""
            case "BRANCH":
                return max(map(write, value[1]), key=len)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                body = write(value[2])
                is_wanted = body.isspace() or any(t and t in body for t in texts.values())
                return body * min(max(value[0], is_wanted), _MAX_REPEATS)
            case "IN":
                return write(value[:1])
            case "CATEGORY":
                return {"CATEGORY_SPACE": "\n", "CATEGORY_DIGIT": "0"}.get(str(value), "a")
        return "" if kind in ("AT", "ASSERT", "ASSERT_NOT") else "a"

    return write(parsed)
