"""Calls written as JSON objects, such as {"name": "f", "arguments": {...}}."""

from paceline.text.reply import literals, tags
from paceline.text.reply.cursor import Malformed, Reading, Sink
from paceline.text.reply.markup.base import Arguments, CallReader
from paceline.text.reply.schemas import Schema
from paceline.text.reply.tags import Format
from paceline.text.reply.tools import is_name

_KEYS = {
    f"{quote}{key}{quote}": key
    for key in ("name", "arguments", "parameters", "id", "type")
    for quote in "\"'"
}


def read_call(reader: CallReader, marked: bool = True) -> Reading[None]:
    """Unless a marker announced the call, it needs an offered tool's name and its arguments."""
    cursor, _, use = reader
    name, has_arguments = "", False
    early: list[str] = []  # arguments that came before the name
    yield from cursor.expect("{")
    while True:
        key = _KEYS[(yield from cursor.expect(*_KEYS))]
        yield from cursor.expect(":")
        if key in ("id", "type"):
            yield from literals.read_value(cursor, lambda _: None)
        elif key == "name" and not name:
            name = yield from literals.read_string(cursor)
            if not (is_name(name) if marked else name in use.tools):
                raise Malformed
            if has_arguments:
                starting(reader, name)("".join(early))
        elif key != "name" and not has_arguments:
            has_arguments = True
            yield from read_arguments(reader, starting(reader, name) if name else early.append)
        else:
            raise Malformed
        if (yield from cursor.expect(",", "}")) == "}" or (yield from cursor.token("}")):
            break
    if not name or not (has_arguments or marked):
        raise Malformed
    if not has_arguments:
        starting(reader, name)("{}")
    cursor.settle()


def read_calls(reader: CallReader) -> Reading[None]:
    """One call, or an array of them."""
    cursor = reader.cursor
    if not (yield from cursor.token("[")):
        yield from read_call(reader)
        return
    while True:
        yield from read_call(reader)
        if (yield from cursor.expect(",", "]")) == "]" or (yield from cursor.token("]")):
            cursor.settle()
            return


def read_arguments(reader: CallReader, sink: Sink) -> Reading[None]:
    """An object. Models also write null for none, and the object's JSON inside a string."""
    cursor = reader.cursor
    if (yield from cursor.token("null", "None")):
        sink("{}")
    elif (yield from cursor.sees('"', "'")):
        inner = literals.as_json((yield from literals.read_string(cursor)) or "{}")
        if inner is None or not inner.startswith("{"):
            raise Malformed
        sink(inner)
    else:
        yield from literals.read_object(cursor, sink)


def starting(reader: CallReader, name: str) -> Sink:
    """A sink for arguments that starts the call with the first of them."""
    writer, index = reader.writer, reader.writer.calls

    def write(text: str) -> None:
        if writer.calls == index:
            writer.start_call(name)
        writer.arguments(text)

    return write


def call_tags(
    arguments: Arguments, before: str = "", after: str = "", key: str = "arguments"
) -> list[Format]:
    return [
        tags.tag(f'{before}{{"name": "{name}", "{key}": ', content, "}" + after)
        for name, content in arguments.items()
    ]


def call_schema(name: str, arguments: Schema, key: str = "arguments") -> Schema:
    return {
        "type": "object",
        "properties": {"name": {"type": "string", "enum": [name]}, key: arguments},
        "required": ["name", key],
        "additionalProperties": False,
    }


def array_tag(opener: str, arguments: Arguments, parallel: bool) -> Format:
    """SentencePiece models put a space between a special token and what follows."""
    calls = tags.separated(call_tags(arguments), ", ", parallel)
    return tags.tag(opener, tags.sequence(tags.either("[", " ["), calls), "]")
