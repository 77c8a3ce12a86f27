"""Bare objects, {"name": "f", "parameters": {...}}, perhaps after <|python_tag|>."""

from paceline.text.reply import tags
from paceline.text.reply.cursor import Reading
from paceline.text.reply.markup import json_calls
from paceline.text.reply.markup.base import Arguments, CallReader, Markup
from paceline.text.reply.schemas import Copier, Schema
from paceline.text.reply.tags import Format

PYTHON_TAG = "<|python_tag|>"


class Llama3Json(Markup):
    openers = (PYTHON_TAG, "{")
    markers = (PYTHON_TAG,)

    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        cursor = reader.cursor
        marked = bool((yield from cursor.take(PYTHON_TAG)))
        yield from json_calls.read_call(reader, marked)
        while (yield from cursor.token(";", ",")):
            yield from cursor.skip_space()
            if not (yield from cursor.peek()):
                break
            yield from json_calls.read_call(reader, marked)
        reader.writer.content_among_calls(cursor.settle().strip(";,"))

    def forced(self, arguments: Arguments, parallel: bool) -> Format:
        return tags.separated(json_calls.call_tags(arguments, key="parameters"), "; ", parallel)

    def calls_or_answer(self, arguments: Arguments, parallel: bool, answer: Schema) -> Format:
        """One call at most. Both begin alike, and a backend's lexer would follow only the call."""
        definitions: Schema = {}
        copier = Copier()

        def copied(schema: Schema) -> Schema:
            return copier.copy(schema, schema, definitions)

        calls = [
            json_calls.call_schema(name, copied(value["json_schema"]), "parameters")
            for name, value in arguments.items()
        ]
        return tags.json_value({"anyOf": [*calls, copied(answer)], "$defs": definitions})

    def free(self, arguments: Arguments, parallel: bool) -> Format:
        """With no marker, only a tool's name followed by this key shows that a call has begun."""
        heads = {name: f'"name": "{name}", "parameters":' for name in arguments}
        bare = [tags.tag(f"{heads[name]} ", content, "}") for name, content in arguments.items()]
        marked = json_calls.call_tags(arguments, PYTHON_TAG, key="parameters")
        return tags.triggered([*heads.values(), PYTHON_TAG], bare + marked, parallel)
