"""Reading calls that are JSON objects, such as {"name": "f", "arguments": {...}}."""

from functools import lru_cache
from typing import NamedTuple

from paceline.text.reply import literals
from paceline.text.reply.cursor import Cursor, Malformed, Reading, Sink
from paceline.text.reply.literals import JSON, Dialect
from paceline.text.reply.markup.layout import CallObject
from paceline.text.reply.tools import ToolUse, is_name
from paceline.text.reply.writer import Writer


class CallReader(NamedTuple):
    cursor: Cursor
    writer: Writer
    use: ToolUse


def read_call(reader: CallReader, keys: CallObject, marked: bool) -> Reading[None]:
    """Unless a marker announced the call, it needs an offered tool's name and its arguments."""
    cursor, _, use = reader
    roles = _roles(keys)
    name, has_arguments = "", False
    early: list[str] = []  # arguments that came before the name
    yield from cursor.expect("{")
    while True:
        role = roles[(yield from cursor.expect(*roles))]
        yield from cursor.expect(":")
        if role == "other":
            yield from literals.read_value(cursor, lambda _: None)
        elif role == "name" and not name:
            name = yield from literals.read_string(cursor)
            if not (is_name(name) if marked else name in use.tools):
                raise Malformed
            if has_arguments:
                if not marked and use.needs_head(name):
                    raise Malformed
                starting(reader, name)("".join(early))
        elif role == "arguments" and not has_arguments:
            if not marked and use.needs_head(name) and not cursor.has_read(keys.head(name)):
                raise Malformed
            has_arguments = True
            yield from read_arguments(cursor, starting(reader, name) if name else early.append)
        else:
            raise Malformed
        if (yield from cursor.expect(",", "}")) == "}" or (yield from cursor.token("}")):
            break
    if not name or not (has_arguments or marked):
        raise Malformed
    if not has_arguments:
        starting(reader, name)("{}")


@lru_cache(maxsize=64)
def _roles(keys: CallObject) -> dict[str, str]:
    """By each key in either kind of quotes. Models borrow the keys of other formats."""
    roles = dict.fromkeys(("id", "type", *keys.others), "other") | {keys.name: "name"}
    roles |= dict.fromkeys(("arguments", "parameters", keys.arguments), "arguments")
    return {f"{quote}{key}{quote}": role for key, role in roles.items() for quote in "\"'"}


def read_arguments(cursor: Cursor, sink: Sink, dialect: Dialect = JSON) -> Reading[None]:
    """An object. Models also write null for none, and the object's JSON inside a string."""
    if (yield from cursor.token("null", "None")):
        sink("{}")
    elif (yield from cursor.sees('"', "'")):
        inner = literals.as_json((yield from literals.read_string(cursor)) or "{}")
        if inner is None or not inner.startswith("{"):
            raise Malformed
        sink(inner)
    else:
        yield from literals.read_object(cursor, sink, dialect)


def starting(reader: CallReader, name: str, call_id: str = "") -> Sink:
    """A sink for arguments that starts the call with the first of them."""
    writer, index = reader.writer, reader.writer.calls

    def write(text: str) -> None:
        if writer.calls == index:
            writer.start_call(name, call_id)
        writer.arguments(text)

    return write
