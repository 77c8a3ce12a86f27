"""A JSON grammar's rules as llguidance's Lark, as GBNF, and as one regex."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

from paceline.grammar.backends.json_grammar import Members, Notation
from paceline.grammar.backends.lark import literal
from paceline.grammar.regular.expressions import (
    ANY_TEXT,
    Chars,
    Choice,
    Expression,
    Repeat,
    Sequence,
    chars,
    nodes,
    optional,
    sequence,
    text,
)
from paceline.grammar.regular.strings import Strings
from paceline.grammar.regular.writing import as_gbnf, as_regex, counted, in_json, quoted
from paceline.grammar.schema.leaves import format_patterns
from paceline.grammar.schema.values import Number, Object, Text, Value, prune, reachable, unrolled
from paceline.grammar.tags import Embedded
from paceline.messages import GrammarSpec

_LOWER_CASE = chars([(ord("a"), ord("z"))])
_MAX_UNROLLED = 128  # each count takes xgrammar about 10 ms to compile
_MAX_REGEX_LENGTH = 400  # of a string with a pattern and a maxLength
_MAX_REGEX_RETURNS = 2  # a recursive value nests 3 deep


class Lark(Notation):
    is_literal = False
    max_tracked = 64  # the bits of a rule's parameter

    def lines(self) -> list[str]:
        return [f"{name}: {body}" for name, body in self.rules.items() if body]

    def terminal(self, node: Expression) -> str:
        # Each use of a terminal is a symbol of its own, and a grammar may have 65,000.
        return self.rule(f"/{as_regex(node)}/")

    def string(self, strings: Strings, any_escape: bool, is_lenient: bool) -> str:
        """The lexer intersects and negates as it goes."""
        kept = [node for node in (*strings.kept, strings.counted()) if node != ANY_TEXT]
        parts = [f"/{as_regex(quoted(node, any_escape))}/" for node in kept or [ANY_TEXT]]
        parts = [self.rule(part, "JSON") for part in parts]
        parts += (f"~/{as_regex(quoted(node, any_escape))}/" for node in strings.dropped)
        parts += [f"~{self._words(strings.names, any_escape)}"] if strings.names else []
        return self.rule(self.rule(" & ".join(parts), "JSON"))

    def words(self, words: list[str], any_escape: bool) -> str:
        return self.rule(self._words(words, any_escape))

    def _words(self, words: Iterable[str], any_escape: bool) -> str:
        """Made of a terminal for each character, which is much quicker to compile than a regex."""
        names = []
        for word in words:
            if any_escape:
                letters = " ".join(self.rule(_any_spelling(c), "JSON") for c in word)
                names.append(self.rule(rf'"\"" {letters} "\""', "JSON"))
            else:
                names.append(self.rule(literal(json.dumps(word, ensure_ascii=False)), "JSON"))
        return self.rule(" | ".join(names), "JSON") if len(names) > 1 else names[0]

    def by_library(self, leaf: Text | Number) -> str | None:
        schema = _number_schema(leaf) if isinstance(leaf, Number) else _string_schema(leaf)
        if schema is None:
            return None
        options = {"x-guidance": {"whitespace_flexible": False}}
        return self.rule("%json " + json.dumps(schema | options))

    def in_any_order(self, members: Members) -> str:
        """A rule's parameter has a bit for each member that has been written."""
        tracked, num_required, other, comma, close = members
        start, one, rest = (self.declare() for _ in range(3))
        if_whole = f" %if is_ones([0:{num_required}])" if num_required else ""
        ways = [f"{m} {rest}::set_bit({i}) %if bit_clear({i})" for i, m in enumerate(tracked)]
        if other:
            ways.append(f"{other} {close}{if_whole}")
            before = self.rule(f"({other} {comma})*")
            more, first = f"{comma} {before} {one}::_", f"{before} {one}::0"
        else:
            more, first = f"{comma} {one}::_ %if not(is_ones([0:{len(tracked)}]))", f"{one}::0"
        self.rules[start] = first
        self.rules[f"{one}::_"] = " | ".join(ways)
        self.rules[f"{rest}::_"] = f"{close}{if_whole} | {more}"
        return start


@cache
def _any_spelling(character: str) -> str:
    return f"/{as_regex(in_json(text(character), True))}/"


def _number_schema(leaf: Number) -> dict[str, Any] | None:
    """None for what the library would round: it reads floats, and keeps a step in 32 bits."""
    assert leaf.step is not None
    if max(leaf.step.numerator, leaf.step.denominator) > 10**6:
        return None
    schema = {"type": "integer" if leaf.is_integer else "number", "multipleOf": float(leaf.step)}
    for bound, name in (leaf.low, "Minimum"), (leaf.high, "Maximum"):
        if bound is not None:
            if abs(bound.value) >= 2**53:
                return None
            schema[f"exclusive{name}" if bound.is_open else name.lower()] = float(bound.value)
    return schema


def _string_schema(leaf: Text) -> dict[str, Any] | None:
    if leaf.other_names or leaf.other_patterns:
        return None
    parts: list[dict[str, Any]] = [{"minLength": leaf.least}]
    parts += [] if leaf.most is None else [{"maxLength": leaf.most}]
    parts += ({"pattern": p} for p in (*leaf.patterns, *format_patterns(leaf, is_lenient=False)))
    return {"type": "string", "allOf": parts}


class Gbnf(Notation):
    max_tracked = 4

    @classmethod
    def of(cls, grammar: GrammarSpec, node: Embedded) -> str:
        start = (notation := cls()).add(grammar, node)
        rules = {"root": start} | notation.rules
        return "".join(f"{name} ::= {body}\n" for name, body in rules.items())

    def terminal(self, node: Expression) -> str:
        return self.rule(self._followed(node, ""))

    def _followed(self, node: Expression, rest: str) -> str:
        """A repeat of words as rules that each end by calling the next.

        xgrammar tries a token anew for each mask if the token runs past the end of a rule.
        """
        if not _has_repeat_of_words(node):
            return f"{as_gbnf(node)} {rest}"
        if isinstance(node, Sequence):
            for has_repeat, run in groupby(reversed(node.parts), _has_repeat_of_words):
                parts = list(run)
                for part in parts if has_repeat else [sequence(*reversed(parts))]:
                    rest = self._followed(part, rest)
            return rest
        end = self.rule(rest or '""')
        if isinstance(node, Choice):
            return self.rule(" | ".join(self._followed(option, end) for option in node.options))
        assert isinstance(node, Repeat)
        if max(node.least, node.most or 0) > _MAX_UNROLLED:
            return f"{as_gbnf(node)} {rest}"
        start = end
        if node.most is None:
            start = self.declare()
            self.rules[start] = f"{end} | {self._once(node.body, start)}"
        for _ in range((node.most or 0) - node.least):
            start = self.rule(f"{end} | {self._once(node.body, start)}")
        for _ in range(node.least):
            start = self.rule(self._once(node.body, start))
        return start

    def _once(self, body: Expression, rest: str) -> str:
        return " | ".join(self._followed(way, rest) for way in getattr(body, "options", [body]))


def _has_repeat_of_words(root: Expression) -> bool:
    return any(
        isinstance(inner, Chars) and inner & _LOWER_CASE == _LOWER_CASE
        for node in nodes(root)
        if isinstance(node, Repeat)
        for inner in nodes(node)
    )


class Regex(Notation):
    """Its libraries pay for each state of the automaton, so it has few spellings."""

    has_escapes = False
    spaces = optional(text(" "))

    @classmethod
    def parts(cls, grammar: GrammarSpec, document: Any) -> list[str]:
        """Regexes that call one another by their index, as `(?7)`. The last is the whole."""
        start = (notation := cls()).add(grammar, Embedded("json", document))
        return [
            re.sub(r"(?i)json(\d+)", r"(?\1)", body).replace(" ", "")
            if name.startswith("json")
            else body
            for name, body in [*notation.rules.items(), ("json", start)]
        ]

    @classmethod
    def of(cls, grammar: GrammarSpec, document: Any) -> str:
        parts = cls.parts(grammar, document)

        @cache
        def inlined(index: int) -> str:
            return re.sub(r"\(\?(\d+)\)", lambda call: f"({inlined(int(call[1]))})", parts[index])

        return inlined(-1)

    def terminal(self, node: Expression) -> str:
        return self.rule(as_regex(node), "JSON")

    def separated(self, item: str, comma: str, least: int, most: int | None) -> str:
        """In this order the last item shares its states with the others."""
        if most == 1:
            return item
        return f"({item} {comma}){counted(max(least - 1, 0), most and most - 1)} {item}"

    def string(self, strings: Strings, any_escape: bool, is_lenient: bool) -> str:
        if not strings.is_free and (strings.most or 0) > _MAX_REGEX_LENGTH:
            strings = replace(strings, most=max(_MAX_REGEX_LENGTH, strings.least))
        return super().string(strings, any_escape, is_lenient)

    def shaped(self, root: Value) -> Value:
        """Beside named properties, other keys would take most of the states."""
        prune(root, lambda leaf: True)  # or a recursion without end would pass for a deep one
        for value in reachable(root):
            for case in value.cases:
                if isinstance(case, Object) and case.properties and not case.least_others:
                    case.others[:] = [(key, inner) for key, inner in case.others if key.patterns]
        return unrolled(root, _MAX_REGEX_RETURNS)
