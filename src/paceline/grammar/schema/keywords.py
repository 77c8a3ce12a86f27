"""The keywords that constrain a value. Any other is an annotation, as the standard says."""

from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any] | bool
Facts: TypeAlias = list[dict[str, Any]]  # schemas that one value must fit, all of them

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
# From drafts that are not read, or with a meaning that depends on the path to them.
UNREAD = frozenset({"$dynamicRef", "$recursiveRef", "extends", "disallow", "divisibleBy"})
# Those whose schemas describe the same value as the schema that holds them.
IN_PLACE = frozenset({"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"})
KEYWORDS = (HOLD_ONE | HOLD_LIST | HOLD_MAP | COUNTS | NUMBERS).union(
    {"type", "enum", "const", "required", "pattern", "format", "uniqueItems", "dependentRequired"},
    {"$ref", *UNREAD},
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
