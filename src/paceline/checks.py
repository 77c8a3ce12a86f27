"""Checks of single request values. Each returns a plain Python value or names the field."""

import reprlib
from numbers import Integral, Real
from typing import Any

from paceline.exceptions import ValidationError

INT64_MAX = 2**63 - 1
FLOAT32_MAX = 3.4028234e38


def shown(value: object) -> str:
    """A short, printable form of any value, for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def wrong(name: str, expected: str, value: object, subject: str = "") -> ValidationError:
    """`subject` words a part of the field, as in "Each of stop"."""
    message = f"{subject or name} must be {expected}, but got {shown(value)}."
    return ValidationError(message, parameter=name)


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def is_number(value: object) -> bool:
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


def integer(name: str, value: Any, low: int, high: int = INT64_MAX) -> int:
    if not is_integer(value) or not low <= value <= high:
        unbounded = high == INT64_MAX and not (is_integer(value) and value > high)
        bounds = f"of at least {low}" if unbounded else f"from {low} to {high}"
        raise wrong(name, f"an integer {bounds}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """With `above`, `low` itself is refused. NaN fails every comparison."""
    if not is_number(value) or not low <= value <= high or (above and value == low):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise wrong(name, f"a number {bounds}", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise wrong(name, "true or false", value)
    return value


def unicode_text(name: str, value: str) -> str:
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValidationError(
                f"{name} holds a lone surrogate at character {error.start}. Send valid Unicode.",
                parameter=name,
            ) from None
    return value


def short_text(name: str, value: Any, most: int, subject: str = "") -> str:
    if not isinstance(value, str) or not 0 < len(value) <= most:
        raise wrong(name, f"a string of 1 to {most} characters", value, subject)
    return unicode_text(name, str.__str__(value))


def items(name: str, value: Any, most: int) -> list[Any]:
    """A list, from any of the usual containers or an array."""
    if getattr(value, "ndim", None) == 1:
        value = value.tolist()
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise wrong(name, "a list", value)
    at_most(name, len(value), most)
    return list(value)


def at_most(name: str, count: int, most: int) -> None:
    if count > most:
        raise ValidationError(
            f"{name} has {count} items, but the limit is {most}. Send fewer.", parameter=name
        )


def unsupported(name: str, value: object) -> None:
    """Refuse a vLLM feature that paceline lacks, if it is in use."""
    if value is not None:
        raise ValidationError(f"paceline does not support {name}. Leave it out.", parameter=name)
