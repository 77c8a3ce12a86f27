"""<tool_call><function=f><parameter=a>value</parameter></function></tool_call>, a tag to a line.

Strings are written bare, so only the tool's schema tells the text 12 from the number.
"""

import json
import re
from enum import Enum, auto
from typing import Any

from paceline.text.reply import literals, schemas, tags
from paceline.text.reply.cursor import Malformed, Reading
from paceline.text.reply.markup.base import Arguments, CallReader, Markup, literal_value
from paceline.text.reply.markup.hermes import CLOSE, OPEN
from paceline.text.reply.schemas import Copier, Schema, Signature, Unenforceable
from paceline.text.reply.tags import Format
from paceline.text.reply.tools import NAME, is_name

FUNCTION, PARAMETER = "<function=", "<parameter="
_END_FUNCTION, _END_PARAMETER = "</function>", "</parameter>"
_VALUE_ENDS = (f"\n{_END_PARAMETER}", _END_PARAMETER)
_NULLS = ("null", "None")
_WRITTEN_NULLS = tuple(null + end for null in _NULLS for end in _VALUE_ENDS)
_KEY = re.compile(r"[^<>\n]*")
_OPENED_BY = {'"': "string", "[": "array", "{": "object"}


class _Style(Enum):
    TEXT = auto()  # a bare string, or null
    LOOSE = auto()  # a literal if it reads as one of an allowed type, and else a bare string
    JSON = auto()  # strings too are quoted, as only that holds them to a pattern or a format


class Qwen3Coder(Markup):
    openers = (OPEN, FUNCTION)  # the model is known to leave out the outer tag
    markers = (OPEN, CLOSE)

    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        cursor = reader.cursor
        yield from cursor.take(OPEN)
        yield from cursor.expect(FUNCTION)
        yield from _read_function(reader, marked=opener == OPEN)
        while (yield from cursor.token(FUNCTION, CLOSE)) == FUNCTION:
            yield from _read_function(reader, marked=opener == OPEN)

    def forced(self, arguments: Arguments, parallel: bool) -> Format:
        return tags.separated(_calls(arguments, f"{OPEN}\n", f"\n{CLOSE}"), "\n", parallel)

    def free(self, arguments: Arguments, parallel: bool) -> Format:
        calls = _calls(arguments, f"{OPEN}\n", f"\n{CLOSE}") + _calls(arguments)
        return tags.triggered([OPEN, FUNCTION], calls, parallel)

    def arguments(self, schema: Schema, copier: Copier) -> Format:
        forms = schemas.signatures(schema)
        return tags.either(*(_parameters(form, schema, copier) for form in forms))


def _read_function(reader: CallReader, marked: bool) -> Reading[None]:
    cursor, writer, use = reader
    name = yield from cursor.run(NAME)
    if not (is_name(name) if marked else name in use.tools) or not (yield from cursor.take(">")):
        raise Malformed
    root = use.tools[name].schema if name in use.tools else {}
    writer.start_call(name)
    writer.arguments("{")
    separator = ""
    while (yield from cursor.expect(PARAMETER, _END_FUNCTION, CLOSE)) == PARAMETER:
        key = yield from cursor.run(_KEY)
        yield from cursor.expect(">")
        writer.arguments(f"{separator}{literals.quoted(key)}: ")
        yield from cursor.take("\n")
        yield from _read_value(reader, schemas.parameter_schema(key, root), root)
        separator = ", "
    writer.arguments("}")


def _read_value(reader: CallReader, schema: Any, root: Schema) -> Reading[None]:
    cursor, writer, _ = reader
    style, kinds = _style(schema, root), schemas.types(schema, root)
    if style is _Style.TEXT:
        if "null" in kinds and (yield from cursor.take(*_WRITTEN_NULLS)):
            writer.arguments("null")
            return
        writer.arguments('"')
        yield from cursor.pour_until(_VALUE_ENDS, lambda t: writer.arguments(literals.escaped(t)))
        yield from cursor.expect(_END_PARAMETER)
        writer.arguments('"')
    elif style is _Style.JSON and _OPENED_BY.get((yield from cursor.peek())) in kinds:
        yield from literals.read_value(cursor, writer.arguments, depth=1)
        yield from cursor.expect(_END_PARAMETER)
        cursor.settle()
    else:
        parts: list[str] = []
        yield from cursor.pour_until(_VALUE_ENDS, parts.append)
        yield from cursor.expect(_END_PARAMETER)
        writer.arguments(_typed("".join(parts), kinds))


def _typed(text: str, kinds: frozenset[str]) -> str:
    """A value that fits none of the types stays a string, for the caller to judge."""
    literal = literals.as_json(text)
    if literal is not None:
        kind = schemas.type_of(json.loads(literal))
        if kind != "string" and (kind in kinds or "string" not in kinds):
            return literal
    return literals.quoted(text)


def _style(schema: Any, root: Schema) -> _Style:
    branches = schemas.branches(schema, root)
    not_null = [branch for branch in branches if schemas.own_types(branch) != {"null"}]
    if len(not_null) == 1 and _bare_string(not_null[0]) is not None:
        return _Style.TEXT
    is_unrestricted = all(schemas.rules(branch) <= {"type"} for branch in branches)
    if is_unrestricted and "string" in schemas.types(schema, root):
        return _Style.LOOSE
    return _Style.JSON


def _bare_string(branch: Schema) -> Format | None:
    """A value and its closing tag, if the branch is a string that can be held without quotes."""
    rules = schemas.rules(branch)
    if rules - {"type"} in ({"enum"}, {"const"}) and branch.get("type", "string") == "string":
        values = branch["enum"] if "enum" in branch else [branch["const"]]
        if not isinstance(values, list) or not values or not all(map(_can_be_bare, values)):
            return None
        return tags.either(*(value + _VALUE_ENDS[0] for value in values))
    if branch.get("type") != "string" or not rules <= {"type", "minLength", "maxLength"}:
        return None
    least, most = branch.get("minLength", 0), branch.get("maxLength")
    if type(least) is not int or least < 0:
        return None
    if most is not None:
        fits = type(most) is int and most >= least
        return tags.regex(rf"[^<]{{{least},{most}}}\n{_END_PARAMETER}") if fits else None
    rest = tags.tag("", tags.ANY_TEXT, _END_PARAMETER)
    if not least:
        return rest
    # These characters can be no part of the closing tag, nor the line break before it.
    start = rf"([^<]|<[^/<]){{{least - 1}}}\n*([^\n<]|<[^/<\n])"
    return tags.sequence(tags.regex(start), rest)


def _can_be_bare(value: Any) -> bool:
    return isinstance(value, str) and _END_PARAMETER not in value and value not in _NULLS


def _allows_null(branch: Schema) -> bool:
    listed = branch.get("enum", [branch.get("const")])
    return "null" in schemas.own_types(branch) and isinstance(listed, list) and None in listed


def _calls(arguments: Arguments, before: str = "", after: str = "") -> list[Format]:
    return [
        tags.tag(f"{before}{FUNCTION}{name}>", inner, f"\n{_END_FUNCTION}{after}")
        for name, inner in arguments.items()
    ]


def _parameters(form: Signature, root: Schema, copier: Copier) -> Format:
    if form.others is not False:
        key = tags.regex(r"[^<>\n]{1,64}>\n")
        value = _value(form.others, root, copier)
        return tags.repeated(tags.sequence(f"\n{PARAMETER}", key, value))
    parts = []
    for parameter in form.parameters:
        if not _KEY.fullmatch(parameter.name):
            raise Unenforceable(f"the parameter name {parameter.name[:100]!r}")
        # The reader types a value by all the forms at once, and so must see the same style.
        schema = schemas.parameter_schema(parameter.name, root)
        value = _value(parameter.schema, root, copier, _style(schema, root))
        part = tags.sequence(f"\n{PARAMETER}{parameter.name}>\n", value)
        parts.append(part if parameter.required else tags.optional(part))
    return tags.sequence(*parts)


def _value(schema: Any, root: Schema, copier: Copier, style: _Style | None = None) -> Format:
    """With its closing tag."""
    as_literal = literal_value(schema, root, copier)  # first, as the copier limits the size
    style = style or _style(schema, root)
    branches = schemas.branches(schema, root)
    if style is _Style.LOOSE and "string" in schemas.types(schema, root):
        return tags.tag("", tags.ANY_TEXT, _END_PARAMETER)
    if style is _Style.TEXT and (bare := next(filter(None, map(_bare_string, branches)), None)):
        nulls = [null + _VALUE_ENDS[0] for null in _NULLS if any(map(_allows_null, branches))]
        return bare if bare["type"] == "tag" else tags.either(bare, *nulls)
    return tags.sequence(as_literal, _VALUE_ENDS[0])
