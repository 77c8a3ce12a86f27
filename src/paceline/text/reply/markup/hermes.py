"""<tool_call>{"name": "f", "arguments": {...}}</tool_call>, once for each call."""

from paceline.text.reply import tags
from paceline.text.reply.cursor import Reading
from paceline.text.reply.markup import json_calls
from paceline.text.reply.markup.base import Arguments, CallReader, Markup
from paceline.text.reply.tags import Format

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Markup):
    openers = (OPEN,)
    markers = (OPEN, CLOSE)

    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        yield from reader.cursor.take(opener)
        yield from json_calls.read_calls(reader)
        yield from reader.cursor.token(CLOSE)

    def forced(self, arguments: Arguments, parallel: bool) -> Format:
        return tags.separated(_calls(arguments), "\n", parallel)

    def free(self, arguments: Arguments, parallel: bool) -> Format:
        return tags.triggered([OPEN], _calls(arguments), parallel)


def _calls(arguments: Arguments) -> list[Format]:
    return json_calls.call_tags(arguments, f"{OPEN}\n", f"\n{CLOSE}")
