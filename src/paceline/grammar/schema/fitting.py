"""Whether a given value fits a normal schema: for the values of an `enum`, and for keys."""

import operator
import re
from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any

from paceline.grammar.regular.automata import finds
from paceline.grammar.regular.patterns import parse
from paceline.grammar.schema.formats import WIDE_FORMAT_PATTERNS
from paceline.grammar.schema.keywords import (
    BY_TYPE,
    UNREAD,
    Schema,
    target_of,
    type_of,
    types_of,
)
from paceline.grammar.schema.values import cannot_enforce

_COMPARISONS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_TYPE_OF_KEYWORD = {keyword: kind for kind, own in BY_TYPE.items() for keyword in own}


def exactly(number: float) -> Fraction:
    """0.1 is a tenth, and not the float nearest to it."""
    return Fraction(number) if number % 1 == 0 else Fraction(repr(number))


def identity(value: Any) -> Hashable:
    """The same for values that JSON holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, identity(inner)) for name, inner in value.items())
    return (list, *map(identity, value)) if isinstance(value, list) else (type_of(value), value)


def schemas_of_property(schema: dict[str, Any], name: str) -> list[Schema]:
    patterns = schema.get("patternProperties", {})
    found = [patterns[pattern] for pattern in patterns if finds(parse(pattern), name)]
    if name in schema.get("properties", ()):
        found.insert(0, schema["properties"][name])
    return found or [schema.get("additionalProperties", True)]


def schema_of_item(schema: dict[str, Any], index: int) -> Schema:
    prefix: list[Schema] = schema.get("prefixItems", [])
    return prefix[index] if index < len(prefix) else schema.get("items", True)


class Fitting:
    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._enums: dict[int, set[Hashable]] = {}  # by the list's id
        self._following: set[tuple[str, int]] = set()

    def fits(self, value: Any, schema: Schema, skipped: frozenset[str] = frozenset()) -> bool:
        if isinstance(schema, bool):
            return schema
        kind = "number" if type_of(value) == "integer" else type_of(value)
        return all(
            self._meets(value, keyword, schema)
            for keyword in schema
            if keyword not in skipped and _TYPE_OF_KEYWORD.get(keyword, kind) == kind
        )

    def _meets(self, value: Any, keyword: str, schema: dict[str, Any]) -> bool:
        entry = schema[keyword]
        match keyword:
            case "type":
                return type_of(value) in types_of(schema)
            case "const":
                return identity(value) == identity(entry)
            case "enum":
                if id(entry) not in self._enums:
                    self._enums[id(entry)] = set(map(identity, entry))
                return identity(value) in self._enums[id(entry)]
            case "minLength" | "minItems" | "minProperties":
                return bool(len(value) >= entry)
            case "maxLength" | "maxItems" | "maxProperties":
                return bool(len(value) <= entry)
            case "multipleOf":
                return exactly(value) % exactly(entry) == 0
            case "pattern":
                # A listed value was meant to fit, so the wide reading will do.
                return finds(parse(entry, True), value)
            case "format":
                return bool(re.fullmatch(WIDE_FORMAT_PATTERNS.get(entry, "(?s).*"), value))
            case "uniqueItems":
                return len(set(map(identity, value))) == len(value)
            case "contains":
                count = sum(self.fits(item, entry) for item in value)
                return bool(
                    schema.get("minContains", 1) <= count <= schema.get("maxContains", count)
                )
            case "required":
                return all(name in value for name in entry)
            case "dependentRequired":
                return all({*entry[name]} <= value.keys() for name in entry if name in value)
            case "anyOf":
                return any(self.fits(value, branch) for branch in entry)
            case "oneOf":
                return sum(self.fits(value, branch) for branch in entry) == 1
            case "not":
                return not self.fits(value, entry)
            case "$ref":
                return self._fits_target(value, schema)
            case _ if keyword in _COMPARISONS:
                return bool(_COMPARISONS[keyword](value, entry))
            case _ if keyword in UNREAD or keyword.startswith("unevaluated"):
                raise cannot_enforce(keyword)
        return all(self.fits(*pair) for pair in self._parts(value, keyword, schema))

    def _parts(
        self, value: Any, keyword: str, schema: dict[str, Any]
    ) -> Iterator[tuple[Any, Schema]]:
        """For a keyword that only passes the value, or parts of it, on to other schemas."""
        entry = schema[keyword]
        match keyword:
            case "allOf":
                yield from ((value, part) for part in entry)
            case "if":
                yield value, schema.get("then" if self.fits(value, entry) else "else", True)
            case "dependentSchemas":
                yield from ((value, entry[name]) for name in entry if name in value)
            case "propertyNames":
                yield from ((name, entry) for name in value)
            case "items" | "prefixItems":
                yield from ((item, schema_of_item(schema, i)) for i, item in enumerate(value))
            case "properties" | "patternProperties" | "additionalProperties":
                for name, inner in value.items():
                    yield from ((inner, part) for part in schemas_of_property(schema, name))

    def _fits_target(self, value: Any, schema: dict[str, Any]) -> bool:
        """Nothing fits a circle of references."""
        if (step := (schema["$ref"], id(value))) in self._following:
            return False
        self._following.add(step)
        try:
            return self.fits(value, target_of(schema, self._definitions))
        finally:
            self._following.remove(step)
