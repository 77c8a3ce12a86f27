"""Schemas for lm-format-enforcer: for its own JSON parser, or as a regex where that falls short."""

import json
from typing import Any

from paceline.grammar.backends.regexes import needs_escape
from paceline.grammar.regular import automata
from paceline.grammar.regular.patterns import parse_parts
from paceline.grammar.schema.values import (
    Array,
    Case,
    Constant,
    Number,
    Object,
    Text,
    Value,
    reachable,
)

_LITERAL_TYPES = {"true": "boolean", "null": "null"}


class _Lacking(Exception):
    """The library's parser would skip something, or get it wrong."""


def library_schema(root: Value) -> dict[str, Any] | None:
    """None unless the library's JSON parser enforces all of it."""
    values = [value for value in reachable(root) if value.cases]
    names = {value: f"d{number}" for number, value in enumerate(values)}

    def reference(value: Value) -> dict[str, Any]:
        if any(isinstance(case, Array | Object) for case in value.cases):
            return {"$ref": f"#/$defs/{names[value]}"}
        return options(value)

    def options(value: Value) -> dict[str, Any]:
        found = [single(case) for case in value.cases if not isinstance(case, Constant)]
        found += _constants([case for case in value.cases if isinstance(case, Constant)])
        return found[0] if len(found) == 1 else {"anyOf": found}

    def single(case: Case) -> dict[str, Any]:
        match case:
            case Number(is_integer, None, None, None):
                return {"type": "integer" if is_integer else "number"}
            case Text((), (), least, most) if most != 0:
                return {"type": "string"} | _limits("Length", least, most)
            case Array([], rest, least, most, False) if most != 0:
                return {"type": "array", "items": reference(rest)} | _limits("Items", least, most)
            case Object(named, required, others, 0, None) if named or not others:
                _check_names(list(named))
                properties = {name: reference(value) for name, value in named.items()}
                listed = [name for name in named if name in required]
                return {"type": "object", "properties": properties, "required": listed}
            case Object(_, _, [(key, value)], 0, None) if key == Text():
                return {"type": "object", "additionalProperties": reference(value)}
        raise _Lacking

    try:
        return options(root) | {"$defs": {names[value]: options(value) for value in values}}
    except _Lacking:
        return None


def _limits(noun: str, least: int, most: int | None) -> dict[str, int]:
    return {f"{end}{noun}": count for end, count in (("min", least), ("max", most)) if count}


def _check_names(names: list[str]) -> None:
    if any(not name[:1].strip() or needs_escape(name) for name in names):
        raise _Lacking


def _constants(constants: list[Constant]) -> list[dict[str, Any]]:
    texts = {constant.text for constant in constants}
    values = [json.loads(constant.text) for constant in constants]
    strings = [value for value in values if isinstance(value, str)]
    integers = [value for value in values if type(value) is int]
    _check_names(strings)
    if len(texts & {"true", "false"}) == 1 or any(isinstance(value, float) for value in values):
        raise _Lacking
    found: list[dict[str, Any]] = [{"enum": listed} for listed in (strings, integers) if listed]
    return found + [{"type": kind} for text, kind in _LITERAL_TYPES.items() if text in texts]


class RegexParser:
    """The library's interface of a parser. Its own for a regex builds the whole automaton first."""

    config: Any = None

    def __init__(
        self, state: automata.State, known: dict[Any, "RegexParser"], alphabet: str
    ) -> None:
        self._state, self._known, self._alphabet = state, known, alphabet
        self._next: dict[str, RegexParser] = {}
        members = automata.next_chars(state)
        self._allowed = frozenset(c for c in alphabet if ord(c) in members)

    @classmethod
    def of(cls, parts: list[str], alphabet: str) -> "RegexParser":
        return cls(automata.start_of(parse_parts(parts)), {}, alphabet)

    def add_character(self, character: str) -> "RegexParser":
        if character not in self._next:
            state = automata.after(self._state, ord(character))
            if state not in self._known:
                self._known[state] = RegexParser(state, self._known, self._alphabet)
            self._next[character] = self._known[state]
        return self._next[character]

    def get_allowed_characters(self) -> frozenset[str]:
        return self._allowed

    def can_end(self) -> bool:
        return automata.can_end(self._state)

    def shortcut_key(self) -> None:
        return None

    def cache_key(self) -> "RegexParser":
        return self
