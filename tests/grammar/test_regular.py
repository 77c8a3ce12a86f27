"""Patterns and ranges as plain expressions, against Python's `re` and `Fraction`."""

import itertools
import random
import re
from fractions import Fraction

import pytest

from paceline.grammar.regular import numbers
from paceline.grammar.regular.expressions import NOTHING
from paceline.grammar.regular.numbers import Bound
from paceline.grammar.regular.patterns import Unreadable, parse
from paceline.grammar.regular.strings import Strings
from paceline.grammar.regular.writing import as_regex

TEXTS = ["".join(word) for size in range(6) for word in itertools.product("ab.", repeat=size)]


def matcher(node):
    return re.compile("(?!)" if node == NOTHING else as_regex(node)).fullmatch


def random_pattern(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(["a", "b", ".", r"\.", "[ab]", "[^a]", r"\w", r"\W", "^", "(?i:A)"])
    one, other = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    counts = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}"])
    ahead = f"(?{rng.choice('=!')}{one}{rng.choice(['', '$'])})"
    return rng.choice(
        [one + other, one + other, f"({one}|{other})", f"({one}){counts}", ahead + other]
    )


def test_a_pattern_keeps_its_meaning_and_lengths_only_narrow_it():
    rng = random.Random(0)
    for _ in range(150):
        pattern = rng.choice(["", "^"]) + random_pattern(rng) + rng.choice(["", "$"])
        least, most = rng.choice([(0, None), (0, None), (2, None), (0, 3), (3, 4)])
        (strings := Strings(least, most)).require(parse(pattern), is_wide=True)
        valid = {t for t in TEXTS if re.search(pattern, t) and least <= len(t) <= (most or 9)}
        if strings.is_empty():
            assert not valid, pattern
            continue
        exact = set(filter(matcher(strings.counted()), filter(matcher(strings.joined()), TEXTS)))
        assert exact == valid, pattern
        narrowed = strings.narrowed()
        assert narrowed != NOTHING and set(filter(matcher(narrowed), TEXTS)) <= valid, pattern


@pytest.mark.parametrize("pattern", ["(a", "a)", "[a", "a\\", r"(a)\1", "(?<=a)b", "[b-a]", "*"])
def test_a_pattern_that_cannot_be_read_says_so(pattern):
    with pytest.raises(Unreadable):
        parse(pattern)


def test_where_dialects_disagree_only_the_wide_reading_allows_both():
    patterns = r"\w", r"[^\W]", r"\W", r"[^\w]", r"\p{Lu}", r"\p{L}", r"\P{L}", r"[^\p{C}]"
    narrow, wide = ([p for p in patterns if matcher(parse(p, w))("é")] for w in (False, True))
    assert narrow == [r"\W", r"[^\w]", r"\p{L}", r"[^\p{C}]"]
    assert wide == [pattern for pattern in patterns if pattern != r"\P{L}"]


def random_range(rng):
    def value():
        return Fraction(
            rng.choice([0, rng.randint(-30, 30), rng.randint(-3000, 3000)]),
            rng.choice([1, 1, 10, 1000]),
        )

    ends = sorted([value(), value()])
    return [rng.choice([None, Bound(end), Bound(end), Bound(end, True)]) for end in ends]


def is_within(value, low, high):
    is_above = not low or value > low.value or (value == low.value and not low.is_open)
    return is_above and (
        not high or value < high.value or (value == high.value and not high.is_open)
    )


def values_near(rng, *bounds):
    centres = [Fraction(0), *(bound.value for bound in bounds if bound)]
    offsets = [
        Fraction(rng.randint(-12, 12), 10**places) * 10 for places in range(6) for _ in "abc"
    ]
    return [centre + offset for centre in centres for offset in (0, *offsets)]


def written(value):
    return f"{float(value):.5f}".rstrip("0").rstrip(".")


def test_a_range_holds_exactly_its_numbers():
    rng = random.Random(0)
    for _ in range(200):
        (low, high), is_integer = random_range(rng), rng.random() < 0.4
        narrow, wide = (matcher(numbers.number(low, high, is_integer, w)) for w in (False, True))
        for value in values_near(rng, low, high):
            is_valid = is_within(value, low, high) and (not is_integer or value.denominator == 1)
            assert bool(narrow(written(value))) == bool(wide(written(value))) == is_valid
            if value and not is_integer:
                assert bool(wide(f"{float(value):.9e}")) == is_valid, (low, high, value)


@pytest.mark.parametrize("step", ["5", "20", "7", "0.25", "0.01", "0.0001", "1.5"])
def test_multiples_in_a_range(step):
    rng, step = random.Random(step), Fraction(step)
    for _ in range(12):
        low, high = random_range(rng)
        allows = matcher(numbers.multiples(low, high, step))
        for near in values_near(rng, low, high):
            for value in near, near // step * step:
                is_valid = is_within(value, low, high) and value % step == 0
                if not is_valid or abs(value) < 1000 or 100 % step == 0:
                    assert bool(allows(written(value))) == is_valid, (low, high, value)
