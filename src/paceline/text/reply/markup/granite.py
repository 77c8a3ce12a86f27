"""A marker, then a JSON array of calls: <|tool_call|>[{"name": "f", "arguments": {...}}]."""

from paceline.text.reply import tags
from paceline.text.reply.cursor import Reading
from paceline.text.reply.markup import json_calls
from paceline.text.reply.markup.base import Arguments, CallReader, Markup
from paceline.text.reply.tags import Format

TOKEN, TEXT = "<|tool_call|>", "<tool_call>"  # Granite 3.1 may write either


class Granite(Markup):
    openers = markers = (TOKEN, TEXT)

    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        yield from reader.cursor.take(opener)
        yield from json_calls.read_calls(reader)

    def forced(self, arguments: Arguments, parallel: bool) -> Format:
        return json_calls.array_tag(TOKEN, arguments, parallel)

    def free(self, arguments: Arguments, parallel: bool) -> Format:
        arrays = [json_calls.array_tag(opener, arguments, parallel) for opener in self.openers]
        return tags.triggered(list(self.openers), arrays, several=False)
