"""A schema once it is read: each value is a choice among cases of one type, with no logic left."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import TypeAlias

from paceline.checks import shown
from paceline.grammar.errors import GrammarError, Unsupported
from paceline.grammar.regular.numbers import Bound


@dataclass(frozen=True)
class Reading:
    # Where a grammar cannot be exact, it allows more than the schema does, and not less.
    is_lenient: bool = False
    closes_objects: bool | None = None  # `disable_additional_properties`
    # A schema with no `type` has those that its keywords speak of, and a pattern spans the string.
    is_literal: bool = False
    compares_parts: bool = False  # whether `distinct.py` runs beside the grammar


@dataclass(eq=False)
class Value:
    cases: list["Case"] = field(default_factory=list)  # with none, no value fits
    keywords: tuple[str, ...] = ()  # of its schemas, for an error


@dataclass(frozen=True)
class Constant:
    text: str  # the JSON of a string, a number, a boolean or null


@dataclass(frozen=True)
class Text:
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    least: int = 0
    most: int | None = None
    # For a key: those that other members of its object take.
    other_names: tuple[str, ...] = ()
    other_patterns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Number:
    is_integer: bool
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None


@dataclass(frozen=True, eq=False)
class Array:
    prefix: list[Value]
    rest: Value
    least: int = 0
    most: int | None = None
    is_set: bool = False


@dataclass(frozen=True, eq=False)
class Subset:
    """An array of constants, none of them twice."""

    items: list[Constant]
    required: frozenset[Constant]


@dataclass(frozen=True, eq=False)
class Object:
    properties: dict[str, Value]
    required: frozenset[str]
    others: list[tuple[Text, Value]] = field(default_factory=list)  # keys that are not named
    least_others: int = 0
    most_others: int | None = None


Leaf: TypeAlias = Constant | Text | Number
Case: TypeAlias = Leaf | Array | Subset | Object


def cannot_enforce(feature: str) -> Unsupported:
    return Unsupported(
        f"The JSON schema uses {feature}, which a grammar cannot enforce here. Remove that from "
        "the schema, and check it in the reply."
    )


def inner_values(case: Case) -> list[Value]:
    if isinstance(case, Object):
        return [*case.properties.values(), *(value for _, value in case.others)]
    return [*case.prefix, case.rest] if isinstance(case, Array) else []


def reachable(root: Value) -> list[Value]:
    values, seen = [root], {root}
    for value in values:  # grows as it is walked
        for inner in (inner for case in value.cases for inner in inner_values(case)):
            if inner not in seen:
                seen.add(inner)
                values.append(inner)
    return values


def is_distinct(case: Case) -> bool:
    """Whether it is valid only if no item, or no key, is written twice."""
    return (
        case.is_set
        if isinstance(case, Array)
        else isinstance(case, Object) and case.least_others > 1
    )


def has_distinct_parts(root: Value) -> bool:
    return any(is_distinct(case) for value in reachable(root) for case in value.cases)


def prune(root: Value, is_possible: Callable[[Leaf], bool]) -> None:
    """Removes whatever no finite value fits, such as a node that requires a next node.

    A grammar would let a model begin such a value, and then never let it end.
    """
    values, live = reachable(root), set[Value]()
    users = defaultdict(list)
    for value in values:
        for inner in {inner for case in value.cases for inner in inner_values(case)}:
            users[inner].append(value)

    def pruned(case: Case) -> Case | None:
        if isinstance(case, Object):
            named = {name: value for name, value in case.properties.items() if value in live}
            others = [(key, value) for key, value in case.others if value in live]
            others = [(key, value) for key, value in others if is_possible(key)]
            is_met = case.required <= named.keys() and (others or not case.least_others)
            return replace(case, properties=named, others=others) if is_met else None
        if isinstance(case, Array):
            items = inner_values(case)
            if (end := next((i for i, item in enumerate(items) if item not in live), None)) is None:
                return case
            most = end if case.most is None else min(end, case.most)
            return Array(items[:most], Value(), case.least, most) if case.least <= most else None
        return case if isinstance(case, Subset) or is_possible(case) else None

    pending = dict.fromkeys(reversed(values))
    while pending:  # in rounds, so that a wide object is not tried again for each property
        current, pending = pending, {}
        for value in current:
            if value not in live and any(map(pruned, value.cases)):
                live.add(value)
                pending |= dict.fromkeys(users[value])
    if root not in live:
        raise GrammarError(f"No value fits the JSON schema: {_obstacle(root, live)}.")
    for value in values:
        value.cases = list(filter(None, map(pruned, value.cases)))


def _obstacle(value: Value, live: set[Value]) -> str:
    """It follows what the value requires, down to a part that nothing fits."""
    seen, place = set(), "its root"
    while value not in seen:
        seen.add(value)
        needs: list[tuple[str, Value]] = []
        match value.cases:
            case [Object(properties, required), *_]:
                needs = [(f"the property {shown(n)}", properties[n]) for n in sorted(required)]
            case [Array() as array, *_]:
                needs = [("an item", item) for item in inner_values(array)[: array.least]]
        if not (needs := [need for need in needs if need[1] not in live]):
            return f"at {place}, nothing fits {' and '.join(value.keywords) or 'false'}"
        place, value = needs[0]
    return "a $ref requires itself without end. Make that property optional, or let it be null"


def unrolled(root: Value, depth: int) -> Value:
    """A copy with no circle. A path goes back to an outer value `depth` times at most."""
    is_open: dict[Value, bool] = {}
    returns: set[tuple[Value, Value]] = set()

    def search(value: Value) -> None:
        is_open[value] = True
        for inner in (inner for case in value.cases for inner in inner_values(case)):
            if inner not in is_open:
                search(inner)
            elif is_open[inner]:
                returns.add((value, inner))
        is_open[value] = False

    copies: dict[tuple[Value, int], Value] = {}

    def copy(value: Value, left: int) -> Value:
        def inside(inner: Value) -> Value:
            return copy(inner, left - ((value, inner) in returns))

        def copy_case(case: Case) -> Case:
            if isinstance(case, Object):
                named = {name: inside(inner) for name, inner in case.properties.items()}
                others = [(key, inside(inner)) for key, inner in case.others]
                return replace(case, properties=named, others=others)
            if isinstance(case, Array):
                return replace(case, prefix=[*map(inside, case.prefix)], rest=inside(case.rest))
            return case

        if (value, left) not in copies:
            copies[value, left] = replace(
                value, cases=[*map(copy_case, value.cases if left >= 0 else ())]
            )
        return copies[value, left]

    search(root)
    return copy(root, depth)
