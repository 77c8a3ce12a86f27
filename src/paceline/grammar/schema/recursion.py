"""Removes definitions that no finite value fits, such as a node that requires a next node.

A grammar would let a model begin such a value, and then never let it end.
"""

import re
from collections.abc import Iterator
from typing import Any

from paceline.grammar.errors import GrammarError
from paceline.grammar.schema.keywords import (
    HOLD_LIST,
    HOLD_MAP,
    HOLD_ONE,
    REF_PREFIX,
    TYPES,
    Schema,
    types_of,
    walk,
)


def remove_endless(root: dict[str, Any]) -> None:
    """Changes a normal schema: whatever refers to an endless definition becomes `false`."""
    definitions = root.get("$defs", {})
    # Every definition is taken for endless until it is shown to end without the others.
    endless = {REF_PREFIX + name for name in definitions}
    num_before = None
    while len(endless) != num_before:
        num_before = len(endless)
        for name in reversed(definitions):
            if REF_PREFIX + name in endless and _can_end([definitions[name]], endless):
                endless.remove(REF_PREFIX + name)
    if not endless:
        return
    if not _can_end([root], endless):
        raise GrammarError(
            "No value fits the JSON schema: a $ref that it requires has no value, or requires "
            "itself without end. Make the recursive property optional, or let it be null."
        )

    def pruned(schema: Schema) -> Schema:
        return False if isinstance(schema, dict) and schema.get("$ref") in endless else schema

    for reference in endless:
        del definitions[reference.removeprefix(REF_PREFIX)]
    for schema in walk(root):
        for keyword, value in schema.items():
            if keyword in HOLD_ONE:
                schema[keyword] = pruned(value)
            elif keyword in HOLD_LIST:
                schema[keyword] = [*map(pruned, value)]
            elif keyword in HOLD_MAP:
                schema[keyword] = {name: pruned(inner) for name, inner in value.items()}


def _can_end(schemas: list[Schema], endless: set[str]) -> bool:
    """False only if it is certain that no finite value fits all of these schemas."""
    facts, pending = [], list(schemas)
    while pending:
        schema = pending.pop()
        if schema is False or (schema is not True and schema.get("$ref") in endless):
            return False
        if schema is not True:
            facts.append(schema)
            pending += schema.get("allOf", ())
    types = TYPES.intersection(*map(types_of, facts))
    if not any(all(_can_end(part, endless) for part in _parts(kind, facts)) for kind in types):
        return False
    plain = [{k: v for k, v in fact.items() if k not in ("allOf", "anyOf")} for fact in facts]
    choices = (fact["anyOf"] for fact in facts if "anyOf" in fact)
    return all(any(_can_end([*plain, way], endless) for way in ways) for ways in choices)


def _parts(kind: str, facts: list[dict[str, Any]]) -> Iterator[list[Schema]]:
    """For each item or property that a value of this type must have, the schemas that it fits."""
    if kind == "array":
        lists = [[*fact.get("prefixItems", ()), fact.get("items", True)] for fact in facts]
        count = max((fact.get("minItems", 0) for fact in facts), default=0)
        for index in range(min(count, max(map(len, lists), default=0))):
            yield [items[min(index, len(items) - 1)] for items in lists]
    elif kind == "object":
        for name in {name for fact in facts for name in fact.get("required", ())}:
            yield [schema for fact in facts for schema in _property(fact, name)]


def _property(fact: dict[str, Any], name: str) -> list[Schema]:
    patterns = fact.get("patternProperties", {})
    try:
        found = [patterns[pattern] for pattern in patterns if re.search(pattern, name, re.ASCII)]
    except (re.error, ValueError, OverflowError):  # a backend may still know its syntax
        found = [True]
    if name in fact.get("properties", ()):
        found.append(fact["properties"][name])
    return found or [fact.get("additionalProperties", True)]
