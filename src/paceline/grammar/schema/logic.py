"""Writes `oneOf`, `not`, `if` and dependencies with `anyOf` and `allOf`, where that is exact."""

from itertools import combinations
from typing import Any

from paceline.grammar.schema.disjoint import are_disjoint
from paceline.grammar.schema.keywords import TYPES, Schema, types_of

_MAX_NEGATED_BRANCHES = 8  # their combinations multiply


def remove_logic(schema: dict[str, Any], definitions: dict[str, Schema]) -> None:
    """Changes one object of a normal schema. What cannot be rewritten stays."""
    if "oneOf" in schema and (branches := _exclusive_branches(schema, definitions)):
        del schema["oneOf"]
        _require_any(schema, branches)
    if "not" in schema and (opposite := _negated(schema["not"])) is not None:
        del schema["not"]
        _require_any(schema, [opposite])
    if "if" in schema and (opposite := _negated(schema["if"])) is not None:
        met = {"allOf": [schema.pop("if"), schema.pop("then", True)]}
        _require_any(schema, [met, {"allOf": [opposite, schema.pop("else", True)]}])
    for name, others in schema.pop("dependentRequired", {}).items():
        _require_any(schema, [{"properties": {name: False}}, {"required": others}])
    for name, other in schema.pop("dependentSchemas", {}).items():
        _require_any(schema, [{"properties": {name: False}}, other])


def _require_any(schema: dict[str, Any], branches: list[Schema]) -> None:
    if "anyOf" in schema:
        schema["allOf"] = [*schema.get("allOf", ()), {"anyOf": branches}]
    else:
        schema["anyOf"] = branches


def _exclusive_branches(
    schema: dict[str, Any], definitions: dict[str, Schema]
) -> list[Schema] | None:
    """Each branch of the `oneOf`, less what it shares with the others."""
    branches: list[Schema] = schema["oneOf"]
    context = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
    parts = [[branch] for branch in branches]
    for i, j in combinations(range(len(branches)), 2):
        if not are_disjoint((context, branches[i], branches[j]), definitions):
            not_i, not_j = _negated(branches[i]), _negated(branches[j])
            if not_i is None or not_j is None or len(branches) > _MAX_NEGATED_BRANCHES:
                return None
            parts[i].append(not_j)
            parts[j].append(not_i)
    return [{"allOf": part} if len(part) > 1 else part[0] for part in parts]


def _negated(schema: Schema) -> Schema | None:
    """The schema of all other values, for a schema that only asks for a type or for properties."""
    if isinstance(schema, bool):
        return not schema
    types = types_of(schema)
    if schema.keys() - {"type", "required"} or ("integer" in types and "number" not in types):
        return None
    ways: list[Schema] = [
        {"type": "object", "properties": {name: False}} for name in schema.get("required", ())
    ]
    if other_types := sorted(TYPES - types):
        ways.append({"type": other_types})
    return {"anyOf": ways} if ways else False
