"""A Python list of calls with keyword arguments: [f(a=1, b="x"), g()]."""

import re

from paceline.text.reply import literals, schemas, tags
from paceline.text.reply.cursor import Malformed, Reading
from paceline.text.reply.markup.base import Arguments, CallReader, Markup, literal_value
from paceline.text.reply.schemas import Copier, Schema, Signature, Unenforceable
from paceline.text.reply.tags import Format
from paceline.text.reply.tools import NAME

_START, _END = "<|python_start|>", "<|python_end|>"  # Llama 4 may put these around the list
_PYTHON_TAG = "<|python_tag|>"
_KEYWORD = re.compile(r"""[^\s=,()"']*""")
_ANY_KEYWORD = "[A-Za-z_][A-Za-z0-9_]{0,63}="


class Pythonic(Markup):
    openers = (_START, _PYTHON_TAG, "[")
    markers = (_START, _PYTHON_TAG, _END)

    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        cursor = reader.cursor
        yield from cursor.take(_START, _PYTHON_TAG)
        yield from cursor.expect("[")
        while True:
            yield from _read_call(reader)
            if (yield from cursor.expect(",", "]")) == "]" or (yield from cursor.token("]")):
                break
        cursor.settle()
        if not (yield from cursor.token(_END)):
            reader.writer.content_among_calls(cursor.settle())

    def forced(self, arguments: Arguments, parallel: bool) -> Format:
        return tags.sequence("[", tags.separated(_calls(arguments), ", ", parallel), "]")

    def free(self, arguments: Arguments, parallel: bool) -> Format:
        """With no marker, only a tool's name after a bracket shows that a call has begun."""
        triggers = [f"[{name}(" for name in arguments]
        if not parallel:
            return tags.triggered(triggers, _calls(arguments, "[", "]"), several=False)
        # Putting the later calls inside each first call's tag would square the grammar's size.
        first = tags.either(*_calls(arguments, "["))
        later = tags.repeated(tags.either(*_calls(arguments, ", ")))
        text = tags.text_without(triggers)
        return tags.either(text, tags.sequence(text, first, later, "]"))

    def arguments(self, schema: Schema, copier: Copier) -> Format:
        forms = schemas.signatures(schema)
        return tags.either(*(_keywords(form, schema, copier) for form in forms))


def _read_call(reader: CallReader) -> Reading[None]:
    cursor, writer, use = reader
    yield from cursor.skip_space()
    name = yield from cursor.run(NAME)
    if name not in use.tools or not (yield from cursor.take("(")):
        raise Malformed
    separator = ""
    closed = yield from cursor.token(")")
    while not closed:
        keyword = yield from cursor.run(_KEYWORD)
        if not keyword or not (yield from cursor.token("=")):
            raise Malformed
        if not separator:
            writer.start_call(name)
        writer.arguments(f"{separator or '{'}{literals.quoted(keyword)}: ")
        yield from literals.read_value(cursor, writer.arguments, depth=1)
        separator = ", "
        closed = yield from cursor.expect(",", ")")
        if closed == ",":
            closed = yield from cursor.token(")")
    if not separator:
        writer.start_call(name)
    writer.arguments("}" if separator else "{}")


def _calls(arguments: Arguments, before: str = "", after: str = "") -> list[Format]:
    return [tags.tag(f"{before}{name}(", inner, f"){after}") for name, inner in arguments.items()]


def _keywords(form: Signature, root: Schema, copier: Copier) -> Format:
    if form.others is not False:
        keyword = tags.sequence(tags.regex(_ANY_KEYWORD), literal_value(form.others, root, copier))
        return tags.optional(tags.sequence(keyword, tags.repeated(tags.sequence(", ", keyword))))
    for parameter in form.parameters:
        if not parameter.name or not _KEYWORD.fullmatch(parameter.name):
            raise Unenforceable(f"the parameter name {parameter.name[:100]!r}")

    def written(index: int, before: str = "", after: str = "") -> Format:
        parameter = form.parameters[index]
        value = literal_value(parameter.schema, root, copier)
        return tags.sequence(f"{before}{parameter.name}=", value, *filter(None, [after]))

    def following(start: int, stop: int) -> list[Format]:
        parts = ((form.parameters[i].required, written(i, ", ")) for i in range(start, stop))
        return [part if required else tags.optional(part) for required, part in parts]

    def at_least_one(start: int, stop: int) -> Format:
        """Halving keeps the size at n log n, where listing each first keyword would square it."""
        if stop - start == 1:
            return written(start)
        middle = (start + stop) // 2
        from_first_half = tags.sequence(at_least_one(start, middle), *following(middle, stop))
        return tags.either(from_first_half, at_least_one(middle, stop))

    count = len(form.parameters)
    first = next((i for i, parameter in enumerate(form.parameters) if parameter.required), None)
    if first is None:
        return tags.optional(at_least_one(0, count)) if count else tags.sequence()
    leading = [tags.optional(written(i, after=", ")) for i in range(first)]
    return tags.sequence(*leading, written(first), *following(first + 1, count))
