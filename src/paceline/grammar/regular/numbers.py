"""Ranges of numbers, as plain expressions of their JSON text."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from paceline.grammar.regular.automata import all_of, plain
from paceline.grammar.regular.expressions import (
    DIGIT,
    EMPTY,
    NOTHING,
    Expression,
    choice,
    one_of,
    optional,
    repeat,
    sequence,
    text,
)
from paceline.grammar.regular.patterns import parse

_MAX_MULTIPLES = 1000  # that are listed one by one
_DIGITS = "0123456789abcdef"
_FRACTION = parse(r"(\.\d+)?")
_UNSIGNED = parse(r"(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_NO_FRACTION = parse(r"(\.0+)?")


class Bound(NamedTuple):
    value: Fraction  # a finite decimal
    is_open: bool = False


_ZERO = Bound(Fraction(0))


def number(low: Bound | None, high: Bound | None, is_integer: bool, is_wide: bool) -> Expression:
    """The wide form also has -0, 1.0 for an integer, and exponents within a range."""

    def unsigned(low: Bound, high: Bound | None) -> Expression:
        if not is_integer and high is None and low == _ZERO:
            return _UNSIGNED
        if is_integer:
            digits = _integers(_first_multiple(low, 1), high and _last_multiple(high, 1))
            digits = sequence(digits, _NO_FRACTION if is_wide else EMPTY)
        else:
            digits = _decimals(low, high)
        return choice(digits, _scientific(low, high, is_integer) if is_wide else NOTHING)

    has_minus_zero = is_wide or (low is None and not is_integer)
    above, below = _sides(low, high, has_minus_zero)
    return choice(unsigned(*above), sequence(text("-"), unsigned(*below)))


def multiples(low: Bound | None, high: Bound | None, step: Fraction) -> Expression:
    """All of them if the step divides a power of ten into few parts, or else those nearest 0."""
    above, below = (_unsigned_multiples(*side, step) for side in _sides(low, high, False))
    return choice(above, sequence(text("-"), below))


def numerals(low: int, high: int, width: int, base: int = 10) -> Expression:
    """With zeros in front, to `width` digits."""
    options = []
    while low <= high:
        num_free = 0
        while num_free + 1 < width and low % (size := base ** (num_free + 1)) == 0:
            if low + size - 1 > high:
                break
            num_free += 1
        size = base**num_free
        *prefix, first = (low // base**place % base for place in range(width - 1, num_free - 1, -1))
        count = min(base - first, (high - low + 1) // size)
        parts = [*(_digits(d, d) for d in prefix), _digits(first, first + count - 1)]
        options.append(sequence(*parts, repeat(_digits(0, base - 1), num_free, num_free)))
        low += count * size
    return choice(*options)


def _digits(first: int, last: int) -> Expression:
    return one_of((letters := _DIGITS[first : last + 1]) + letters.upper())


def _sides(
    low: Bound | None, high: Bound | None, has_minus_zero: bool
) -> Iterator[tuple[Bound, Bound | None]]:
    """The range of magnitudes without a sign, and then with one."""
    yield max(low or _ZERO, _ZERO), high
    zero = Bound(Fraction(0), not has_minus_zero)
    least = max(Bound(-high.value, high.is_open), zero) if high else zero
    yield least, low and Bound(-low.value, low.is_open)


def _first_multiple(low: Bound, step: Fraction | int) -> int:
    """In steps, as is the last."""
    return math.floor(low.value / step) + 1 if low.is_open else math.ceil(low.value / step)


def _last_multiple(high: Bound, step: Fraction | int) -> int:
    return -_first_multiple(Bound(-high.value, high.is_open), step)


def _integers(low: int, high: int | None) -> Expression:
    if high is not None and high < low:
        return NOTHING
    width = len(str(low))
    if high is not None and len(str(high)) == width:
        return numerals(low, high, width)
    last = None if high is None else len(str(high))
    between = sequence(_digits(1, 9), repeat(DIGIT, width, last and last - 2))
    longest = numerals(10 ** (last - 1), high, last) if high and last else NOTHING
    return choice(numerals(low, 10**width - 1, width), between, longest)


def _decimals(low: Bound, high: Bound | None) -> Expression:
    first, start = math.floor(low.value), _fractions_from(low)
    if high is None:
        rest = sequence(_integers(first + 1, None), _FRACTION)
        return choice(sequence(text(str(first)), start), rest)
    if high.value < low.value:
        return NOTHING
    last, end = math.floor(high.value), _fractions_up_to(high)
    if first == last:
        return sequence(text(str(first)), plain(all_of([start, end], [])))
    between = sequence(_integers(first + 1, last - 1), _FRACTION)
    return choice(sequence(text(str(first)), start), between, sequence(text(str(last)), end))


def _fraction_digits(value: Fraction) -> str:
    digits = ""
    while value := value % 1 * 10:
        digits += str(math.floor(value))
    return digits


def _fractions_from(low: Bound) -> Expression:
    """What may follow the bound's whole part."""
    digits = _fraction_digits(low.value)
    if not digits and not low.is_open:
        return _FRACTION
    ways = [sequence(text(digits[:i]), _digits(int(d) + 1, 9)) for i, d in enumerate(digits)]
    ways.append(sequence(text(digits), parse("0*[1-9]") if low.is_open else EMPTY))
    return sequence(text("."), choice(*ways), repeat(DIGIT))


def _fractions_up_to(high: Bound) -> Expression:
    digits = _fraction_digits(high.value)
    if not digits:
        return NOTHING if high.is_open else _NO_FRACTION
    ways = [NOTHING if high.is_open else sequence(text(digits), parse("0*"))]
    for index, digit in enumerate(digits):
        lower = sequence(_digits(0, int(digit) - 1), repeat(DIGIT))
        ways.append(sequence(text(digits[:index]), optional(lower) if index else lower))
    return optional(text("."), choice(*ways))


def _scientific(low: Bound, high: Bound | None, is_integer: bool) -> Expression:
    """With one digit before the point. Otherwise any number could be begun, and then scaled."""
    if is_integer:
        low = max(low, Bound(Fraction(1)))
    if high and (high.value <= 0 or high.value < low.value):
        return NOTHING

    def scaled(first: int | None, last: int | None, mantissas: Expression) -> Expression:
        above = _integers(max(first or 0, 0), last)
        below = _integers(max(-(last or 0), 1), None if first is None else -first)
        zeros = parse("0*")
        signed = choice(sequence(parse(r"\+?"), zeros, above), sequence(text("-"), zeros, below))
        return sequence(mantissas, one_of("eE"), signed)

    def mantissas(low: Bound, high: Bound) -> Expression:
        if not is_integer:
            return _decimals(low, high)
        return sequence(_integers(_first_multiple(low, 1), _last_multiple(high, 1)), _NO_FRACTION)

    one, ten = Bound(Fraction(1)), Bound(Fraction(10), True)
    first, last = (_exponent(end.value) if end and end.value else None for end in (low, high))
    inner = None if first is None else first + 1, None if last is None else last - 1
    options = [scaled(*inner, mantissas(one, ten))]
    for power in {first, last}:
        if power is not None:
            scale = Fraction(10) ** power
            least = Bound(low.value / scale, low.is_open) if power == first else one
            most = Bound(high.value / scale, high.is_open) if high and power == last else ten
            options.append(scaled(power, power, mantissas(least, most)))
    return choice(*options)


def _exponent(value: Fraction) -> int:
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess - (value < Fraction(10) ** guess)


def _unsigned_multiples(low: Bound, high: Bound | None, step: Fraction) -> Expression:
    def listed(first: int, last: int) -> Expression:
        values = (count * step for count in range(first, min(last + 1, first + _MAX_MULTIPLES)))
        return choice(*(text(str(math.floor(value)) + _point(value)) for value in values))

    first, last = _first_multiple(low, step), high and _last_multiple(high, step)
    # Multiples end alike in each block of 10 ** width, so whole blocks share their endings.
    width = next((n for n in range(7) if 10**n % step == 0), None)
    if width is None or (per_block := 10**width // step) > _MAX_MULTIPLES:
        if step.numerator == 1 and str(step.denominator).strip("0") == "1":
            few_places = parse(rf"\d+(\.\d{{1,{len(str(step.denominator)) - 1}}})?")
            return plain(all_of([_decimals(low, high), few_places], []))
        return listed(first, first + _MAX_MULTIPLES if last is None else last)
    start = max(1, -(-first // per_block))
    end = None if last is None else (last + 1) // per_block
    if last is not None and end is not None and end <= start:
        return choice(
            listed(first, min(last, start * per_block - 1)), listed(start * per_block, last)
        )
    values = (count * step for count in range(per_block))
    endings = (str(math.floor(value) + 10**width)[1:] + _point(value) for value in values)
    blocks = sequence(_integers(start, end and end - 1), choice(*map(text, endings)))
    after = NOTHING if last is None or end is None else listed(end * per_block, last)
    return choice(listed(first, start * per_block - 1), blocks, after)


def _point(value: Fraction) -> str:
    return f".{_fraction_digits(value)}".removesuffix(".")
