"""A tool's arguments as structural tags, spelled as a layout spells them.

A strict tool's are always valid, or its schema is refused. Any other tool is never kept from a
valid call, so a rule that cannot be held in this spelling is passed over.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from paceline.text.reply import schemas, tags
from paceline.text.reply.literals import JSON, Dialect
from paceline.text.reply.markup.layout import KEY, Layout, Parameters, pieces
from paceline.text.reply.markup.parameters import (
    NULLS,
    Style,
    can_be_bare,
    key_characters,
    style_of,
)
from paceline.text.reply.schemas import Copier, Schema, Signature, Unenforceable
from paceline.text.reply.tags import GAP, SPACE, Format
from paceline.text.reply.tools import Tool

_MAX_LEVELS = 4  # of containers that are spelled out; a recursive schema has no end of them
_MAX_COUNTED_ITEMS = 16
_CONSTANTS = {"boolean": ("True", "False"), "null": ("None",)}
_SCALARS = frozenset(("integer", "number", "boolean", "null"))
_ARRAY_RULES = frozenset(("type", "items", "minItems", "maxItems"))
_OBJECT_RULES = frozenset(("type", "properties", "required", "additionalProperties"))
_QUOTED = r"""("([^"\\]|\\[^\n])*"|'([^'\\]|\\[^\n])*')"""

Member = Callable[[str | Format, Any], Format]  # from a key, or any of many, and its schema


def loose(text: str) -> Format:
    """A layout's text, with any whitespace where it has some or could have."""
    flow: list[Format | str] = [GAP] if text[:1].isspace() else []
    for piece in pieces(text):
        flow += (piece, GAP)
    return tags.sequence(*(flow if text[-1:].isspace() else flow[:-1]))


class Speller:
    """Builds the structural tag for one tool's arguments.

    With `narrows`, its JSON is constrained as a strict tool's is: whitespace is bounded, and an
    object takes no undeclared keys. A model that is forced to call could otherwise go on for ever.
    """

    def __init__(
        self, layout: Layout, tool: Tool, copier: Copier, is_forced: bool, narrows: bool = False
    ) -> None:
        self._narrows, self._is_forced = narrows or tool.strict, is_forced
        self._form, self._dialect = layout.parameters, layout.dialect
        self._root, self._strict = tool.schema, tool.strict
        self._copier = copier
        self._is_exact = tool.strict or is_forced  # whether a required key must never be missed

    def arguments(self) -> Format:
        if self._form is not None:
            return self._parameters(self._root, self._form, 0)
        if self._dialect == JSON:
            return tags.arguments(self._root, self._narrows, self._is_forced)
        return self._literal(self._root, 0)

    def _parameters(self, schema: Any, form: Parameters, level: int) -> Format:
        def member(key: str | Format, inner: Any) -> Format:
            # The reader types a value by all of an object's forms, and so must see the same style.
            seen = (
                schemas.parameter_schema(key, schema, self._root) if isinstance(key, str) else inner
            )
            return self._parameter(form, key, inner, seen, level)

        characters = key_characters(form)
        ways = []
        for signature in schemas.signatures(schema, self._root, self._strict):
            for name in (parameter.name for parameter in signature.parameters):
                if not name or name != name.lstrip() or not characters.fullmatch(name):
                    raise Unenforceable(f"the parameter name {name[:100]!r}")
            ways.append(self._members(signature, member, form.separator))
        return tags.either(*ways)

    def _members(self, signature: Signature, member: Member, separator: str) -> Format:
        parts = [member(parameter.name, parameter.schema) for parameter in signature.parameters]
        required = [i for i, parameter in enumerate(signature.parameters) if parameter.required]
        others = None
        if signature.others is not False:
            others = member(tags.key_other_than(signature.names), signature.others)
        return tags.unordered(parts, required, others, separator, self._is_exact)

    def _parameter(
        self, form: Parameters, key: str | Format, schema: Any, seen: Any, level: int
    ) -> Format:
        self._copier.count(key)
        head = tags.sequence(loose(form.before), key)
        if not isinstance(key, str) and KEY in form.after:
            return self._any_element(head, form)
        closer = form.closer(key) if isinstance(key, str) else form.after
        if not form.is_bare:
            value = self._literal(schema, level)
            return tags.sequence(head, loose(f"{form.between} "), value, loose(f" {closer} "))
        ways = (
            tags.sequence(loose(between), value)
            for between, value in self._bare_values(form, schema, seen, closer, level)
        )
        return tags.sequence(head, tags.either(*ways), GAP)

    def _any_element(self, head: Format, form: Parameters) -> Format:
        """No grammar can repeat a key that it does not know, so the closer may have any."""
        if self._strict:
            raise Unenforceable("parameters whose names are not declared")
        start, _, end = form.after.partition(KEY)
        text = tags.tag("", tags.ANY_TEXT, start)
        return tags.sequence(head, loose(form.between), text, tags.key_other_than([]), end, GAP)

    def _bare_values(
        self, form: Parameters, schema: Any, seen: Any, closer: str, level: int
    ) -> Iterator[tuple[str, Format]]:
        """Each way to write the value and its closer, with the text that leads to it."""
        branches = schemas.branches(schema, self._root)
        kinds = schemas.types(schema, self._root)
        style = style_of(seen, self._root, self._strict)
        texts = [branch for branch in branches if "string" in schemas.own_types(branch)]
        if style is Style.LITERAL:
            texts = []
        bare = [text for branch in texts if (text := self._text(branch, closer, form.padding))]
        if bare:
            is_free = any(text["type"] == "tag" for text in bare)
            yield (
                form.between,
                tags.tag("", tags.ANY_TEXT, closer) if is_free else tags.either(*bare),
            )
            if is_free and not form.labels and not (form.item and kinds & {"array", "object"}):
                return
        rest = [b for b in branches if not bare or schemas.own_types(b) != {"string"}]
        if style is Style.TEXT and not form.labels:
            if any(map(schemas.allows_null, branches)):
                yield form.between, _padded(tags.either(*NULLS), closer, form.padding)
            elif not bare:
                raise Unenforceable("a string that holds its own closing tag")
        elif rest:
            inner = schema if len(rest) == len(branches) else {"anyOf": rest}
            value = self._nested(inner, form, level) if form.item else self._literal(inner, level)
            if value is None:
                yield form.between, tags.tag("", tags.ANY_TEXT, closer)
                return
            labels = dict.fromkeys(text for kind, text in form.labels if kind in kinds)
            for between in labels or [form.labels[0][1] if form.labels else form.between]:
                yield between, tags.sequence(GAP, value, GAP, closer)

    def _nested(self, schema: Any, form: Parameters, level: int) -> Format | None:
        """A value whose containers are written as parameters. None if it is left free."""
        ways = []
        for branch in schemas.branches(schema, self._root):
            kinds = schemas.own_types(branch)
            if kinds == {"array"} and self._spells_out(branch, _ARRAY_RULES, level):
                items = branch.get("items", {})
                item = self._parameter(form, form.item, items, items, level + 1)
                ways.append(self._items(branch, item, ""))
            elif branch.get("properties") and self._spells_out(branch, _OBJECT_RULES, level):
                ways.append(self._parameters(branch, form, level + 1))
            elif self._strict or kinds <= _SCALARS:
                ways.append(self._literal(branch, level))
            else:
                return None
        return tags.either(*ways)

    def _text(self, branch: Schema, closer: str, padding: tuple[str, str]) -> Format | None:
        """A bare string and its closer. None if the branch has no string that can be written."""
        if (listed := schemas.listed(branch)) is not None:
            for value in listed:
                self._copier.count(value)
            texts = [text for text in listed if isinstance(text, str) and closer not in text]
            if not texts:
                return None
            if any(text != text.strip() for text in texts):
                return tags.sequence(padding[0], tags.either(*texts), padding[1] + closer)
            return _padded(tags.either(*texts), closer, padding)
        if branch.keys() & tags.TEXT_RULES:
            text = tags.bare_text(branch, closer, self._strict)
            self._copier.count(json.dumps(text))
            return tags.sequence(padding[0], text, padding[1] + closer)
        return tags.tag("", tags.ANY_TEXT, closer)

    def _literal(self, schema: Any, level: int) -> Format:
        """In the layout's dialect. Python's includes JSON."""
        as_json = self._json(schema)  # first, as the copier limits the size
        if self._dialect == JSON:
            return as_json
        ways, scalars = [], []
        for branch in schemas.branches(schema, self._root):
            if schemas.own_types(branch) <= _SCALARS:
                scalars.append(branch)
            elif (way := self._spelled(branch, level)) is not None:
                ways.append(way)
            elif not self._strict:
                return _any_literal(self._dialect)
            elif self._dialect.quote or self._dialect.bare_keys:
                raise Unenforceable(
                    ", ".join(sorted(schemas.rules(branch) - {"type"})) or "nesting"
                )
            else:
                return as_json
        if not ways:
            return as_json
        return tags.either(*ways, *[self._json({"anyOf": scalars})] if scalars else [])

    def _json(self, schema: Any) -> Format:
        """JSON, or one of the constants that Python spells otherwise."""
        constants = [
            constant
            for branch in schemas.branches(schema, self._root)
            if schemas.rules(branch) <= {"type"}
            for kind in sorted(schemas.own_types(branch))
            for constant in _CONSTANTS.get(kind, ())
        ]
        value = tags.arguments(
            self._copier.standalone(schema, self._root), self._narrows, self._is_forced
        )
        return tags.either(value, *dict.fromkeys(constants))

    def _spelled(self, branch: Schema, level: int) -> Format | None:
        kinds = schemas.own_types(branch)
        if kinds == {"string"}:
            return self._string(branch)
        if kinds == {"array"} and self._spells_out(branch, _ARRAY_RULES, level):
            item = tags.sequence(GAP, self._literal(branch.get("items", {}), level + 1), GAP)
            return tags.sequence("[", GAP, self._items(branch, item, ","), "]")
        if kinds == {"object"} and self._spells_out(branch, _OBJECT_RULES, level):

            def member(key: str | Format, inner: Any) -> Format:
                value = self._literal(inner, level + 1)
                return tags.sequence(self._key(key), GAP, ":", GAP, value, GAP)

            (signature,) = schemas.signatures(branch, self._root, self._strict)
            if signature.others is not False and not signature.names and not self._strict:
                return None  # its keys may have any characters
            return tags.sequence("{", GAP, self._members(signature, member, ","), "}")
        return _any_literal(self._dialect) if not schemas.rules(branch) else None

    def _spells_out(self, branch: Schema, known: frozenset[str], level: int) -> bool:
        if level >= _MAX_LEVELS or branch.keys() & {"prefixItems", "patternProperties"}:
            return False
        if schemas.listed(branch) is not None or branch.keys() & {
            "$ref",
            "allOf",
            "anyOf",
            "oneOf",
        }:
            return False
        if not isinstance(branch.get("items", {}), dict):
            return False
        return not self._strict or schemas.rules(branch) <= known

    def _items(self, branch: Schema, item: Format, separator: str) -> Format:
        least, most = schemas.count(branch, "minItems") or 0, schemas.count(branch, "maxItems")
        if max(least, most or 0) > _MAX_COUNTED_ITEMS or (most is not None and most < least):
            if self._strict:
                raise Unenforceable(f"a minItems or maxItems over {_MAX_COUNTED_ITEMS}")
            least, most = min(least, 1), None
        if most == 0:
            return tags.sequence()
        self._copier.count(json.dumps(item) * (most or least))
        rest = tags.separated(item, separator)
        if most is not None:
            more = tags.optional(tags.sequence(separator, item))
            rest = tags.sequence(item, *[more] * (most - max(least, 1)))
        some = tags.sequence(*[tags.sequence(item, separator)] * (least - 1), rest)
        return some if least else tags.optional(some)

    def _string(self, branch: Schema) -> Format | None:
        if quote := self._dialect.quote:
            text = self._text(branch, quote, ("", ""))
            is_held = can_be_bare(branch) or schemas.listed(branch) or not self._strict
            return tags.sequence(quote, text) if text and is_held else None
        if (listed := schemas.listed(branch)) is not None:
            if self._strict and not can_be_bare(branch):
                return None
            return tags.either(*(spelling for text in listed for spelling in _spellings(text)))
        if schemas.rules(branch) <= {"type"}:
            return tags.regex(_QUOTED)
        if self._strict:
            return None
        # Between single quotes, the rules are held only for text that needs no escape.
        texts = [tags.bare_text(branch, "'", strict=False, also=r"^[^\\]*$")]
        texts += [] if self._is_exact else [tags.regex(r"[^'\\]*(\\[^\n][^'\\]*)+")]
        return tags.either(self._json(branch), *(tags.sequence("'", text, "'") for text in texts))

    def _key(self, key: str | Format) -> Format:
        if self._dialect.bare_keys:
            if isinstance(key, str) and not self._dialect.is_bare_key(key):
                raise Unenforceable(f"the parameter name {key[:100]!r}")
            return tags.sequence(key)
        if quote := self._dialect.quote:
            return tags.sequence(quote, key, quote)
        if isinstance(key, str):
            return tags.either(*_spellings(key))
        return tags.either(*(tags.sequence(quote, key, quote) for quote in "\"'"))


def _padded(value: Format, closer: str, padding: tuple[str, str]) -> Format:
    before, after = (tags.optional(side) if side else "" for side in padding)
    return tags.sequence(before, value, after, closer)


def _spellings(text: str) -> list[str]:
    return list(dict.fromkeys((json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))))


def _any_literal(dialect: Dialect) -> Format:
    if dialect.quote:
        quote = json.dumps(dialect.quote, ensure_ascii=False)
        string = f"{quote} {_gbnf_without(dialect.quote)} {quote}"
    else:
        string = r'''"\"" ([^"\\] | "\\" [^\n])* "\"" | "'" ([^'\\] | "\\" [^\n])* "'"'''
    key = r"""[^ \t\r\n:,{}<"'] [^\n:,{}<]* | string""" if dialect.bare_keys else "string"
    return tags.grammar(
        'root ::= string | scalar | "[" gap (root gap ("," gap root gap)*)? "]"'
        ' | "{" gap (member ("," gap member)*)? "}"\n'
        'member ::= key gap ":" gap root gap\n'
        f"key ::= {key}\nstring ::= {string}\ngap ::= {SPACE}\n"
        'scalar ::= "true" | "false" | "null" | "True" | "False" | "None"'
        ' | "-"? ("0" | [1-9] [0-9]{0,99}) ("." [0-9]{1,99})? ([eE] [+-]? [0-9]{1,2})?'
    )


def _gbnf_without(marker: str) -> str:
    """Any text that lacks the marker, whose first character is nowhere else in it."""
    first, *rest = (f"\\u{ord(character):04x}" for character in marker)
    after = ""  # what may follow as much of the marker as has been written
    for character in reversed(rest):
        further = f' | "{character}" {after}' if after else ""
        after = f"([^{first}{character}] [^{first}]*{further})?"
    return f'[^{first}]* ("{first}" {after})*' if after else f"[^{first}]*"
