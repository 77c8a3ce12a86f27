"""The keywords that constrain a value. Any other is an annotation, as the standard says."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any] | bool

REF_PREFIX = "#/$defs/"
TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})

# Those that hold a schema, a list of schemas, and an object of schemas.
HOLD_ONE = frozenset(
    {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
HOLD_LIST = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
HOLD_MAP = frozenset({"properties", "patternProperties", "dependentSchemas"})

COUNTS = frozenset(
    {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
    | {"minContains", "maxContains"}
)
NUMBERS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})
KEYWORDS = (HOLD_ONE | HOLD_LIST | HOLD_MAP | COUNTS | NUMBERS).union(
    {"type", "enum", "const", "required", "pattern", "format", "uniqueItems", "dependentRequired"},
    {"$ref", "$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"},
)

# The keywords that say nothing about a value of another type.
BY_TYPE = {
    "string": frozenset({"minLength", "maxLength", "pattern", "format"}),
    "number": NUMBERS,
    "array": frozenset(
        {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "unevaluatedItems"}
        | {"contains", "minContains", "maxContains"}
    ),
    "object": frozenset(
        {"properties", "patternProperties", "additionalProperties", "required", "propertyNames"}
        | {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}
        | {"unevaluatedProperties"}
    ),
}

BASIC_KEYWORDS = frozenset(
    {"type", "enum", "const", "$ref", "anyOf", "properties", "required", "additionalProperties"}
    | {"items", "prefixItems", "minItems", "maxItems", "minLength", "maxLength", "pattern"}
    | {"format"}
)
BOUNDS = NUMBERS - {"multipleOf"}

# These are enforced, or refused by a backend that cannot. Any other format is an annotation.
FORMATS = frozenset(
    {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)


def fits_int64(number: float) -> bool:
    return -(2**63) <= number < 2**63


@dataclass(frozen=True)
class Rules:
    """What one backend enforces."""

    backend: str
    keywords: frozenset[str]
    formats: frozenset[str]
    needs_simple: bool = False  # see simple.py
    keeps_integer: Callable[[int], bool] = fits_int64  # whether one in an enum is written exactly
    # Changes one object of a schema to suit the library, or names what it would get wrong.
    adapt: Callable[[dict[str, Any]], str | None] = lambda schema: None


def children(schema: dict[str, Any]) -> Iterator[Schema]:
    for keyword, value in schema.items():
        if keyword in HOLD_ONE:
            yield value
        elif keyword in HOLD_LIST:
            yield from value
        elif keyword in HOLD_MAP or keyword == "$defs":
            yield from value.values()


def walk(schema: Schema) -> Iterator[dict[str, Any]]:
    """A normal schema's objects, each before those inside it. The caller may change each."""
    if isinstance(schema, dict):
        yield schema
        for child in list(children(schema)):
            yield from walk(child)


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def types_of(schema: dict[str, Any]) -> frozenset[str]:
    """What `type` allows. Where "number" is in the set, "integer" is too."""
    named = schema.get("type", TYPES)
    types = frozenset([named] if isinstance(named, str) else named)
    return types | {"integer"} if "number" in types else types


def target_of(schema: dict[str, Any], definitions: dict[str, Schema]) -> Schema:
    """What a normal schema's `$ref` names."""
    return definitions[schema["$ref"].removeprefix(REF_PREFIX)]
