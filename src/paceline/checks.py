"""Checks of single values, for requests and options. Each returns a plain value or names the field.

msgspec does the checking, from a type such as `Annotated[int, Meta(ge=1)]`. This module words the
error. A function among a type's annotations first turns other spellings into that type.
"""

import difflib
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from numbers import Integral, Real
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from paceline.exceptions import ConfigError, ValidationError

INT64_MAX = 2**63 - 1
FLOAT32_MAX = 3.4028234e38

_Checker = Callable[[str, Any, str], Any]  # takes the field's name, its value and a subject


def shown(value: object) -> str:
    """A short, printable form of any value, for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing."""
    close = difflib.get_close_matches(word[:100].lower(), known, 1) if isinstance(word, str) else []
    return f" Did you mean {close[0]!r}?" if close else ""


def wrong(name: str, expected: str, value: object, subject: str = "") -> ValidationError:
    """`subject` words a part of the field, as in "Each of stop"."""
    message = f"{subject or name} must be {expected}, but got {shown(value)}."
    return ValidationError(message, parameter=name)


@contextmanager
def of_options() -> Iterator[None]:
    """Within this block, a wrong value is a ConfigError, and not a request's ValidationError."""
    try:
        yield
    except ValidationError as error:
        raise ConfigError(str(error)) from None


def is_integer(value: object) -> bool:
    """NumPy's integers count, and booleans do not."""
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def is_number(value: object) -> bool:
    return type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))


def convert(name: str, value: Any, kind: Any, subject: str = "") -> Any:
    """`value` as the type `kind`."""
    return _checker(kind)(name, value, subject)


def integer(name: str, value: Any, low: int, high: int = INT64_MAX) -> int:
    if type(value) is int and low <= value <= high:  # every request makes a dozen of these calls
        return value
    converted: int = _integers(low, high)(name, value, "")
    if converted > high:  # msgspec takes no bound beyond 64 bits with a sign
        raise wrong(name, f"an integer from {low} to {high}", value)
    return converted


def number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    """With `above`, `low` itself is refused. So is NaN, always."""
    if type(value) is float and (low < value if above else low <= value) and value <= high:
        return value
    converted: float = _numbers(low, high, above)(name, value, "")
    return converted


def flag(name: str, value: Any) -> bool:
    return value if type(value) is bool else bool(convert(name, value, bool))


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = wrong(name, f"one of {', '.join(choices)}", value)
        raise ValidationError(f"{error}{did_you_mean(value, choices)}", parameter=name)
    return value


def short_text(name: str, value: Any, most: int, subject: str = "") -> str:
    return unicode_text(name, _texts(most)(name, value, subject))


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


def _built_in(value: Any) -> Any:
    """msgspec takes no NumPy scalars."""
    if is_number(value):
        return int(value) if is_integer(value) else float(value)
    return str.__str__(value) if isinstance(value, str) else value


@lru_cache(256)
def _checker(kind: Any) -> _Checker:
    # msgspec analyses a bare type on every call, and a Struct's fields only once.
    holder = msgspec.defstruct("Holder", [("value", kind)], array_like=True)
    spellings = list(filter(callable, getattr(kind, "__metadata__", ())))

    def check(name: str, value: Any, subject: str) -> Any:
        try:
            converted = value if type(value) in (int, float, bool, str) else _built_in(value)
            for respell in spellings:
                converted = respell(converted)
            return msgspec.convert((converted,), holder).value  # type: ignore[attr-defined]
        except (msgspec.ValidationError, OverflowError):
            raise wrong(name, _describe(kind, value), value, subject) from None

    return check


# These run for every request, and bounds are quicker to look up than types.
@lru_cache(256)
def _integers(low: int, high: int) -> _Checker:
    return _checker(Annotated[int, Meta(ge=low, le=high if high <= INT64_MAX else None)])


@lru_cache(256)
def _numbers(low: float, high: float, above: bool) -> _Checker:
    return _checker(Annotated[float, Meta(gt=low, le=high) if above else Meta(ge=low, le=high)])


@lru_cache(256)
def _texts(most: int) -> _Checker:
    described = f"a string of 1 to {most} characters"
    return _checker(Annotated[str, Meta(min_length=1, max_length=most, description=described)])


def _describe(kind: Any, value: Any) -> str:
    """A type in words: its `description`, or for numbers, their bounds."""
    if kind is bool:
        return "true or false"
    base, *notes = get_args(kind)
    meta = next(note for note in notes if isinstance(note, Meta))
    if meta.description:
        return meta.description
    if base is float:
        if meta.gt is not None:
            return f"a number above {meta.gt:g} and at most {meta.le:g}"
        return f"a number from {meta.ge:g} to {meta.le:g}"
    if meta.le is None or (meta.le == INT64_MAX and not (is_integer(value) and value > meta.le)):
        return f"an integer of at least {meta.ge}"
    return f"an integer from {meta.ge} to {meta.le}"
