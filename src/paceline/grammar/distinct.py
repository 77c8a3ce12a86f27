"""Keeps the items of a set apart, and the keys that count toward `minProperties`.

No grammar can compare one part of its text with another, so this follows the JSON beside the
grammar. The grammar gives each string and integer one spelling, and texts are compared as bytes.
"""

import json
import re
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

from paceline.grammar.backends.base import Matcher, MatcherFactory
from paceline.grammar.schema import Reading, read
from paceline.grammar.schema.values import Array, Object, Value, has_distinct_parts, is_distinct
from paceline.grammar.vocabulary import TokenSet, Vocabulary, token_set
from paceline.messages import GrammarSpec

_QUOTE, _BACKSLASH = b'"\\'


class _Container(NamedTuple):
    outer: "_Container | None"
    cases: tuple[Array | Object, ...]  # that it may be of
    is_array: bool
    is_distinct: bool
    seen: frozenset[bytes] = frozenset()
    position: int = 0
    key: bytes | None = None  # once it is whole, until the next comma


class _Place(NamedTuple):
    container: _Container
    text: bytes = b""  # of the string, number or literal that is open
    is_escaped: bool = False
    is_awaiting: bool = False  # a comma has been written, and nothing of what follows it

    @property
    def is_compared(self) -> bool:
        return self.container.is_distinct and self.container.key is None

    @property
    def may_repeat(self) -> bool:
        """Whether the open item is the beginning of an earlier one."""
        is_open = self.is_compared and (self.text or self.is_awaiting)
        return bool(is_open) and any(item.startswith(self.text) for item in self.container.seen)


def values_to_compare(grammar: GrammarSpec) -> Value | None:
    """Those of the grammar's schema, if any of them has parts that must differ."""
    if grammar.form != "json" or not re.search("uniqueItems|minProperties", grammar.source):
        return None
    reading = Reading(False, grammar.closed_objects, is_literal=True, compares_parts=True)
    root = read(json.loads(grammar.source), reading)
    return root if has_distinct_parts(root) else None


def keeping_distinct(
    new_matcher: MatcherFactory, root: Value, vocabulary: Vocabulary
) -> MatcherFactory:
    """The grammar must allow its text in any tokens, since single bytes are tried on it."""
    tokens = _Tokens(vocabulary)
    start = _Place(_Container(None, (Array([], root),), is_array=True, is_distinct=False))
    return lambda: _Distinct(new_matcher(), start, tokens)


class _Tokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.texts = vocabulary.texts
        self.ids: dict[bytes, list[int]] = {}
        for token_id, text in enumerate(self.texts):
            self.ids.setdefault(text, []).append(token_id)
        self.bytes = token_set(i for i, text in enumerate(self.texts) if len(text) == 1)
        # Those that may end or begin an item: in a string, outside one, and where no set is open.
        self.in_string = self._with(rb'"')
        self.outside = self._with(rb'^\s*(?:[-\d"ntf]|$)|[,\]}]')
        self.elsewhere = self._with(rb"(?s)[\]\[{}].*,")

    def _with(self, shape: bytes) -> list[int]:
        return list(compress(range(len(self.texts)), map(re.compile(shape).search, self.texts)))


class _Distinct(Matcher):
    def __init__(self, inner: Matcher, start: _Place, tokens: _Tokens) -> None:
        self._inner = inner
        self._tokens = tokens
        self._places = [start]
        self._has_way_on: dict[_Place, bool] = {}  # for the item that is open

    def allowed(self) -> TokenSet:
        allowed, place = self._inner.allowed(), self._places[-1]
        packed = allowed.to_bytes(len(self._tokens.texts) // 8 + 8, "little")
        suspects = (i for i in self._suspects(place) if packed[i >> 3] >> (i & 7) & 1)
        return allowed & ~token_set(i for i in suspects if not self._can_follow(place, i))

    def can_end(self) -> bool:
        return self._inner.can_end()

    def accept(self, token_id: int) -> bool:
        place = _after(self._places[-1], self._tokens.texts[token_id])
        # It refuses what the mask does, such as a repeated number that can take no more digits.
        if place is None or not self._can_follow(self._places[-1], token_id):
            return False
        if not self._inner.accept(token_id):
            return False
        if place.container != self._places[-1].container:
            self._has_way_on.clear()
        self._places.append(place)
        return True

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)
        del self._places[-count:]
        self._has_way_on.clear()

    def _suspects(self, place: _Place) -> set[int]:
        tokens = self._tokens
        if not place.container.is_distinct:
            return set(tokens.elsewhere)
        found = set(tokens.in_string if place.text.startswith(b'"') else tokens.outside)
        for item in place.container.seen:
            if item.startswith(place.text):
                rest = item[len(place.text) :]
                found.update(*(tokens.ids.get(rest[:n], ()) for n in range(1, len(rest) + 1)))
        return found

    def _can_follow(self, place: _Place, token_id: int) -> bool:
        """It repeats nothing, and the grammar leaves a way on from it that repeats nothing."""
        following = _after(place, self._tokens.texts[token_id])
        if following is None or not following.may_repeat:
            return following is not None
        if following not in self._has_way_on:
            self._has_way_on[following] = False  # whitespace leads back here
            if self._inner.accept(token_id):
                ways = _members(self._inner.allowed() & self._tokens.bytes)
                self._has_way_on[following] = any(self._can_follow(following, i) for i in ways)
                self._inner.rollback(1)
        return self._has_way_on[following]


def _members(tokens: TokenSet) -> Iterator[int]:
    while tokens:
        yield (last := tokens.bit_length() - 1)
        tokens ^= 1 << last


def _after(place: _Place, text: bytes) -> _Place | None:
    """None if the text repeats an item or a key."""
    container, item, is_escaped, is_awaiting = place
    for byte in text:
        is_whole, is_string = False, item.startswith(b'"')
        if is_string:
            is_whole = byte == _QUOTE and not is_escaped
            is_escaped = byte == _BACKSLASH and not is_escaped
        is_content = is_string or byte not in b",:[]{} \t\r\n"
        if is_content:
            item, is_awaiting = item + bytes([byte]), False
        if is_whole or (item and not is_content):
            if container.is_distinct and container.key is None:
                if item in container.seen:
                    return None
                container = container._replace(seen=container.seen | {item})
            if not container.is_array and container.key is None:
                container = container._replace(key=item)
            item = b""
        if is_content:
            continue
        if byte in b"[{":
            container, is_awaiting = _opened(container, byte == ord("[")), False
        elif byte in b"]}":
            container = container.outer or container
        elif byte == ord(","):
            container, is_awaiting = (
                container._replace(position=container.position + 1, key=None),
                True,
            )
    return _Place(container, item, is_escaped, is_awaiting)


def _opened(outer: _Container, is_array: bool) -> _Container:
    values: list[Value] = []
    for case in outer.cases:
        if isinstance(case, Array):
            values.append(
                case.prefix[outer.position] if outer.position < len(case.prefix) else case.rest
            )
        elif (name := json.loads(outer.key or b'""', strict=False)) in case.properties:
            values.append(case.properties[name])
        else:
            values += (value for _, value in case.others)
    kind = Array if is_array else Object
    found = (case for value in values for case in value.cases if isinstance(case, Array | Object))
    cases = tuple(dict.fromkeys(case for case in found if isinstance(case, kind)))
    return _Container(outer, cases, is_array, any(map(is_distinct, cases)))
