"""Reading arguments that are written one by one, as tags or as keywords.

Where strings are written bare, only the tool's schema tells the text 12 from the number.
"""

import json
import re
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from paceline.text.reply import literals, schemas
from paceline.text.reply.cursor import Cursor, Malformed, Reading, Sink
from paceline.text.reply.markup.layout import Layout, Parameters, pieces
from paceline.text.reply.schemas import Schema
from paceline.text.reply.tags import TEXT_RULES
from paceline.text.reply.tools import Tool

NULLS = ("null", "None")
_OPENED_BY = {'"': "string", "[": "array", "{": "object"}


class Style(Enum):
    TEXT = auto()  # a bare string, or null
    LOOSE = auto()  # a literal if it reads as one of an allowed type, and else a bare string
    LITERAL = auto()  # strings too are quoted, as only that holds a strict tool's to a union


def style_of(schema: Any, root: Schema, strict: bool) -> Style:
    branches = schemas.branches(schema, root)
    not_null = [branch for branch in branches if schemas.own_types(branch) != {"null"}]
    kinds = schemas.types(schema, root)
    if not strict:
        if kinds - {"null"} == {"string"}:
            return Style.TEXT
        return Style.LOOSE if "string" in kinds else Style.LITERAL
    if len(not_null) == 1 and can_be_bare(not_null[0]):
        return Style.TEXT
    is_unrestricted = all(schemas.rules(branch) <= {"type"} for branch in branches)
    return Style.LOOSE if is_unrestricted and "string" in kinds else Style.LITERAL


def can_be_bare(branch: Schema) -> bool:
    """Whether the branch is a string, all of whose rules can be held without quotes."""
    rules = schemas.rules(branch)
    if rules - {"type"} in ({"enum"}, {"const"}):
        values = schemas.listed(branch) or [None]
        are_texts = all(isinstance(value, str) and value not in NULLS for value in values)
        return are_texts and branch.get("type", "string") == "string"
    return branch.get("type") == "string" and rules <= {"type", *TEXT_RULES}


@lru_cache(maxsize=64)
def key_characters(parameters: Parameters) -> re.Pattern[str]:
    others = r"<>\n" if parameters.before else r"""\s,()"'"""
    return re.compile(f"[^{others}{re.escape(parameters.between.strip()[:1])}]*")


class ParameterReader:
    def __init__(self, cursor: Cursor, sink: Sink, layout: Layout, tool: Tool | None) -> None:
        assert layout.parameters is not None
        self._cursor, self._sink = cursor, sink
        self._form, self._dialect = layout.parameters, layout.dialect
        self._root = tool.schema if tool else {}
        self._strict = tool is not None and tool.strict

    def read(self, ends: tuple[str, ...], ends_with_reply: bool) -> Reading[None]:
        """Up to one of the ends, which is left unread."""
        return self._read_members(self._root, ends, 1, ends_with_reply=ends_with_reply)

    def _read_members(
        self,
        schema: Any,
        ends: tuple[str, ...],
        depth: int,
        *,
        is_array: bool = False,
        ends_with_reply: bool = False,
    ) -> Reading[None]:
        cursor, form = self._cursor, self._form
        opener, closer = "[]" if is_array else "{}"
        count = 0
        while not (yield from self._is_at(ends, ends_with_reply)):
            if count and form.separator:
                yield from cursor.require(pieces(form.separator))
                if (yield from self._is_at(ends, ends_with_reply)):
                    break
            key, label = yield from self._read_key()
            self._sink(", " if count else opener)
            if is_array:
                inner = schemas.item_schema(schema, self._root)
            else:
                self._sink(f"{literals.quoted(key)}: ")
                inner = schemas.parameter_schema(key, schema, self._root)
            if form.is_bare:
                yield from self._read_bare(inner, form.closer(key), label, depth)
            else:
                yield from literals.read_value(cursor, self._sink, depth, self._dialect)
                yield from cursor.require(pieces(form.closer(key)))
            count += 1
        self._sink(closer if count else opener + closer)

    def _is_at(self, ends: tuple[str, ...], ends_with_reply: bool) -> Reading[bool]:
        yield from self._cursor.skip_space()
        if ends_with_reply and not (yield from self._cursor.peek()):
            return True
        return bool((yield from self._cursor.sees(*ends)))

    def _read_key(self) -> Reading[tuple[str, str]]:
        """With the type that its label gives the value, or ""."""
        cursor, form = self._cursor, self._form
        yield from cursor.require(pieces(form.before))
        yield from cursor.skip_space()
        if key := (yield from cursor.run(key_characters(form))):
            for kind, between in ("string", form.between), *form.labels:
                if (yield from cursor.takes(pieces(between))):
                    return key, kind if form.labels else ""
        raise Malformed

    def _read_bare(self, schema: Any, closer: str, label: str, depth: int) -> Reading[None]:
        cursor, sink, form = self._cursor, self._sink, self._form
        yield from cursor.take(form.padding[0])
        ends = tuple(dict.fromkeys((form.padding[1] + closer, closer)))
        kinds = schemas.types(schema, self._root)
        style = style_of(schema, self._root, self._strict)
        if label:
            style = Style.TEXT if label == "string" else Style.LITERAL
            kinds = frozenset(("string",)) if label == "string" else schemas.TYPES
        if form.item and style is not Style.TEXT and (yield from self._nests(kinds, closer)):
            yield from self._read_nested(schema, kinds, closer, depth + 1)
        elif style is Style.TEXT:
            if "null" in kinds and (yield from cursor.take(*(n + e for n in NULLS for e in ends))):
                sink("null")
                return
            sink('"')
            yield from cursor.pour_until(ends, lambda text: sink(literals.escaped(text)))
            yield from cursor.expect(closer)
            sink('"')
        elif style is Style.LITERAL and (yield from self._opens(kinds)):
            yield from literals.read_value(cursor, sink, depth)
            yield from cursor.expect(closer)
            cursor.settle()
        else:
            parts: list[str] = []
            yield from cursor.pour_until(ends, parts.append)
            yield from cursor.expect(closer)
            sink(_typed("".join(parts), kinds))

    def _opens(self, kinds: frozenset[str]) -> Reading[bool]:
        """Whether a string or a container of an allowed type comes next, in which tags are text."""
        mark = self._cursor.mark()
        yield from self._cursor.skip_space()
        first = yield from self._cursor.peek()
        self._cursor.rewind(mark)
        return _OPENED_BY.get(first) in kinds

    def _nests(self, kinds: frozenset[str], closer: str) -> Reading[bool]:
        cursor, mark = self._cursor, self._cursor.mark()
        if (yield from cursor.takes((closer,))):
            nests = "string" not in kinds and bool(kinds & {"array", "object"})
        else:
            nests = yield from cursor.takes(pieces(self._form.before))
        cursor.rewind(mark)
        return nests

    def _read_nested(
        self, schema: Any, kinds: frozenset[str], closer: str, depth: int
    ) -> Reading[None]:
        if depth > literals.MAX_DEPTH:
            raise Malformed
        cursor, form = self._cursor, self._form
        is_array = "object" not in kinds
        if not is_array and "array" in kinds:
            mark = cursor.mark()
            is_array = yield from cursor.takes(pieces(form.before + form.item + form.between))
            cursor.rewind(mark)
        yield from self._read_members(schema, (closer,), depth, is_array=is_array)
        yield from cursor.expect(closer)
        cursor.settle()


def _typed(text: str, kinds: frozenset[str]) -> str:
    """A value that fits none of the types stays a string, for the caller to judge."""
    literal = literals.as_json(text)
    if literal is not None:
        kind = schemas.type_of(json.loads(literal))
        if kind != "string" and (kind in kinds or "string" not in kinds):
            return literal
    return literals.quoted(text)
