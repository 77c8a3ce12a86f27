"""From the bytes of a request to its typed form, within the stated limits."""

import re
from codecs import BOM_UTF8
from typing import Any, SupportsInt, TypeVar

import msgspec
import numpy as np

from paceline.server import limits
from paceline.server.errors import ApiError, SchemaError
from paceline.server.unsupported import Refusals, refuse_unsupported

T = TypeVar("T")

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_FIELD_IN_ERROR = re.compile(r"`\$\.([\w.]+)|required field `(\w+)`$")


def check_size(num_bytes: int, is_form: bool = False) -> None:
    if num_bytes > (most := limits.MAX_FORM_BYTES if is_form else limits.MAX_BODY_BYTES):
        raise ApiError(413, f"The request is over the limit of {most:,} bytes.")


def decode_object(data: bytes | bytearray) -> dict[str, Any]:
    check_size(len(data))
    _check_shape(data)
    try:
        return msgspec.json.decode(data.removeprefix(BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SchemaError(f"The request is not a JSON object in UTF-8: {error}") from None


def parse(body: dict[str, Any], schema: type[T], refusals: Refusals) -> T:
    """A null field counts as omitted, and fields that no API defines are ignored."""
    refuse_unsupported(body, refusals)
    given = {name: value for name, value in body.items() if value is not None}
    try:
        return msgspec.convert(given, schema, strict=False)
    except msgspec.ValidationError as error:
        match = _FIELD_IN_ERROR.search(str(error))
        raise SchemaError(str(error), (match[1] or match[2]) if match else None) from None


def _check_shape(data: bytes | bytearray) -> None:
    """Measure the JSON without parsing it, which is what the limits guard."""
    is_short = len(data) <= limits.MAX_JSON_PARTS
    if is_short and data.count(b"[") + data.count(b"{") <= limits.MAX_JSON_DEPTH:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]  # outside strings
    brackets = marks[marks != ord(",")]
    _check_count(len(marks) - len(brackets) + 1, limits.MAX_JSON_VALUES, "values")
    num_parts = (np.count_nonzero(is_quote) + len(brackets)) // 2
    _check_count(num_parts, limits.MAX_JSON_PARTS, "strings, arrays and objects")
    steps = np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1)
    _check_count(steps.cumsum().max(initial=0), limits.MAX_JSON_DEPTH, "levels of nesting")


def _check_count(count: SupportsInt, limit: int, what: str) -> None:
    if int(count) > limit:
        raise SchemaError(f"The request's JSON is over the limit of {limit:,} {what}.")
