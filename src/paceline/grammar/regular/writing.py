"""Plain expressions as the text of a regex or of GBNF, and as they are spelled in a JSON string."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

from paceline.grammar.regular.expressions import (
    ANY,
    ASCII,
    EMPTY,
    Chars,
    Choice,
    Expression,
    Repeat,
    Sequence,
    chars,
    choice,
    one_of,
    repeat,
    sequence,
    text,
)
from paceline.grammar.regular.numbers import numerals

UNESCAPED = ANY - chars([(0, 31)]) - one_of('"\\')

_SHORT_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))


def quoted(node: Expression, any_escape: bool) -> Expression:
    return sequence(text('"'), in_json(node, any_escape), text('"'))


@lru_cache(4096)
def in_json(node: Expression, any_escape: bool) -> Expression:
    """What stands between the quotes. Without `any_escape`, only what JSON must escape is."""
    match node:
        case Chars():
            raw = node & UNESCAPED
            short = "".join(letter for c, letter in _SHORT_ESCAPES.items() if ord(c) in node)
            short += "/" * (any_escape and ord("/") in node)
            escapes: list[Expression] = [one_of(short)]
            if any_escape or not (raw.ranges or short):
                escapes.append(sequence(text("u"), choice(*_code_units(node))))
            return choice(raw, sequence(text("\\"), choice(*escapes)))
        case Sequence(parts):
            return sequence(*(in_json(part, any_escape) for part in parts))
        case Choice(options):
            return choice(*(in_json(option, any_escape) for option in options))
        case Repeat(body, least, most):
            return repeat(in_json(body, any_escape), least, most)
    raise TypeError(f"{node} is not plain")


def _code_units(node: Chars) -> Iterator[Expression]:
    """What follows the first \\u. A character past U+FFFF is a pair of surrogates."""

    def units(low: int, high: int, base: int = 0) -> Expression:
        return numerals(base + low, base + high, width=4, base=16)

    for low, high in node.ranges:
        yield units(low, min(high, 0xFFFF))
        low, high = max(low, 0x10000) - 0x10000, high - 0x10000
        while low <= high:  # a run of whole blocks of 1,024, or a part of one
            is_whole = low % 1024 == 0 and high - low >= 1023
            end = (high + 1) // 1024 * 1024 - 1 if is_whole else min(high, low | 1023)
            first, second = units(low >> 10, end >> 10, 0xD800), low % 1024
            yield sequence(first, text("\\u"), units(second, end % 1024, 0xDC00))
            low = end + 1


@lru_cache(4096)
def as_regex(node: Expression) -> str:
    """It is safe to join to another. Only letters, digits and syntax stand unescaped."""
    match node:
        case Chars():
            return _escaped(node.ranges[0][0]) if _is_single(node) else _class(node)
        case Sequence(parts):
            return "".join(map(as_regex, parts))
        case Choice(options):
            return f"(?:{'|'.join(map(as_regex, options))})"
        case Repeat(body, least, most):
            inner = as_regex(body) if isinstance(body, Chars | Choice) else f"(?:{as_regex(body)})"
            return inner + counted(least, most)
    raise TypeError(f"{node} is not plain")


@lru_cache(4096)
def as_gbnf(node: Expression) -> str:
    match node:
        case Chars():
            return f'"{as_regex(node)}"' if _is_single(node) else _class(node)
        case Sequence(parts):
            words = []
            for is_literal, run in groupby(parts, _is_single):
                items = list(map(as_regex if is_literal else as_gbnf, run))
                words += [f'"{"".join(items)}"'] if is_literal else items
            return " ".join(words) or '""'
        case Choice(options):
            some = " | ".join(as_gbnf(option) for option in options if option != EMPTY)
            return f"({some})" + "?" * (EMPTY in options)
        case Repeat(body, least, most):
            inner = as_gbnf(body) if isinstance(body, Chars) else f"({as_gbnf(body)})"
            return inner + counted(least, most)
    raise TypeError(f"{node} is not plain")


def counted(least: int, most: int | None) -> str:
    """The suffix that repeats something, in a regex, in GBNF and in Lark."""
    short = {(0, 1): "?", (0, None): "*", (1, None): "+"}
    return short.get((least, most), f"{{{least},{'' if most is None else most}}}")


def _is_single(node: Expression) -> bool:
    return isinstance(node, Chars) and [high - low for low, high in node.ranges] == [0]


def _class(node: Chars) -> str:
    """Negated only if it lacks nothing but ASCII, since xgrammar negates no more than that."""
    others = ~node
    is_negated = bool(others.ranges) and others & ASCII == others
    ranges = (others if is_negated else node).ranges
    items = (_escaped(low) + f"-{_escaped(high)}" * (high > low) for low, high in ranges)
    return f"[{'^' * is_negated}{''.join(items)}]"


def _escaped(code: int) -> str:
    if re.fullmatch(r"\w", chr(code), re.ASCII):
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
