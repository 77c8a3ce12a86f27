"""The cases of an object: which keys it may have, and how many."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import Any, TypeVar

from paceline.grammar.schema.fitting import schemas_of_property
from paceline.grammar.schema.keywords import IN_PLACE, Facts, Schema
from paceline.grammar.schema.logic import Logic
from paceline.grammar.schema.values import Object, Reading, Text, Value, cannot_enforce

_MAX_COUNT = 2**24  # no reply is so long, and the libraries count in 32 bits
_MAX_SELECTIONS = 256

_Item = TypeVar("_Item")


def selections(
    optional: Sequence[_Item], least: int, most: int | None
) -> Iterator[tuple[Sequence[_Item], Sequence[_Item]]]:
    """Ways to have from `least` to `most` of the items: those required, and those allowed."""
    size = len(optional) if most is None else min(most, len(optional))
    groups = combinations(optional, size) if 0 <= size >= least else ()
    pairs = ((some, group) for group in groups for some in combinations(group, least))
    return islice(pairs, _MAX_SELECTIONS)


def counts(facts: Facts, noun: str) -> tuple[int, int | None]:
    """The tightest of the limits on "Length", "Items" or "Properties"."""
    least = max((fact.get(f"min{noun}", 0) for fact in facts), default=0)
    most = min((fact.get(f"max{noun}", _MAX_COUNT) for fact in facts), default=_MAX_COUNT)
    return min(least, _MAX_COUNT), most if most < _MAX_COUNT else None


class Objects:
    def __init__(
        self,
        reading: Reading,
        logic: Logic,
        value: Callable[[list[Schema]], Value],
        keys: Callable[[list[Schema]], tuple[list[str], list[Text]]],
        is_key: Callable[[str, Schema], bool],
    ) -> None:
        """`keys` gives what fits `propertyNames`: the names that it lists, and any others."""
        self._reading = reading
        self._logic = logic
        self._value = value
        self._keys = keys
        self._is_key = is_key

    def cases(self, facts: Facts, relatives: dict[str, Schema]) -> list[Object]:
        """`relatives` are the properties that other branches list for the same object."""
        facts = [*facts, *(self._unevaluated(f) for f in facts if "unevaluatedProperties" in f)]
        required = dict.fromkeys(name for fact in facts for name in fact.get("required", ()))
        listed = [name for fact in facts for name in fact.get("properties", ())]
        name_rules = [fact["propertyNames"] for fact in facts if "propertyNames" in fact]
        key_names, keys = self._keys(name_rules) if name_rules else ([], [Text()])
        least, most = counts(facts, "Properties")

        def schemas_of(name: str) -> list[Schema]:
            schemas = [schema for fact in facts for schema in schemas_of_property(fact, name)]
            return schemas if all(self._is_key(name, rule) for rule in name_rules) else [False]

        is_closed = self._may_close(facts)
        names = [*listed, *required, *([] if is_closed else key_names)]
        named = {name: schemas_of(name) for name in names}
        if is_closed:
            named |= {n: [*schemas_of(n), relatives[n]] for n in relatives if n not in named}
            if sum(False not in schemas for schemas in named.values()) < least:
                is_closed = False  # or no value would be left
                named |= {name: schemas_of(name) for name in key_names}
        others = [
            (replace(key, other_names=tuple(named)), self._value(schemas))
            for key, schemas in self._others(facts, keys, is_closed)
            if False not in schemas
        ]
        properties = {
            n: self._value(schemas) for n, schemas in named.items() if False not in schemas
        }
        if not required.keys() <= properties.keys():
            return []
        return self._counted(Object(properties, frozenset(required), others), least, most)

    def _may_close(self, facts: Facts) -> bool:
        """A model that is free to invent keys often goes on until `max_tokens`."""
        asked = self._reading.closes_objects
        if asked is False or (asked is None and self._reading.is_lenient):
            return False
        written = list(filter(self._logic.is_written, facts))
        if any("additionalProperties" in fact for fact in written):
            return False
        lists = [f[key] for f in written for key in ("properties", "patternProperties") if key in f]
        return bool(lists) if asked else any(v is not False for ls in lists for v in ls.values())

    def _others(
        self, facts: Facts, keys: list[Text], is_closed: bool
    ) -> Iterator[tuple[Text, list[Schema]]]:
        """The keys that are not named: those of each pattern, and those of none."""
        is_lenient = self._reading.is_lenient
        patterns = dict.fromkeys(p for fact in facts for p in fact.get("patternProperties", ()))
        for key in keys:
            for pattern in patterns:
                schemas = []
                for fact in facts:
                    if pattern in (own := fact.get("patternProperties", {})):
                        schemas.append(own[pattern])
                    elif not (own and is_lenient):  # there, the key may match one of its own too
                        schemas.append(fact.get("additionalProperties", True))
                rivals = (
                    () if is_lenient else tuple(other for other in patterns if other != pattern)
                )
                yield (
                    replace(key, patterns=(*key.patterns, pattern), other_patterns=rivals),
                    schemas,
                )
            if not is_closed:
                schemas = [fact.get("additionalProperties", True) for fact in facts]
                yield replace(key, other_patterns=tuple(patterns)), schemas

    def _counted(self, whole: Object, least: int, most: int | None) -> list[Object]:
        optional = [name for name in whole.properties if name not in whole.required]
        need = max(least - len(whole.required), 0)
        room = None if most is None else most - len(whole.required)
        if room is not None and room < need:
            return []
        if self._reading.is_lenient and (optional or need > 1):
            return [whole]

        def with_only(some: Sequence[str], allowed: Sequence[str], least_others: int) -> Object:
            kept = whole.required.union(allowed)
            named = {name: value for name, value in whole.properties.items() if name in kept}
            left = None if room is None else room - len(allowed)
            others = [] if left == 0 else [*whole.others]
            return Object(named, whole.required.union(some), others, least_others, left)

        cases = [with_only(*pair, 0) for pair in selections(optional, need, room)]
        if need and whole.others:
            # A grammar alone cannot tell a new key from a repeated one, so only one counts.
            count = max(need - len(optional), 1) if self._reading.compares_parts else 1
            pairs = selections(optional, need - count, None if room is None else room - count)
            cases += (with_only(*pair, count) for pair in pairs)
            if not cases:
                raise cannot_enforce(
                    "a minProperties that needs several keys that it does not name"
                )
        return cases

    def _unevaluated(self, fact: dict[str, Any]) -> dict[str, Any]:
        """The same as `additionalProperties`, beside all that the fact's parts name."""
        parts = self._logic.parts(fact)
        if any("additionalProperties" in part for part in parts):
            return {}
        if any(part.keys() & IN_PLACE - {"$ref", "allOf"} for part in parts):
            if self._reading.is_lenient:
                return {}
            raise cannot_enforce("unevaluatedProperties beside anyOf, oneOf, if or a dependency")
        return {
            keyword: {name: True for part in parts for name in part.get(keyword, ())}
            for keyword in ("properties", "patternProperties")
        } | {"additionalProperties": fact["unevaluatedProperties"]}
