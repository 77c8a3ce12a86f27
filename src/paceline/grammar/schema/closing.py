"""`disable_additional_properties`: an object that names its properties gets no others."""

from collections.abc import Iterator
from typing import Any

from paceline.grammar.schema.keywords import Schema, target_of, walk

_NAMING = {"properties", "patternProperties", "required"}
_BRANCHING = ("allOf", "anyOf", "oneOf")


def close_objects(root: dict[str, Any]) -> None:
    """Schemas that describe one object together are closed once, over all of their names."""
    definitions, schemas = root.get("$defs", {}), list(walk(root))
    inner = {
        id(part)
        for schema in schemas
        if _is_composed(schema)
        for part in _parts(schema, definitions, set())
        if part is not schema
    }
    for schema in schemas:
        if id(schema) in inner:
            continue
        names_an_inner = "$ref" in schema and id(target_of(schema, definitions)) in inner
        is_composed = _is_composed(schema) or names_an_inner
        parts = list(_parts(schema, definitions, set())) if is_composed else [schema]
        is_named = any(part.keys() & {"properties", "patternProperties"} for part in parts)
        if is_named and not any("additionalProperties" in part for part in parts):
            for part in parts:
                for name in [*part.get("properties", ()), *part.get("required", ())]:
                    schema.setdefault("properties", {}).setdefault(name, True)
                for pattern in list(part.get("patternProperties", ())):
                    schema.setdefault("patternProperties", {}).setdefault(pattern, True)
            schema["additionalProperties"] = False


def _is_composed(schema: dict[str, Any]) -> bool:
    num_sources = sum(key in schema for key in ("$ref", *_BRANCHING))
    return "allOf" in schema or num_sources + bool(schema.keys() & _NAMING) > 1


def _parts(
    schema: Schema, definitions: dict[str, Schema], seen: set[int]
) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict) and id(schema) not in seen:
        seen.add(id(schema))
        yield schema
        others = [branch for key in _BRANCHING for branch in schema.get(key, ())]
        for other in others + ([target_of(schema, definitions)] if "$ref" in schema else []):
            yield from _parts(other, definitions, seen)
