"""The grammar of a JSON schema. Each library takes its rules in a notation of its own."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from paceline.grammar.backends.base import MAX_WHITESPACE
from paceline.grammar.errors import GrammarError
from paceline.grammar.regular.expressions import (
    NOTHING,
    Expression,
    choice,
    one_of,
    optional,
    repeat,
    sequence,
    text,
)
from paceline.grammar.regular.patterns import Unreadable, parse
from paceline.grammar.regular.strings import Strings
from paceline.grammar.regular.writing import counted, quoted
from paceline.grammar.schema import Reading, leaves, read
from paceline.grammar.schema.values import (
    Array,
    Case,
    Constant,
    Leaf,
    Number,
    Object,
    Subset,
    Text,
    Value,
    has_distinct_parts,
    prune,
)
from paceline.grammar.tags import Embedded
from paceline.messages import GrammarSpec

_SPACE = one_of(" \t\r\n")
_SURROGATE = re.compile("[\ud800-\udfff]")  # alone, it is no text


class Members(NamedTuple):
    """What stands between two brackets, as the names of rules and terminals."""

    tracked: list[str]  # each at most once
    num_required: int  # of those, from the first
    other: str | None  # any number of times
    comma: str
    close: str


class Notation(ABC):
    """Collects rules. A body has names, side by side or between `|`, in groups, with counts."""

    is_literal: ClassVar[bool] = True  # see `Reading`
    max_tracked: ClassVar[int] = 0  # members that `in_any_order` can keep track of
    has_escapes: ClassVar[bool] = True  # whether a free string may escape any character
    spaces: ClassVar[Expression] = repeat(_SPACE, 0, MAX_WHITESPACE)

    def __init__(self) -> None:
        self.rules: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def add(self, grammar: GrammarSpec, node: Embedded) -> str:
        """The name of the rule for a schema's values."""
        manner = node.any_order, node.is_lenient, node.plain_words
        return JsonWriter(self, grammar, *manner).write(node.source)

    def declare(self, stem: str = "json") -> str:
        """The name of a new rule, whose body is to be set in `rules`."""
        self.rules[name := f"{stem}{len(self.rules)}"] = ""
        return name

    def rule(self, body: str, stem: str = "json") -> str:
        if body not in self._names:
            self._names[body] = self.declare(stem)
            self.rules[self._names[body]] = body
        return self._names[body]

    @abstractmethod
    def terminal(self, node: Expression) -> str: ...

    def string(self, strings: Strings, any_escape: bool, is_lenient: bool) -> str:
        try:
            body = strings.joined() if is_lenient and not strings.is_free else strings.narrowed()
        except Unreadable:
            if not is_lenient:
                raise
            body = strings.counted()
        return self.terminal(quoted(body, any_escape))

    def words(self, words: list[str], any_escape: bool) -> str:
        """A string that is one of these."""
        return self.terminal(quoted(choice(*map(text, words)), any_escape))

    def by_library(self, leaf: Text | Number) -> str | None:
        """The library's own rule for a leaf, if it has one."""
        return None

    def separated(self, item: str, comma: str, least: int, most: int | None) -> str:
        """At least one item."""
        if most == 1:
            return item
        return f"{item} ({comma} {item}){counted(max(least - 1, 0), most and most - 1)}"

    def in_any_order(self, members: Members) -> str:
        """At least one member, and the closing bracket. It takes a rule for each set of them."""
        tracked, num_required, other, comma, close = members
        required, rules = 2**num_required - 1, dict[int, str]()
        for seen in reversed(range(2 ** len(tracked))):
            ways = [f"{other} {close}"] if other and seen & required == required else []
            for index, member in enumerate(tracked):
                if (now := seen | 1 << index) != seen:
                    ends = [close] if now & required == required else []
                    ends += [f"{comma} {rules[now]}"] if now in rules else []
                    ways.append(f"{member} ({' | '.join(ends)})")
            if ways:
                before = f"({other} {comma})* " if other else ""
                rules[seen] = self.rule(f"{before}({' | '.join(ways)})")
        return rules[0]

    def shaped(self, root: Value) -> Value:
        """The values that the notation can write."""
        return root


class JsonWriter:
    """With `any_order`, keys come in any order and strings have any escape. Lenient implies it."""

    def __init__(
        self,
        notation: Notation,
        grammar: GrammarSpec,
        any_order: bool = False,
        is_lenient: bool = False,
        plain_words: bool = False,
    ) -> None:
        self._notation = notation
        self._any_order = any_order or is_lenient
        self._escapes_words = self._any_order and not plain_words
        self._is_lenient = is_lenient
        is_literal = notation.is_literal and not is_lenient
        self._reading = Reading(
            is_lenient, grammar.closed_objects, is_literal, grammar.form == "json"
        )
        self._has_escapes = notation.has_escapes
        if grammar.whitespace is not None:
            space = optional(parse(grammar.whitespace))
        else:
            space = repeat(_SPACE) if is_lenient else notation.spaces
        # Each place for whitespace belongs to one terminal.
        self._marks = {mark: sequence(space, text(mark), space) for mark in ",:"}
        self._marks |= {mark: sequence(text(mark), space) for mark in "[{"}
        self._marks |= {mark: sequence(space, text(mark)) for mark in "]}"}
        self._names: dict[Value, str] = {}
        self._pending: list[Value] = []

    def values(self, document: Any) -> Value:
        try:
            root = self._notation.shaped(read(document, self._reading))
            prune(root, self._is_possible)
        except (GrammarError, RecursionError):
            if not self._is_lenient:
                raise
            is_object = isinstance(document, dict) and document.get("type") == "object"
            return read({"type": "object"} if is_object else {}, self._reading)
        return root

    def write(self, document: Any) -> str:
        root = self.values(document)
        self._has_escapes &= not has_distinct_parts(root)  # they are compared as they are spelled
        start = self._value(root)
        while self._pending:
            value = self._pending.pop()
            self._notation.rules[self._names[value]] = self._options(value)
        return start

    def _is_possible(self, leaf: Leaf) -> bool:
        if isinstance(leaf, Constant):
            return not _SURROGATE.search(leaf.text)
        if isinstance(leaf, Number):
            return leaves.number(leaf, self._is_lenient) != NOTHING
        try:
            return leaves.strings(leaf, self._reading) is not None
        except Unreadable:
            return True  # the library may know the pattern

    def _value(self, value: Value) -> str:
        if not any(isinstance(case, Array | Object) for case in value.cases):
            return self._notation.rule(self._options(value))
        if value not in self._names:
            self._names[value] = self._notation.declare()
            self._pending.append(value)
        return self._names[value]

    def _options(self, value: Value) -> str:
        options = [self._case(case) for case in value.cases if not isinstance(case, Constant)]
        texts = [case.text for case in value.cases if isinstance(case, Constant)]
        if words := [json.loads(word) for word in texts if word.startswith('"')]:
            options.append(self._notation.words(words, self._escapes_words))
        if others := [leaves.scalar(t, self._is_lenient) for t in texts if not t.startswith('"')]:
            options.append(self._notation.terminal(choice(*others)))
        return " | ".join(dict.fromkeys(options))

    def _case(self, case: Case) -> str:
        match case:
            case Constant():
                return self._options(Value([case]))
            case Number():
                own = self._notation.by_library(case) if case.step else None
                return own or self._notation.terminal(leaves.number(case, self._is_lenient))
            case Text():
                return self._string(case)
            case Array():
                return self._array(case)
            case Subset(items, required):
                members = [(self._case(item), item in required) for item in items]
                if len(items) <= self._notation.max_tracked:
                    return self._unordered("[]", members, None)
                return self._ordered("[]", members)
        return self._object(case)

    def _string(self, leaf: Text) -> str:
        try:
            strings = leaves.strings(leaf, self._reading)
            assert strings is not None  # it was pruned otherwise
            is_free = strings.is_free and self._has_escapes
            return self._notation.string(strings, self._any_order or is_free, self._is_lenient)
        except Unreadable:
            if own := self._notation.by_library(leaf):
                return own
            raise

    def _mark(self, mark: str) -> str:
        return self._notation.terminal(self._marks[mark])

    def _bracketed(self, brackets: str, some: str | None, may_be_empty: bool) -> str:
        """`some` has the closing bracket."""
        ways = [some] if some else []
        ways += [self._notation.terminal(text(brackets[1]))] if may_be_empty else []
        return f"{self._mark(brackets[0])} ({' | '.join(ways)})"

    def _array(self, array: Array) -> str:
        if (most := array.most) == 0:
            return self._bracketed("[]", None, True)
        comma, close, size, tail = self._mark(","), self._mark("]"), len(array.prefix), ""
        if most is None or most > size:
            counts = array.least - size, most and most - size
            tail = self._notation.separated(self._value(array.rest), comma, *counts)
        for count, item in reversed(list(enumerate(array.prefix, 1))):
            tail = tail and self._notation.rule(f"{comma} {tail}") + "?" * (count >= array.least)
            tail = f"{self._value(item)} {tail}"
        return self._bracketed("[]", f"{tail} {close}", not array.least)

    def _object(self, case: Object) -> str:
        def member(key: str, value: Value) -> str:
            return self._notation.rule(f"{key} {self._mark(':')} {self._value(value)}")

        members = []
        for name, value in case.properties.items():
            key = self._notation.words([name], self._escapes_words)
            members.append((member(key, value), name in case.required))
        others = [member(self._string(key), value) for key, value in case.others]
        other = self._notation.rule(" | ".join(others)) if others else None
        is_counted = other and (case.least_others or case.most_others is not None)
        is_exact = len(case.required) <= self._notation.max_tracked and not is_counted
        if self._any_order and members and (is_exact or self._is_lenient):
            return self._unordered("{}", members, other)
        if other:
            most = case.most_others
            some = self._notation.separated(other, self._mark(","), case.least_others, most)
            members.append((self._notation.rule(some), case.least_others > 0))
        return self._ordered("{}", members)

    def _ordered(self, brackets: str, members: list[tuple[str, bool]]) -> str:
        """Each member is the name of a rule, and whether it is required."""
        comma, close = self._mark(","), self._mark(brackets[1])
        first = next((i for i, (_, is_required) in enumerate(members) if is_required), None)
        if first is None:
            some = None
            for name, _ in members:
                some = self._notation.rule(f"{some} ({comma} {name})? | {name}") if some else name
            return self._bracketed(brackets, some and f"{some} {close}", True)
        parts = [*(f"({name} {comma})?" for name, _ in members[:first]), members[first][0]]
        for name, is_required in members[first + 1 :]:
            parts.append(f"{comma} {name}" if is_required else f"({comma} {name})?")
        return self._bracketed(brackets, " ".join([*parts, close]), False)

    def _unordered(self, brackets: str, members: list[tuple[str, bool]], other: str | None) -> str:
        """Members past those that the notation tracks may be left out, or repeated."""
        if not members:
            return self._bracketed(brackets, None, True)
        names = [name for name, _ in sorted(members, key=lambda member: not member[1])]
        limit, num_required = self._notation.max_tracked, sum(flag for _, flag in members)
        free = [*names[limit:], *filter(None, [other])]
        other = self._notation.rule(" | ".join(free)) if free else None
        marks = self._mark(","), self._mark(brackets[1])
        some = Members(names[:limit], min(num_required, limit), other, *marks)
        return self._bracketed(brackets, self._notation.in_any_order(some), not num_required)
