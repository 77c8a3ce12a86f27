"""Reading a JSON or Python literal, and passing it on as JSON while it arrives.

Models mix the two languages, so every format takes both: either quote, True or true, tuples,
trailing commas, and raw line breaks in strings. What is passed on is always the start of valid
JSON, and closes only if the literal did.
"""

import json
import math
import re
from contextlib import suppress
from typing import NamedTuple

from paceline.text.reply.cursor import Cursor, Malformed, Reading, Sink

MAX_DEPTH = 100
QUOTES = ('"""', "'''", '"', "'")

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_UNESCAPED = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_WORD = re.compile(r"[\w.+-]*")
_WORDS = {"True": "true", "False": "false", "None": "null"}
# Python refuses to read an integer of more than 4,300 digits.
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,3999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPES = dict(zip("\"'\\/abfnrtv", "\"'\\/\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile(r"[0-9a-fA-F]+")
_LOW_SURROGATE = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_BARE_KEY = re.compile(r"[^:,{}<\n]*")


class Dialect(NamedTuple):
    """How a format's own literals differ from JSON."""

    quote: str = ""  # stands on both sides of a string, which then has no escapes
    bare_keys: bool = False
    is_python: bool = False  # matters only to a grammar, since Python is always read

    def is_bare_key(self, key: str) -> bool:
        return bool(_BARE_KEY.fullmatch(key)) and key == key.strip() and key[:1] not in "\"'"


JSON, PYTHON = Dialect(), Dialect(is_python=True)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


def read_value(
    cursor: Cursor, sink: Sink, depth: int = 0, dialect: Dialect = JSON
) -> Reading[None]:
    yield from cursor.skip_space()
    first = yield from cursor.peek()
    if dialect.quote and (yield from cursor.sees(dialect.quote)):
        yield from _read_verbatim(cursor, sink, dialect.quote)
    elif first in _CLOSERS:
        yield from _read_container(cursor, sink, depth + 1, dialect)
    elif first in _UNESCAPED:
        yield from _read_quoted(cursor, sink)
    else:
        sink(_scalar((yield from cursor.run(_WORD))))


def read_object(cursor: Cursor, sink: Sink, dialect: Dialect = JSON) -> Reading[None]:
    yield from cursor.skip_space()
    if (yield from cursor.peek()) != "{":
        raise Malformed
    yield from _read_container(cursor, sink, 1, dialect)


def read_string(cursor: Cursor) -> Reading[str]:
    """The string's own text, once it is whole."""
    parts: list[str] = []
    yield from _pour_string(cursor, (yield from cursor.expect(*QUOTES)), parts.append)
    return "".join(parts)


def as_json(text: str) -> str | None:
    """The JSON for a text that is one literal and nothing else."""
    cursor = Cursor()
    cursor.extend(text.strip())
    cursor.end()
    parts: list[str] = []

    def read() -> Reading[None]:
        yield from read_value(cursor, parts.append)
        if (yield from cursor.peek()):
            raise Malformed

    try:
        next(read(), None)
    except Malformed:
        return None
    return "".join(parts)


def _read_container(cursor: Cursor, sink: Sink, depth: int, dialect: Dialect) -> Reading[None]:
    if depth > MAX_DEPTH:
        raise Malformed
    closer = _CLOSERS[cursor.advance(1)]
    is_object = closer == "}"
    sink("{" if is_object else "[")
    separator = ""
    while not (yield from cursor.token(closer)):
        if separator:
            yield from cursor.expect(",")
            if (yield from cursor.token(closer)):
                break
            sink(separator)
        if is_object:
            yield from _read_key(cursor, sink, dialect)
        yield from read_value(cursor, sink, depth, dialect)
        separator = ", "
    sink("}" if is_object else "]")


def _read_key(cursor: Cursor, sink: Sink, dialect: Dialect) -> Reading[None]:
    if dialect.quote and (yield from cursor.sees(dialect.quote)):
        yield from _read_verbatim(cursor, sink, dialect.quote)
    elif (yield from cursor.peek()) in _UNESCAPED:
        yield from _read_quoted(cursor, sink)
    elif dialect.bare_keys:
        key = yield from cursor.run(_BARE_KEY)
        yield from cursor.skip_space()
        if (yield from cursor.peek()) != ":":
            raise Malformed
        sink(quoted(key.rstrip()))
    else:
        sink(quoted(_scalar((yield from cursor.run(_WORD)))))
    yield from cursor.expect(":")
    sink(": ")


def _read_quoted(cursor: Cursor, sink: Sink) -> Reading[None]:
    quote = yield from cursor.take(*QUOTES)
    sink('"')
    yield from _pour_string(cursor, quote, lambda text: sink(escaped(text)))
    sink('"')


def _read_verbatim(cursor: Cursor, sink: Sink, quote: str) -> Reading[None]:
    yield from cursor.take(quote)
    sink('"')
    yield from cursor.pour_until((quote,), lambda text: sink(escaped(text)))
    yield from cursor.expect(quote)
    sink('"')


def _pour_string(cursor: Cursor, quote: str, sink: Sink) -> Reading[None]:
    while True:
        yield from cursor.pour(_UNESCAPED[quote[0]], sink)
        if (yield from cursor.take(quote)):
            return
        character = cursor.advance(1)
        if not character:
            raise Malformed
        sink((yield from _read_escape(cursor)) if character == "\\" else character)


def _read_escape(cursor: Cursor) -> Reading[str]:
    """As in Python, a backslash that begins no escape stands for itself."""
    letter = yield from cursor.peek()
    if letter in _ESCAPES:
        return _ESCAPES[cursor.advance(1)]
    width = _HEX_DIGITS.get(letter, 0)
    digits = (yield from cursor.peek(1 + width))[1:]
    if len(digits) < width or not _HEX.fullmatch(digits):
        return "\\"
    cursor.advance(1 + width)
    code = int(digits, 16)
    if 0xD800 <= code < 0xDC00 and _LOW_SURROGATE.fullmatch((yield from cursor.peek(6))):
        code = 0x10000 + (code - 0xD800 << 10) + int(cursor.advance(6)[2:], 16) - 0xDC00
    return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)


def _scalar(word: str) -> str:
    if word in _WORDS.values() or _JSON_NUMBER.fullmatch(word):
        return word
    if word in _WORDS:
        return _WORDS[word]
    with suppress(ValueError):
        return str(int(word, 0))
    with suppress(ValueError):
        if not word.isdecimal() and math.isfinite(number := float(word)):
            return repr(number)
    raise Malformed
