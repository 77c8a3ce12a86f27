"""Readers of option values. Each takes the spellings that vLLM takes, and returns one form."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from paceline.checks import INT64_MAX, is_integer, is_number, shown
from paceline.exceptions import ConfigError

Reader = Callable[[str, Any], Any]  # (the option's name, its value)

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])")


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing."""
    close = difflib.get_close_matches(word[:100].lower(), known, 1) if isinstance(word, str) else []
    return f" Did you mean {close[0]!r}?" if close else ""


def _wrong(name: str, expected: str, value: object, hint: str = "") -> ConfigError:
    return ConfigError(f"{name} must be {expected}, but got {shown(value)}.{hint}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong(name, "true or false", value)
    return value


def text(name: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value or re.search("[\0\ud800-\udfff]", value):
        raise _wrong(name, "a non-empty string of valid text", value)
    return value


def optional_text(name: str, value: Any) -> str | None:
    return None if value == "" else text(name, value)


def texts(name: str, value: Any) -> list[str] | None:
    values = value if isinstance(value, list | tuple) else [value]
    return [text(name, item) for item in values] or None


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise _wrong(name, f"one of {', '.join(choices)}", value, did_you_mean(value, choices))
    return value


def dtype_name(name: str, value: Any) -> Any:
    """Undo the other spellings of a type, a torch.dtype among them."""
    spelled = str(value).removeprefix("torch.")
    others = {"half": "float16", "fp16": "float16", "bf16": "bfloat16"}
    return (others | {"float": "float32", "fp32": "float32"}).get(spelled, spelled)


def integer(low: int, high: int = INT64_MAX) -> Reader:
    def read(name: str, value: Any) -> int:
        if not is_integer(value) or not low <= value <= high:
            bounds = f"of at least {low}" if high == INT64_MAX else f"from {low} to {high}"
            raise _wrong(name, f"an integer {bounds}", value)
        return int(value)

    return read


def size(name: str, value: Any) -> int:
    """A positive integer, or text such as "8k" (8,000) and "8K" (8,192)."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        base = 1000 if match[2].islower() else 1024
        value = int(Decimal(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
    elif isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    if not is_integer(value) or not 0 < value <= INT64_MAX:
        raise _wrong(name, "a positive integer, or a size such as 8k or 8K", value)
    return int(value)


def size_or_auto(name: str, value: Any) -> int:
    return -1 if value in (-1, "-1", "auto") else size(name, value)


def share(name: str, value: Any) -> float:
    if not is_number(value) or not 0 < value <= 1:
        raise _wrong(name, "a number above 0 and at most 1", value)
    return float(value)


def seconds(name: str, value: Any) -> float:
    if not is_number(value) or not 0.01 <= value <= 3600:
        raise _wrong(name, "a number of seconds from 0.01 to 3600", value)
    return float(value)


def json_object(name: str, value: Any) -> dict[str, Any]:
    try:
        copied = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        copied = None
    if not isinstance(copied, dict):
        raise _wrong(name, "a dict of JSON values", value)
    return copied


def classes(name: str, value: Any) -> list[str | type]:
    if not isinstance(value, list | tuple) or not all(isinstance(v, str | type) for v in value):
        raise _wrong(name, "a list of classes or 'module:Class' names", value)
    return list(value)


def quantization(name: str, value: object) -> str | None:
    """A checkpoint's own method may be named too, as in vLLM."""
    stored = "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors"
    return None if value == "none" else choice(name, value, ("int8", "int4", "fp8", *stored))


def model_impl(name: str, value: object) -> object:
    return "paceline" if value == "vllm" else value


def cache_type(name: str, value: object) -> object:
    return "fp8" if value == "fp8_e4m3" else value
