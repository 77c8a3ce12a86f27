"""Forced calls as plain JSON, for a model with no known format or a backend without tags."""

from paceline.text.reply import literals
from paceline.text.reply.cursor import Reading
from paceline.text.reply.markup import json_calls
from paceline.text.reply.markup.base import CallReader, Markup, Syntax
from paceline.text.reply.schemas import Copier, Schema
from paceline.text.reply.tools import ToolUse


class PlainJson(Syntax):
    """A named call is its arguments alone. Required calls are an array."""

    def __init__(self, use: ToolUse, model_markup: Markup | None) -> None:
        self.openers = ("{",) if use.mode == "named" else ("[",)
        self._model_markup = model_markup

    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        if opener == "[":
            yield from json_calls.read_calls(reader)
        else:
            (name,) = reader.use.tools
            yield from literals.read_object(reader.cursor, json_calls.starting(reader, name))

    def new_id(self) -> str:
        return self._model_markup.new_id() if self._model_markup else super().new_id()


def schema(use: ToolUse) -> Schema:
    if use.mode == "named":
        return next(iter(use.tools.values())).schema
    copier = Copier()
    definitions: Schema = {}
    calls = [
        json_calls.call_schema(name, copier.copy(tool.schema, tool.schema, definitions))
        for name, tool in use.tools.items()
    ]
    array: Schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if not use.parallel:
        array["maxItems"] = 1
    return array | {"$defs": definitions} if definitions else array
