"""From the bytes of a request to its typed form, within the stated limits."""

import re
from codecs import BOM_UTF8
from typing import Any, TypeVar

import msgspec
import numpy as np

from paceline.server import limits
from paceline.server.errors import ApiError, SchemaError
from paceline.server.unsupported import Refusals, refuse_unsupported

T = TypeVar("T")

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_FIELD_IN_ERROR = re.compile(r"`\$\.([\w.]+)|required field `(\w+)`$")


def check_size(num_bytes: int) -> None:
    if num_bytes > limits.MAX_BODY_BYTES:
        raise ApiError(413, f"The request is over the limit of {limits.MAX_BODY_BYTES:,} bytes.")


def decode_object(data: bytes) -> dict[str, Any]:
    check_size(len(data))
    _check_nesting(data)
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


def _check_nesting(data: bytes) -> None:
    """Measure the JSON's shape without parsing it, which is what the limits guard."""
    if data.count(b"[") + data.count(b"{") <= limits.MAX_JSON_DEPTH:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    in_string = np.logical_xor.accumulate(is_quote)
    brackets = marks[~(in_string | is_quote)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.count_nonzero(opens) > limits.MAX_JSON_CONTAINERS:
        raise SchemaError(
            f"The request is over the limit of {limits.MAX_JSON_CONTAINERS:,} arrays and objects."
        )
    steps = np.where(opens[: 2 * limits.MAX_JSON_CONTAINERS], 1, -1)
    if steps.cumsum().max(initial=0) > limits.MAX_JSON_DEPTH:
        raise SchemaError(f"The request nests past the limit of {limits.MAX_JSON_DEPTH} levels.")
