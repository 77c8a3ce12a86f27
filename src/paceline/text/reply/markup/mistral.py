"""[TOOL_CALLS] and a JSON array, or from tokenizer version 11, [TOOL_CALLS]f[ARGS]{...} each."""

import secrets
import string

from paceline.text.reply import tags
from paceline.text.reply.cursor import Malformed, Reading
from paceline.text.reply.markup import json_calls
from paceline.text.reply.markup.base import Arguments, CallReader, Markup
from paceline.text.reply.tags import Format
from paceline.text.reply.tools import NAME, is_name

TOOL_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
ID_CHARS = 9  # Mistral's templates refuse any other id in a history


class Mistral(Markup):
    """Reads both forms, and constrains to the newer."""

    openers = (TOOL_CALLS,)
    markers = (TOOL_CALLS, CALL_ID, ARGS)

    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        cursor = reader.cursor
        yield from cursor.take(opener)
        yield from cursor.skip_space()
        if (yield from cursor.sees("[", "{")):
            yield from json_calls.read_calls(reader)
            return
        if not is_name(name := (yield from cursor.run(NAME))):
            raise Malformed
        if (yield from cursor.token(CALL_ID)):
            yield from cursor.run(NAME)
        yield from cursor.token(ARGS)
        yield from json_calls.read_arguments(reader, json_calls.starting(reader, name))

    def forced(self, arguments: Arguments, parallel: bool) -> Format:
        return tags.separated(_calls(arguments), "", parallel)

    def free(self, arguments: Arguments, parallel: bool) -> Format:
        return tags.triggered([TOOL_CALLS], _calls(arguments), parallel)

    def new_id(self) -> str:
        alphabet = string.ascii_letters + string.digits
        return "".join(secrets.choice(alphabet) for _ in range(ID_CHARS))


class MistralArray(Mistral):
    """For tokenizers that have no [ARGS]."""

    def forced(self, arguments: Arguments, parallel: bool) -> Format:
        return json_calls.array_tag(TOOL_CALLS, arguments, parallel)

    def free(self, arguments: Arguments, parallel: bool) -> Format:
        return tags.triggered([TOOL_CALLS], [self.forced(arguments, parallel)], several=False)


def _calls(arguments: Arguments) -> list[Format]:
    return [tags.tag(f"{TOOL_CALLS}{name}{ARGS}", value, "") for name, value in arguments.items()]
