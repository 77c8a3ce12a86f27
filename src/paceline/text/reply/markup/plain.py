"""Forced calls as plain JSON, for a model with no known format or a backend without tags."""

from paceline.text.reply import literals
from paceline.text.reply.cursor import Reading
from paceline.text.reply.markup import objects
from paceline.text.reply.markup.layout import CallObject, Layout, Markup
from paceline.text.reply.markup.objects import CallReader
from paceline.text.reply.markup.reading import MarkupSyntax, Syntax
from paceline.text.reply.schemas import Copier, Schema
from paceline.text.reply.tools import ToolUse

_KEYS = CallObject()
ARRAY = Markup((Layout("[", (_KEYS,), "]", between=","),))


class _OnlyArguments(Syntax):
    openers = ("{",)

    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        (name,) = reader.use.tools
        return literals.read_object(reader.cursor, objects.starting(reader, name))


def syntax(use: ToolUse) -> Syntax:
    """A named function's call is only its arguments. Required calls are an array."""
    return _OnlyArguments() if use.mode == "named" else MarkupSyntax(ARRAY)


def schema(use: ToolUse) -> Schema:
    if use.mode == "named":
        return next(iter(use.tools.values())).schema
    copier = Copier()
    definitions: Schema = {}
    calls = [
        call_schema(name, copier.copy(tool.schema, tool.schema, definitions), _KEYS)
        for name, tool in use.tools.items()
    ]
    array: Schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if not use.parallel:
        array["maxItems"] = 1
    return array | {"$defs": definitions} if definitions else array


def call_schema(name: str, arguments: Schema, keys: CallObject) -> Schema:
    return {
        "type": "object",
        "properties": {keys.name: {"type": "string", "enum": [name]}, keys.arguments: arguments},
        "required": [keys.name, keys.arguments],
        "additionalProperties": False,
    }
