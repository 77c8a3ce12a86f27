"""Proves that no value fits two schemas. False means only that no proof was found."""

import math
import re
from collections.abc import Iterable
from typing import Any

from paceline.grammar.schema.keywords import TYPES, Facts, Schema, target_of, type_of, types_of

_MAX_DEPTH = 6
_MAX_STEPS = 2000
# The fixed text that an anchored pattern begins with, short of a character that may repeat.
_PREFIX = re.compile(r"\^((?:(?:[\w/:@#-]|\\[^\w<>])(?![*?{]))*)")


def are_disjoint(schemas: Iterable[Schema], definitions: dict[str, Schema]) -> bool:
    """Whether no value fits all of these normal schemas at once."""
    return _Prover(definitions).is_empty(list(schemas), _MAX_DEPTH)


class _Prover:
    def __init__(self, definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._steps_left = _MAX_STEPS

    def is_empty(self, schemas: list[Schema], depth: int) -> bool:
        self._steps_left -= 1
        facts = self._flattened(schemas)
        if facts is None:
            return True
        if depth == 0 or self._steps_left < 0:
            return False
        if all(self._rules_out(kind, facts, depth) for kind in _possible_types(facts)):
            return True
        plain: list[Schema] = [_without_combinators(fact) for fact in facts]
        choices = [fact[key] for fact in facts for key in ("anyOf", "oneOf") if key in fact]
        for index, branches in enumerate(choices):
            later: list[Schema] = [{"anyOf": other} for other in choices[index + 1 :]]
            if all(self.is_empty([*plain, *later, branch], depth - 1) for branch in branches):
                return True
        return False

    def _flattened(self, schemas: list[Schema]) -> Facts | None:
        """With what `$ref` and `allOf` bring in. None if any is the schema `false`."""
        facts: dict[int, dict[str, Any]] = {}
        pending = list(schemas)
        while pending:
            schema = pending.pop()
            if schema is False:
                return None
            if schema is not True and id(schema) not in facts:
                facts[id(schema)] = schema
                pending += schema.get("allOf", ())
                if "$ref" in schema:
                    pending.append(target_of(schema, self._definitions))
        return list(facts.values())

    def _rules_out(self, kind: str, facts: Facts, depth: int) -> bool:
        if kind in ("integer", "number"):
            return _numbers_clash(facts)
        if kind == "string":
            return _counts_clash(facts, "minLength", "maxLength") or _prefixes_clash(facts)
        if kind == "array":
            return _counts_clash(facts, "minItems", "maxItems")
        if kind == "object":
            required = {name: None for fact in facts for name in fact.get("required", ())}
            return any(self.is_empty(_property(facts, name), depth - 1) for name in required)
        return False


def _without_combinators(fact: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in fact.items() if k not in ("anyOf", "oneOf", "allOf", "$ref")}


def _possible_types(facts: Facts) -> frozenset[str]:
    types = TYPES.intersection(*map(types_of, facts))
    lists = [fact["enum"] for fact in facts if "enum" in fact]
    lists += [[fact["const"]] for fact in facts if "const" in fact]
    if not lists:
        return types
    # To Python True equals 1, which can only hide a proof.
    return types & {type_of(v) for v in lists[0] if all(v in other for other in lists[1:])}


def _property(facts: Facts, name: str) -> list[Schema]:
    """Schemas that the property must fit. What a pattern might add is left out."""
    return [
        fact.get("properties", {}).get(
            name, True if "patternProperties" in fact else fact.get("additionalProperties", True)
        )
        for fact in facts
    ]


def _numbers_clash(facts: Facts) -> bool:
    def bounds(keyword: str, nudge: int) -> list[tuple[float, int]]:
        return [(fact[keyword], nudge) for fact in facts if keyword in fact]

    low = max(bounds("minimum", 0) + bounds("exclusiveMinimum", 1), default=(-math.inf, 0))
    high = min(bounds("maximum", 0) + bounds("exclusiveMaximum", -1), default=(math.inf, 0))
    return low > high


def _counts_clash(facts: Facts, least: str, most: str) -> bool:
    return any(a.get(least, 0) > b.get(most, math.inf) for a in facts for b in facts)


def _prefixes_clash(facts: Facts) -> bool:
    patterns = [fact["pattern"] for fact in facts if "|" not in fact.get("pattern", "|")]
    found = filter(None, map(_PREFIX.match, patterns))
    prefixes = [re.sub(r"\\(.)", r"\1", match[1]) for match in found]
    return any(not (a.startswith(b) or b.startswith(a)) for a in prefixes for b in prefixes)
