"""Undoes `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies, for one value."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

from paceline.grammar.errors import Unsupported
from paceline.grammar.schema.disjoint import are_disjoint
from paceline.grammar.schema.keywords import TYPES, Facts, Schema, target_of, types_of

_MAX_NEGATED_BRANCHES = 8  # their combinations multiply
_MAX_WAYS = 50_000
_MAX_LENIENT_WAYS = 256


class _Way(NamedTuple):
    """One branch of each choice. What they say of the value itself is left to be read."""

    facts: Facts
    open_choices: list[
        tuple[list[Schema], frozenset[int]]
    ]  # each with the ids of the schemas around it
    width: int = 1  # the product of the sizes of the choices made


class _Choices(NamedTuple):
    choices: list[list[Schema]]
    unmet: list[str]  # the keywords that these do not stand for


class Logic:
    def __init__(self, definitions: dict[str, Schema], is_lenient: bool) -> None:
        self._definitions = definitions
        self._is_lenient = is_lenient
        self._choices: dict[int, _Choices] = {}  # by a schema's id
        self._added: dict[int, dict[str, Any]] = {}

    def ways(self, schemas: list[Schema]) -> Iterator[Facts]:
        """A value fits all of the schemas if it fits, in any one way, each fact's own keywords."""
        pending, count = [self._extended(_Way([], []), schemas, frozenset())], 0
        while pending:
            if (count := count + 1) > _MAX_WAYS:
                raise Unsupported(
                    "The JSON schema's anyOf, oneOf, if and dependencies have too many "
                    "combinations. Use fewer of them in one object."
                )
            if (way := pending.pop()) is None:
                continue
            if not way.open_choices:
                yield way.facts
                continue
            (branches, path), *later = way.open_choices
            rest = _Way(way.facts, later, way.width * len(branches))
            if self._is_lenient and way.width > 1 and rest.width > _MAX_LENIENT_WAYS:
                pending.append(rest._replace(width=way.width))
            else:
                pending += (self._extended(rest, [branch], path) for branch in reversed(branches))

    def unmet(self, fact: dict[str, Any]) -> list[str]:
        """Its keywords that `ways` could not undo."""
        return self._choices_of(fact).unmet

    def new(self, **keywords: Any) -> dict[str, Any]:
        """It is kept, since schemas are known by their ids."""
        return self._added.setdefault(id(keywords), keywords)

    def is_written(self, fact: dict[str, Any]) -> bool:
        """Whether it is the author's, and not one that stands for a condition."""
        return id(fact) not in self._added

    def parts(self, schema: Schema, keywords: tuple[str, ...] = ("allOf",)) -> Facts:
        """The schema, and all that `$ref` and these keywords bring in."""
        found: dict[int, dict[str, Any]] = {}
        pending = [schema]
        while pending:
            if isinstance(part := pending.pop(), dict) and id(part) not in found:
                found[id(part)] = part
                pending += (inner for keyword in keywords for inner in part.get(keyword, ()))
                pending += [target_of(part, self._definitions)] if "$ref" in part else []
        return list(found.values())

    def implies(self, schemas: list[Schema], other: Schema) -> bool:
        """Whether what fits all of the schemas fits the other. False if that cannot be told."""
        if (opposite := self._negated(other)) is not None:
            return are_disjoint([*schemas, opposite], self._definitions)
        facts = [fact for schema in schemas for fact in self.parts(schema)]
        return other in facts

    def _extended(self, way: _Way, schemas: list[Schema], path: frozenset[int]) -> _Way | None:
        way = _Way([*way.facts], [*way.open_choices], way.width)
        seen = set(map(id, way.facts))

        def add(schema: Schema, path: frozenset[int]) -> bool:
            if isinstance(schema, bool) or id(schema) in seen:
                return schema is not False and id(schema) not in path  # nothing fits a circle
            seen.add(id(schema))
            path |= {id(schema)}
            way.open_choices.extend((choice, path) for choice in self._choices_of(schema).choices)
            # Properties are written in the order of the keywords that bring them in.
            for keyword in dict.fromkeys([*schema, "properties"]):
                if keyword == "properties":
                    way.facts.append(schema)
                elif keyword in ("allOf", "$ref"):
                    is_list = keyword == "allOf"
                    parts = schema[keyword] if is_list else [target_of(schema, self._definitions)]
                    if not all(add(part, path) for part in parts):
                        return False
            return True

        if not all(add(schema, path) for schema in schemas):
            return None
        required = {name for fact in way.facts for name in fact.get("required", ())}
        bans = (fact.get("properties", {}) for fact in way.facts if not self.is_written(fact))
        is_banned = any(name in required for names in bans for name in names)
        types = TYPES.intersection(*map(types_of, way.facts))
        return way if types - ({"object"} if is_banned else set()) else None

    def _choices_of(self, schema: dict[str, Any]) -> _Choices:
        if id(schema) not in self._choices:
            self._choices[id(schema)] = found = _Choices([], [])
            for keyword, branches in self._undone(schema):
                if branches is None:
                    found.unmet.append(keyword)
                else:
                    found.choices.append(branches)
        return self._choices[id(schema)]

    def _undone(self, schema: dict[str, Any]) -> Iterator[tuple[str, list[Schema] | None]]:
        if "anyOf" in schema:
            yield "anyOf", schema["anyOf"]
        if "oneOf" in schema:
            if self._is_lenient or (branches := self._exclusive(schema)) is None:
                yield "oneOf", None
                branches = schema["oneOf"]
            yield "oneOf", branches
        if "not" in schema:
            opposite = self._negated(schema["not"])
            yield "not", None if opposite is None else [opposite]
        if "if" in schema:
            yield "if", self._conditional(schema)
        for name, others in schema.get("dependentRequired", {}).items():
            if not {name, *schema.get("required", ())}.issuperset(others):
                yield "dependentRequired", [self._without(name), self.new(required=others)]
        for name, other in schema.get("dependentSchemas", {}).items():
            yield "dependentSchemas", [self._without(name), other]

    def _conditional(self, schema: dict[str, Any]) -> list[Schema] | None:
        condition, then, otherwise = (schema.get(key, True) for key in ("if", "then", "else"))
        if (opposite := self._negated(condition)) is not None:
            return [self.new(allOf=[condition, then]), self.new(allOf=[opposite, otherwise])]
        context = {key: value for key, value in schema.items() if key != "if"}
        if are_disjoint([context, condition], self._definitions):
            return [otherwise]
        is_idle = self.implies([context, condition], then) and self.implies([context], otherwise)
        return [True] if is_idle else None

    def _exclusive(self, schema: dict[str, Any]) -> list[Schema] | None:
        """Each branch of the `oneOf`, less what it shares with the others."""
        branches: list[Schema] = schema["oneOf"]
        context = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
        extras: list[list[Schema]] = [[] for _ in branches]
        names = list(map(self._listed_names, branches))
        tags: dict[str, Schema] = {}  # properties that have told branches apart, as requirements
        for i, j in combinations(range(len(branches)), 2):
            pair = [context, branches[i], branches[j]]
            if are_disjoint(pair, self._definitions):
                continue
            # A tag that has a default need not be written. It must be, if only it tells them apart.
            shared = sorted(names[i] & names[j], key=lambda n: (n not in tags, n))
            tagged = (
                n for n in shared if are_disjoint([*pair, {"required": [n]}], self._definitions)
            )
            not_i: Schema | None
            not_j: Schema | None
            if (tag := next(tagged, None)) is not None:
                not_i = not_j = tags.setdefault(tag, self.new(required=[tag]))
            else:
                not_i, not_j = self._negated(branches[i]), self._negated(branches[j])
                if not_i is None or not_j is None or len(branches) > _MAX_NEGATED_BRANCHES:
                    return None
            extras[i].append(not_j)
            extras[j].append(not_i)
        pairs = zip(branches, extras, strict=True)
        return [self.new(allOf=[branch, *more]) if more else branch for branch, more in pairs]

    def _listed_names(self, schema: Schema) -> set[str]:
        parts = self.parts(schema, ("allOf", "anyOf", "oneOf"))
        return {name for part in parts for name in part.get("properties", ())}

    def _negated(self, schema: Schema) -> Schema | None:
        """That of all other values, for a schema that only asks for a type or for properties."""
        if isinstance(schema, bool):
            return not schema
        types = types_of(schema)
        if schema.keys() - {"type", "required"} or ("integer" in types and "number" not in types):
            return None
        ways = [self._without(name) for name in schema.get("required", ())]
        ways = [self.new(type="object", allOf=[way]) for way in ways]
        if other_types := sorted(TYPES - types):
            ways.append(self.new(type=other_types))
        return self.new(anyOf=ways) if ways else False

    def _without(self, name: str) -> Schema:
        return self.new(properties={name: False})
