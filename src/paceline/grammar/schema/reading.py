"""From a user's schema to the graph of its values, or to a refusal that names the keyword."""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from paceline.grammar.errors import Unsupported
from paceline.grammar.regular.numbers import Bound
from paceline.grammar.schema.disjoint import are_disjoint
from paceline.grammar.schema.fitting import Fitting, exactly, identity, schema_of_item
from paceline.grammar.schema.keywords import (
    BY_TYPE,
    TYPES,
    UNREAD,
    Facts,
    Schema,
    target_of,
    type_of,
    types_of,
)
from paceline.grammar.schema.logic import Logic
from paceline.grammar.schema.normal import normalize
from paceline.grammar.schema.objects import Objects, counts, selections
from paceline.grammar.schema.values import (
    Array,
    Case,
    Constant,
    Number,
    Object,
    Reading,
    Subset,
    Text,
    Value,
    cannot_enforce,
)

_KINDS = "null", "boolean", "number", "string", "array", "object"
_LOGIC = frozenset({"$ref", "allOf", "anyOf", "oneOf", "not", "if", "dependentSchemas"})
_MAX_LISTED_INTEGERS = 64  # a set of integers from a range this small is a set of constants
_OVERLAPPING_ONE_OF = (
    "The JSON schema has a oneOf whose branches may overlap, which a grammar cannot enforce. "
    "Use anyOf, or give each branch its own type or its own value of a required property."
)


def read(document: Any, reading: Reading) -> Value:
    """Unless the reading is lenient, every value of the result fits `document`.

    A lenient result has every value that fits it. Either may still need pruning.
    """
    root = normalize(document, reading.is_lenient)
    return _Reader(root.pop("$defs", {}), reading).run(root)


class _Reader:
    def __init__(self, definitions: dict[str, Schema], reading: Reading) -> None:
        self._definitions = definitions
        self._reading = reading
        self._logic = Logic(definitions, reading.is_lenient)
        self._fitting = Fitting(definitions)
        self._objects = Objects(reading, self._logic, self._value, self._keys, self._fitting.fits)
        # By the ids of the schemas that a value must fit. Holding those keeps the ids their own.
        self._values: dict[frozenset[int], tuple[Value, list[Schema]]] = {}
        self._pending: list[tuple[Value, list[Schema]]] = []

    def run(self, root: Schema) -> Value:
        result = self._value([root])
        while self._pending:
            value, schemas = self._pending.pop()
            try:
                value.cases = self._cases(schemas)
            except Unsupported:
                if not self._reading.is_lenient:
                    raise
                kinds = TYPES.intersection(*(types_of(s) for s in schemas if isinstance(s, dict)))
                value.cases = self._cases([self._logic.new(type=sorted(kinds))])
        return result

    def _value(self, schemas: list[Schema]) -> Value:
        """Its cases are filled in later, so that it may be among its own parts."""
        schemas = [s for s in map(self._unwrapped, schemas) if s is not True and s != {}]
        if (key := frozenset(map(id, schemas))) not in self._values:
            keywords = {keyword: None for s in schemas if isinstance(s, dict) for keyword in s}
            self._values[key] = Value([], tuple(keywords)), schemas
            self._pending.append(self._values[key])
        return self._values[key][0]

    def _unwrapped(self, schema: Schema) -> Schema:
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            return target_of(schema, self._definitions)
        return schema

    def _cases(self, schemas: list[Schema]) -> list[Case]:
        ways = list(self._logic.ways(schemas))
        relatives = self._relatives(schemas, ways)
        return list(dict.fromkeys(case for facts in ways for case in self._read(facts, relatives)))

    def _relatives(self, schemas: list[Schema], ways: list[Facts]) -> dict[str, Schema]:
        """Branches beside `properties` add to one object, which may have the keys of them all."""
        trunk = (part for schema in schemas for part in self._logic.parts(schema))
        if len(ways) < 2 or not any(part.get("properties") for part in trunk):
            return {}
        facts = {id(fact): fact for facts in ways for fact in facts}.values()
        listed = (pair for fact in facts for pair in fact.get("properties", {}).items())
        required = {name: True for fact in facts for name in fact.get("required", ())}
        return required | {name: schema for name, schema in listed if schema is not False}

    def _read(self, facts: Facts, relatives: dict[str, Schema]) -> Iterator[Case]:
        if (listed := self._listed(facts)) is not None:
            yield from map(_constant, listed)
            return
        types = TYPES.intersection(*map(types_of, facts))
        for kind in self._kinds(facts, types):
            self._check_enforced(facts, kind)
            match kind:
                case "null":
                    yield Constant("null")
                case "boolean":
                    yield from (Constant("true"), Constant("false"))
                case "number":
                    yield self._number(facts, is_integer="number" not in types)
                case "string":
                    shapes = (
                        {f[key]: None for f in facts if key in f} for key in ("pattern", "format")
                    )
                    patterns, formats = map(tuple, shapes)
                    yield Text(patterns, formats, *counts(facts, "Length"))
                case "array":
                    yield from self._arrays(facts)
                case _:
                    yield from self._objects.cases(facts, relatives)

    def _listed(self, facts: Facts) -> list[Any] | None:
        """If there are only so many values, each is checked, and no keyword is left to enforce."""
        lists = [
            [f["const"]] if "const" in f else f["enum"]
            for f in facts
            if f.keys() & {"const", "enum"}
        ]
        if not lists:
            types = TYPES.intersection(*map(types_of, facts))
            if not types <= {"null", "boolean"}:
                return None
            lists = [[None, True, False]]
        values = list({identity(value): value for value in min(lists, key=len)}.values())
        for fact in facts:
            skipped = _LOGIC.difference(() if self._reading.is_lenient else self._logic.unmet(fact))
            values = [value for value in values if self._fitting.fits(value, fact, skipped)]
        return values

    def _kinds(self, facts: Facts, types: frozenset[str]) -> list[str]:
        kinds = [kind for kind in _KINDS if ("integer" if kind == "number" else kind) in types]
        if self._reading.is_literal and not any("type" in fact for fact in facts):
            named = [k for k in kinds if any(BY_TYPE.get(k, set()) & f.keys() for f in facts)]
            return named or kinds
        return kinds

    def _check_enforced(self, facts: Facts, kind: str) -> None:
        for fact in [] if self._reading.is_lenient else facts:
            for keyword in [*self._logic.unmet(fact), *sorted(UNREAD & fact.keys())]:
                if keyword == "oneOf":
                    raise Unsupported(_OVERLAPPING_ONE_OF)
                context: list[Schema] = [*facts, {"type": kind}]
                if keyword != "not" or not are_disjoint([*context, fact["not"]], self._definitions):
                    raise cannot_enforce(keyword)

    def _number(self, facts: Facts, is_integer: bool) -> Number:
        def tightest(inclusive: str, exclusive: str, sign: int) -> Bound | None:
            keywords = inclusive, exclusive
            bounds = [
                (sign * f[key], key == exclusive) for key in keywords for f in facts if key in f
            ]
            if not bounds:
                return None
            limit, is_open = max(bounds)
            if is_open and 0 < abs(limit) < 2**53 and not (is_integer or self._reading.is_lenient):
                # As a float, 0.99999999999999999 is not below 1.
                limit, is_open = math.nextafter(limit, math.inf), False
            return Bound(sign * exactly(limit), is_open)

        low, high = (
            tightest("minimum", "exclusiveMinimum", 1),
            tightest("maximum", "exclusiveMaximum", -1),
        )
        steps = [exactly(fact["multipleOf"]) for fact in facts if "multipleOf" in fact]
        if not steps or self._reading.is_lenient:
            return Number(is_integer, low, high)
        numerator = math.lcm(*(step.numerator for step in steps))
        denominator = 1 if is_integer else math.gcd(*(step.denominator for step in steps))
        step = Fraction(numerator, denominator)
        return Number(denominator == 1, low, high, None if step == 1 else step)

    def _arrays(self, facts: Facts) -> Iterator[Case]:
        least, most = counts(facts, "Items")
        size = max((len(fact.get("prefixItems", ())) for fact in facts), default=0)
        items = [[schema_of_item(fact, index) for fact in facts] for index in range(size + 1)]
        if (
            end := next((i for i, schemas in enumerate(items) if False in schemas), None)
        ) is not None:
            most = end if most is None else min(most, end)
        items = items[:most]  # the last of them stands for any that follow
        for fact in [] if self._reading.is_lenient else facts:
            if "unevaluatedItems" in fact and not self._evaluates_all(fact, most):
                raise cannot_enforce("unevaluatedItems beside $ref, allOf, anyOf, oneOf or if")
            if "contains" in fact:  # it can be enforced as a count, if every item counts
                if not all(self._logic.implies(schemas, fact["contains"]) for schemas in items):
                    raise cannot_enforce("contains")
                least = max(least, fact.get("minContains", 1))
                if "maxContains" in fact and (most is None or fact["maxContains"] < most):
                    most = fact["maxContains"]
        if most is not None and most < least:
            return
        is_unique = any("uniqueItems" in fact for fact in facts) and not self._reading.is_lenient
        is_set = is_unique and (most is None or most > 1) and not self._differ(items, most)
        if is_set:
            constants = None if size else self._constants(items[0])
            if constants is not None and len(constants) < least:
                return
            is_set = self._reading.compares_parts and not size and self._has_one_spelling(items[0])
            if not is_set and constants is not None:
                for some, allowed in selections(constants, least, most):
                    yield Subset(list(allowed), frozenset(some))
                return
            if not is_set and least > 1:
                raise cannot_enforce("uniqueItems beside a minItems over 1")
            most = most if is_set else 1
        *prefix, rest = [*map(self._value, items)] or [Value()]
        yield Array(prefix[:most], rest, least, most, is_set)

    def _evaluates_all(self, fact: dict[str, Any], most: int | None) -> bool:
        return any(
            "items" in part or (most is not None and len(part.get("prefixItems", ())) >= most)
            for part in self._logic.parts(fact)
        )

    def _differ(self, items: list[list[Schema]], most: int | None) -> bool:
        """Whether no two places of a tuple can hold the same value."""
        pairs = ([*one, *other] for i, one in enumerate(items) for other in items[:i])
        return most == len(items) and all(are_disjoint(pair, self._definitions) for pair in pairs)

    def _has_one_spelling(self, schemas: list[Schema]) -> bool:
        """Whether two of its values are equal only if their texts are."""
        for facts in self._logic.ways(schemas):
            types = TYPES.intersection(*map(types_of, facts))
            if (listed := self._listed(facts)) is not None:
                types = frozenset(map(type_of, listed))
            if types & {"number", "array", "object"} or any("multipleOf" in f for f in facts):
                return False
        return True

    def _constants(self, schemas: list[Schema]) -> list[Constant] | None:
        """All of the values, if they are few and none has parts."""
        constants: list[Constant] = []
        for facts in self._logic.ways(schemas):
            if (listed := self._listed(facts)) is None:
                if TYPES.intersection(*map(types_of, facts)) != {"integer"}:
                    return None
                number = self._number(facts, is_integer=True)
                low, high = (end and math.floor(end.value) for end in (number.low, number.high))
                if not isinstance(low, int) or not isinstance(high, int):
                    return None
                if high - low > _MAX_LISTED_INTEGERS:
                    return None
                listed = self._listed([*facts, self._logic.new(enum=[*range(low, high + 1)])]) or []
            if any(isinstance(value, dict | list) for value in listed):
                return None
            constants += map(_scalar, listed)
        return list(dict.fromkeys(constants))

    def _keys(self, schemas: list[Schema]) -> tuple[list[str], list[Text]]:
        cases = self._cases([*schemas, self._logic.new(type="string")])
        names = [json.loads(case.text) for case in cases if isinstance(case, Constant)]
        return names, [case for case in cases if isinstance(case, Text)]


def _constant(value: Any) -> Case:
    if isinstance(value, dict):
        named = {name: Value([_constant(inner)]) for name, inner in value.items()}
        return Object(named, frozenset(named))
    if isinstance(value, list):
        return Array([Value([_constant(item)]) for item in value], Value(), len(value), len(value))
    return _scalar(value)


def _scalar(value: Any) -> Constant:
    is_whole = isinstance(value, float) and value.is_integer()
    return Constant(json.dumps(int(value) if is_whole else value, ensure_ascii=False))
