"""For backends that read one keyword of a schema and skip those beside it.

In a simple schema each object is a lone `$ref`, `anyOf` or `enum`, or else one type with its own
keywords; `required` names only listed properties; and `true` is written `{}`.
"""

from typing import Any

from paceline.grammar.schema.disjoint import are_disjoint
from paceline.grammar.schema.keywords import BY_TYPE, TYPES, Schema, type_of, types_of

_LONE = ("$ref", "anyOf", "enum")


def simplify(schema: dict[str, Any], definitions: dict[str, Schema]) -> str | None:
    """Changes one object of a normal schema, or names what keeps it from being simple."""
    if "const" in schema and "enum" not in schema:
        schema["enum"] = [schema.pop("const")]
    if "allOf" in schema and len(schema["allOf"]) == 1 and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("allOf")
    if lone := next((keyword for keyword in _LONE if keyword in schema), None):
        _drop_type(schema, definitions)
        if beside := [keyword for keyword in schema if keyword not in (lone, "$defs")]:
            return f"{beside[0]} beside {lone}"
        if schema.get("enum") == []:
            return "an enum with no value of its type"
    elif schema.keys() - {"$defs"}:
        _split_types(schema)
    return _spell_out_booleans(schema)


def spell_out_anything(schema: dict[str, Any]) -> None:
    """`{}` as a choice among the types."""
    if not schema.keys() - {"$defs"}:
        schema["anyOf"] = [{"type": kind} for kind in sorted(TYPES - {"integer"})]


def _drop_type(schema: dict[str, Any], definitions: dict[str, Schema]) -> None:
    """Where the lone keyword says as much."""
    types = types_of(schema)
    rest = {keyword: value for keyword, value in schema.items() if keyword != "type"}
    if "enum" in schema:
        schema["enum"] = [value for value in schema["enum"] if type_of(value) in types]
    if "enum" in schema or are_disjoint((rest, {"type": sorted(TYPES - types)}), definitions):
        schema.pop("type", None)


def _split_types(schema: dict[str, Any]) -> None:
    """With no `type`, the output keeps to the types that the other keywords speak of."""
    named = schema.get("type") or [kind for kind, own in BY_TYPE.items() if own & schema.keys()]
    kinds = [named] if isinstance(named, str) else named
    if len(kinds) == 1:
        schema["type"] = kinds[0]
    elif kinds:
        schema["anyOf"] = [
            {"type": kind} | {key: schema[key] for key in schema if key in _keywords_of(kind)}
            for kind in kinds
        ]
        for key in {"type"}.union(*BY_TYPE.values()):
            schema.pop(key, None)


def _keywords_of(kind: str) -> frozenset[str]:
    return BY_TYPE.get("number" if kind == "integer" else kind, frozenset())


def _spell_out_booleans(schema: dict[str, Any]) -> str | None:
    if schema.get("type") == "object":
        properties = dict(schema.get("properties", {}))
        for name in schema.get("required", ()):
            properties.setdefault(name, schema.get("additionalProperties", True))
            if properties[name] is False:
                return "a required property that is not allowed"
        if any(value is False for value in properties.values()):
            schema["additionalProperties"] = False
        if properties:
            schema["properties"] = {k: _object(v) for k, v in properties.items() if v is not False}
    if schema.get("items") is True:
        schema["items"] = {}
    if "$defs" in schema:
        schema["$defs"].update({name: _object(value) for name, value in schema["$defs"].items()})
    for keyword in schema.keys() & {"anyOf", "prefixItems"}:
        schema[keyword] = [_object(value) for value in schema[keyword]]
    held = [*schema.get("anyOf", ()), *schema.get("prefixItems", ())]
    held += schema.get("$defs", {}).values()
    return "the schema false" if any(value is False for value in held) else None


def _object(schema: Schema) -> Schema:
    return {} if schema is True else schema
