"""The nodes of a regular expression, and constructors that keep them simple."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeAlias

from msgspec import Struct

Ranges: TypeAlias = tuple[tuple[int, int], ...]  # of code points: inclusive, sorted and apart

_SCALARS: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # a surrogate is no character


class _Node(Struct, frozen=True, cache_hash=True):
    pass


class Chars(_Node, frozen=True):
    ranges: Ranges

    def __contains__(self, code: int) -> bool:
        return any(low <= code <= high for low, high in self.ranges)

    def __invert__(self) -> "Chars":
        return ANY - self

    def __and__(self, other: "Chars") -> "Chars":
        pairs = ((max(a, c), min(b, d)) for a, b in self.ranges for c, d in other.ranges)
        return Chars(tuple((low, high) for low, high in pairs if low <= high))

    def __or__(self, other: "Chars") -> "Chars":
        return chars([*self.ranges, *other.ranges])

    def __sub__(self, other: "Chars") -> "Chars":
        starts = [0, *(high + 1 for _, high in other.ranges)]
        ends = [*(low - 1 for low, _ in other.ranges), 0x10FFFF]
        return self & Chars(tuple(zip(starts, ends, strict=True)))


class Sequence(_Node, frozen=True):
    parts: tuple["Expression", ...]


class Choice(_Node, frozen=True):
    options: tuple["Expression", ...]


class Repeat(_Node, frozen=True):
    body: "Expression"
    least: int
    most: int | None


class Anchor(_Node, frozen=True):
    is_start: bool


class Ahead(_Node, frozen=True):
    body: "Expression"
    is_positive: bool


# A plain expression has no anchor and no look-ahead. Only a plain one can be written out.
Expression: TypeAlias = Chars | Sequence | Choice | Repeat | Anchor | Ahead

ANY = Chars(_SCALARS)
ASCII = Chars(((0, 127),))
DIGIT = Chars(((48, 57),))
ANY_TEXT = Repeat(ANY, 0, None)
EMPTY = Sequence(())  # matches the empty text
NOTHING = Choice(())  # matches no text


def chars(ranges: Iterable[tuple[int, int]]) -> Chars:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return Chars(tuple(merged)) & ANY


@lru_cache(4096)
def one_of(characters: str) -> Chars:
    return chars((ord(character), ord(character)) for character in characters)


def text(characters: str) -> Expression:
    return sequence(*map(one_of, characters))


def is_nothing(node: Expression) -> bool:
    return not node.ranges if isinstance(node, Chars) else node == NOTHING


def sequence(*parts: Expression) -> Expression:
    flat = [p for part in parts for p in (part.parts if isinstance(part, Sequence) else (part,))]
    if any(map(is_nothing, flat)):
        return NOTHING
    return flat[0] if len(flat) == 1 else Sequence(tuple(flat))


def choice(*options: Expression) -> Expression:
    flat = [o for option in options for o in getattr(option, "options", (option,))]
    kept = list(dict.fromkeys(option for option in flat if not isinstance(option, Chars)))
    if ranges := [pair for option in flat if isinstance(option, Chars) for pair in option.ranges]:
        kept.insert(0, chars(ranges))
    return kept[0] if len(kept) == 1 else Choice(tuple(kept))


def repeat(body: Expression, least: int = 0, most: int | None = None) -> Expression:
    if (most is not None and most < least) or (least and is_nothing(body)):
        return NOTHING
    if most == 0 or body == EMPTY or is_nothing(body):
        return EMPTY
    return body if least == most == 1 else Repeat(body, least, most)


def optional(*parts: Expression) -> Expression:
    return repeat(sequence(*parts), 0, 1)


def nodes(root: Expression) -> Iterator[Expression]:
    """Each different node, once."""
    seen, pending = set(), [root]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            match node:
                case Sequence(inner) | Choice(inner):
                    pending += inner
                case Repeat(body) | Ahead(body):
                    pending.append(body)


def is_plain(root: Expression) -> bool:
    return not any(isinstance(node, Anchor | Ahead) for node in nodes(root))


@lru_cache(4096)
def lengths(node: Expression) -> tuple[float, float]:
    """Those of the shortest match and the longest, which may be infinite."""
    match node:
        case Chars():
            return 1, 1
        case Sequence(parts):
            spans = list(map(lengths, parts))
            return sum(low for low, _ in spans), sum(high for _, high in spans)
        case Choice(options):
            spans = list(map(lengths, options)) or [(math.inf, 0)]
            return min(low for low, _ in spans), max(high for _, high in spans)
        case Repeat(body, least, most):
            low, high = lengths(body)
            return low * least, high and high * (math.inf if most is None else most)
    return 0, 0
