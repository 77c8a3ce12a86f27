"""Structural tags: both of their JSON forms, checked and reduced to a few kinds of node."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from paceline.checks import shown
from paceline.grammar.errors import GrammarError
from paceline.messages import grammar_form


@dataclass
class Literal:
    text: str


@dataclass
class Embedded:
    form: str  # json, regex, gbnf or lark
    source: Any
    # For JSON. Either lets keys come in any order, and strings have any escape.
    any_order: bool = False
    is_lenient: bool = False  # no valid value is masked, and what cannot be enforced is allowed
    plain_words: bool = False  # keys and listed strings have no needless escapes after all


@dataclass
class Sequence:
    parts: list["Node"]


@dataclass
class Either:
    options: list["Node"]


@dataclass
class Repeat:
    """Zero or more times."""

    body: "Node"


@dataclass
class FreeText:
    """Any text up to a trigger, which must then begin one of the tags."""

    excludes: list[str]
    triggers: list[str]
    tags: list["Tag"]
    repeats: bool = True  # whether free text goes on after a tag


@dataclass
class Tag:
    begin: str
    content: "Node"
    ends: list[str]


@dataclass
class Whitespace:
    """A bounded run, or none. Unlike a regex, it is never joined with the text that follows."""


@dataclass
class BareText:
    """A string of the schema, with no quotes or escapes."""

    schema: Any
    excluded: str  # text that it cannot hold
    is_lenient: bool


@dataclass
class Unordered:
    """Each part at most once, in any order, with any number of `others` among them."""

    parts: list["Node"]
    required: list[int]  # by index
    others: "Node | None"
    separator: "Node"


Node: TypeAlias = (
    Literal
    | Embedded
    | Sequence
    | Either
    | Repeat
    | FreeText
    | Tag
    | Whitespace
    | BareText
    | Unordered
)

_NOTHING = Literal("")
_REQUIRED = object()


def parse(document: Any) -> Node:
    fields = _Fields(document, "structural_tag")
    if fields.take("type", str, "structural_tag") != "structural_tag":
        raise GrammarError('The type of a structural tag must be "structural_tag".')
    fields.items("special_tokens", str, optional=True)  # to be named is all that they need
    if "format" in document:
        node = _format(fields.take("format", dict))
    else:
        tags = [_structure(entry) for entry in fields.items("structures", dict)]
        node = _triggered(FreeText([], fields.items("triggers", str), tags))
    fields.finish()
    return node


class _Fields:
    """Reads one object's keys, and refuses those that were not read."""

    def __init__(self, value: Any, name: str) -> None:
        if not isinstance(value, dict):
            raise GrammarError(f"A {name} must be a JSON object, but got {shown(value)}.")
        self._unread = {key: entry for key, entry in value.items() if entry is not None}
        self._name = name

    def take(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        value = self._unread.pop(key, default)
        if value is _REQUIRED:
            raise GrammarError(f"In the structural tag, {self._name} needs the key {key!r}.")
        if not isinstance(value, kind):
            raise self._wrong(key, value)
        return value

    def items(self, key: str, kind: type, optional: bool = False) -> list[Any]:
        values: list[Any] = self.take(key, list, [] if optional else _REQUIRED)
        if not (values or optional) or not all(isinstance(v, kind) and v != "" for v in values):
            raise self._wrong(key, values)
        return values

    def finish(self) -> None:
        for key, value in self._unread.items():
            if value is not False and value != []:
                raise GrammarError(
                    f"In the structural tag, {self._name} has the key {shown(key)}, "
                    "which is not supported. Leave it out."
                )

    def _wrong(self, key: str, value: Any) -> GrammarError:
        return GrammarError(
            f"In the structural tag, the {key} of {self._name} cannot be {shown(value)}."
        )


def _structure(value: Any) -> Tag:
    fields = _Fields(value, "a structure")
    content = Embedded("json", fields.take("schema", dict | bool))
    tag = Tag(fields.take("begin", str), content, [fields.take("end", str)])
    fields.finish()
    return tag


def _format(value: dict[str, Any], default_type: Any = _REQUIRED) -> Node:
    kind = _Fields(value, "a format").take("type", str, default_type)
    if kind not in _READERS:
        raise GrammarError(
            f"The structural tag has a format of type {shown(kind)}, which is not supported. "
            f"Use: {', '.join(_READERS)}."
        )
    fields = _Fields(value | {"type": None}, kind)
    node = _READERS[kind](fields)
    fields.finish()
    return node


def read_json_schema(value: dict[str, Any]) -> Embedded:
    return _json_schema(_Fields(value, "json_schema"))


def _json_schema(fields: _Fields) -> Embedded:
    if (style := fields.take("style", str, "json")) != "json":
        raise GrammarError(f"The json_schema style {shown(style)} is not supported. Use 'json'.")
    manner = (fields.take(key, bool, False) for key in ("any_order", "lenient", "plain_words"))
    return Embedded("json", fields.take("json_schema", dict | bool), *manner)


def read_bare_text(value: dict[str, Any]) -> BareText:
    return _bare_text(_Fields(value, "bare_text"))


def _bare_text(fields: _Fields) -> BareText:
    if not (excluded := fields.take("excludes", str)):
        raise GrammarError("In the structural tag, the excludes of bare_text cannot be empty.")
    return BareText(fields.take("json_schema", dict), excluded, fields.take("lenient", bool, False))


def _unordered(fields: _Fields) -> Node:
    parts = [_format(entry) for entry in fields.items("parts", dict, optional=True)]
    required = sorted(set(fields.items("required", int, optional=True)))
    others, separator = (fields.take(key, dict, {}) for key in ("others", "separator"))
    fields.take("exact", bool, False)  # for a backend that cannot track the parts
    if not (parts or others) or not all(0 <= index < len(parts) for index in required):
        raise GrammarError("In the structural tag, unordered needs parts for all that it requires.")
    between = _format(separator) if separator else _NOTHING
    return Unordered(parts, required, _format(others) if others else None, between)


def _grammar(fields: _Fields) -> Node:
    source = fields.take("grammar", str)
    fields.take("syntax", str, "")  # the text itself shows which
    return Embedded(grammar_form(source), source)


def _tag(fields: _Fields) -> Node:
    ends = fields.take("end", str | list)
    ends = [ends] if isinstance(ends, str) else ends
    if not ends or not all(isinstance(end, str) for end in ends):
        raise GrammarError("The end of a tag must be a string, or a list of strings.")
    return Tag(fields.take("begin", str), _content(fields), ends)


def _tags(fields: _Fields) -> list[Tag]:
    nodes = [_format(entry, "tag") for entry in fields.items("tags", dict)]
    tags = [node for node in nodes if isinstance(node, Tag)]
    if len(tags) < len(nodes):
        raise GrammarError("In the structural tag, each of tags must be of type 'tag'.")
    return tags


def _triggered(text: FreeText) -> FreeText:
    for tag in text.tags:
        if sum(map(tag.begin.startswith, text.triggers)) != 1:
            raise GrammarError(
                f"The tag that begins {shown(tag.begin)} must start with exactly one trigger."
            )
    for trigger in text.triggers:
        if not any(tag.begin.startswith(trigger) for tag in text.tags):
            raise GrammarError(f"No tag begins with the trigger {shown(trigger)}. Remove it.")
    return text


def _triggered_tags(fields: _Fields) -> Node:
    tags, repeats = _tags(fields), not fields.take("stop_after_first", bool, False)
    excludes = fields.items("excludes", str, optional=True)
    text = _triggered(FreeText(excludes, fields.items("triggers", str), tags, repeats))
    if not fields.take("at_least_one", bool, False):
        return text
    return Sequence([Either([*tags]), text if repeats else _NOTHING])


def _tags_with_separator(fields: _Fields) -> Node:
    one, separator = Either([*_tags(fields)]), Literal(fields.take("separator", str))
    more = Repeat(Sequence([separator, one]))
    some = one if fields.take("stop_after_first", bool, False) else Sequence([one, more])
    return some if fields.take("at_least_one", bool, False) else Either([some, _NOTHING])


def _content(fields: _Fields) -> Node:
    return _format(fields.take("content", dict))


def _elements(fields: _Fields) -> list[Node]:
    return [_format(entry) for entry in fields.items("elements", dict)]


def _plus(fields: _Fields) -> Node:
    body, separator = _content(fields), Literal(fields.take("separator", str, ""))
    return Sequence([body, Repeat(Sequence([separator, body]))])


_READERS: dict[str, Callable[[_Fields], Node]] = {
    "any_text": lambda fields: FreeText(fields.items("excludes", str, optional=True), [], []),
    "bare_text": _bare_text,
    "const_string": lambda fields: Literal(fields.take("value", str)),
    "grammar": _grammar,
    "json_schema": _json_schema,
    "optional": lambda fields: Either([_content(fields), _NOTHING]),
    "or": lambda fields: Either(_elements(fields)),
    "plus": _plus,
    "regex": lambda fields: Embedded("regex", fields.take("pattern", str)),
    "sequence": lambda fields: Sequence(_elements(fields)),
    "star": lambda fields: Repeat(_content(fields)),
    "tag": _tag,
    "tags_with_separator": _tags_with_separator,
    "triggered_tags": _triggered_tags,
    "unordered": _unordered,
    "whitespace": lambda fields: Whitespace(),
}
