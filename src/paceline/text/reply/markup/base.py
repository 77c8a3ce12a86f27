"""What a tool-call format must say of itself."""

import secrets
from abc import ABC, abstractmethod
from typing import NamedTuple

from paceline.text.reply import schemas, tags
from paceline.text.reply.cursor import Cursor, Reading
from paceline.text.reply.schemas import Copier, Schema
from paceline.text.reply.tags import Format
from paceline.text.reply.tools import ToolUse
from paceline.text.reply.writer import Writer

Arguments = dict[str, Format]  # by the tool's name: how its arguments are written

_PYTHON_CONSTANTS = {"boolean": ("True", "False"), "null": ("None",)}


class CallReader(NamedTuple):
    cursor: Cursor
    writer: Writer
    use: ToolUse


class Syntax(ABC):
    """How calls are read."""

    openers: tuple[str, ...]  # where one of these stands in the content, calls may begin

    @abstractmethod
    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        """Read from the opener to the end of its calls. Must take the opener before it fails."""

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"


class Markup(Syntax):
    """A model's own format: how calls are read, and how they are constrained."""

    markers: tuple[str, ...]  # all that a tokenizer may hold as special tokens

    @abstractmethod
    def forced(self, arguments: Arguments, parallel: bool) -> Format:
        """A reply that is calls and nothing else."""

    @abstractmethod
    def free(self, arguments: Arguments, parallel: bool) -> Format:
        """Any reply whose calls, if it has some, are well formed."""

    def calls_or_answer(self, arguments: Arguments, parallel: bool, answer: Schema) -> Format:
        return tags.either(self.forced(arguments, parallel), tags.json_value(answer))

    def arguments(self, schema: Schema, copier: Copier) -> Format:
        return tags.json_value(schema)


def literal_value(schema: object, root: Schema, copier: Copier) -> Format:
    """One parameter's value: JSON, or one of the constants that Python spells otherwise."""
    constants = [
        constant
        for branch in schemas.branches(schema, root)
        if schemas.rules(branch) <= {"type"}
        for kind in sorted(schemas.own_types(branch))
        for constant in _PYTHON_CONSTANTS.get(kind, ())
    ]
    return tags.either(tags.json_value(copier.standalone(schema, root)), *constants)
