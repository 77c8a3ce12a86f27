"""The text of strings, numbers and constants, as regular languages."""

import json
from dataclasses import replace
from functools import lru_cache

from paceline.grammar.regular import numbers
from paceline.grammar.regular.expressions import (
    Chars,
    Choice,
    Expression,
    Repeat,
    choice,
    nodes,
    text,
)
from paceline.grammar.regular.patterns import Unreadable, parse
from paceline.grammar.regular.strings import Strings
from paceline.grammar.schema import formats
from paceline.grammar.schema.fitting import exactly
from paceline.grammar.schema.values import Number, Reading, Text


def scalar(source: str, is_lenient: bool) -> Expression:
    """For the JSON text of a constant that is no string."""
    if is_lenient and source[-1].isdigit():
        bound = numbers.Bound(exactly(json.loads(source)))
        return choice(text(source), numbers.number(bound, bound, False, is_wide=True))
    return text(source)


@lru_cache(1024)
def number(leaf: Number, is_lenient: bool) -> Expression:
    if leaf.step is not None:
        return numbers.multiples(leaf.low, leaf.high, leaf.step)
    return numbers.number(leaf.low, leaf.high, leaf.is_integer, is_wide=is_lenient)


@lru_cache(1024)
def strings(leaf: Text, reading: Reading) -> Strings | None:
    """Decoded, and None if there are none. A lenient reading skips what it cannot read."""
    # A format gives way to a pattern that contradicts it, as Zod's for a time does.
    may_yield = leaf.formats and (leaf.patterns or not formats.FORMATS.issuperset(leaf.formats))
    for candidate in [leaf, replace(leaf, formats=())] if may_yield else [leaf]:
        for spans in [True, False] if reading.is_literal and leaf.patterns else [False]:
            if not (found := _strings(candidate, reading.is_lenient, spans)).is_empty():
                return found
    return None


def format_patterns(leaf: Text, is_lenient: bool) -> list[str]:
    if is_lenient:
        known = {} if leaf.patterns else formats.WIDE_FORMAT_PATTERNS
    elif leaf.most == formats.WEB_ADDRESS_LENGTH:
        known = formats.FORMAT_PATTERNS | {"uri": formats.WEB_ADDRESS}
    else:
        known = formats.FORMAT_PATTERNS
    return [f"^({known[name]})$" for name in leaf.formats if name in known]


def _strings(leaf: Text, is_lenient: bool, spans: bool) -> Strings:
    found = Strings(leaf.least, leaf.most, leaf.other_names)
    required = [*format_patterns(leaf, is_lenient), *leaf.patterns]
    for pattern, must_match in [(p, True) for p in required] + [
        (p, False) for p in leaf.other_patterns
    ]:
        try:
            node = parse(pattern, is_lenient == must_match)
            if must_match:
                found.require(node, spans and not _is_fixed(node), is_lenient)
            else:
                found.forbid(node)
        except Unreadable:
            if not is_lenient:
                raise
    return found


def _is_fixed(pattern: Expression) -> bool:
    """Such a pattern names how a string starts or ends, or what it holds."""
    return not any(
        isinstance(node, Repeat | Choice)
        or (isinstance(node, Chars) and [b - a for a, b in node.ranges] != [0])
        for node in nodes(pattern)
    )
