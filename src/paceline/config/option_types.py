"""The types of options, with the other spellings that vLLM takes for each."""

import dataclasses
import json
import os
import re
from collections.abc import Callable
from decimal import Decimal
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import Meta

from paceline import checks
from paceline.checks import INT64_MAX

Reader = Callable[[str, Any], Any]  # from an option's name and value, for what no type can say

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])")


def from_digits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 20 else value


def _from_size(value: Any) -> Any:
    """The text 8k is 8,000, and 8K is 8,192."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        base = 1000 if match[2].islower() else 1024
        return int(Decimal(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
    return from_digits(value)


def _from_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _from_json(value: Any) -> Any:
    """A copy of a dict that holds only JSON values, or the dict that a text spells."""
    try:
        return json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        return None


Count = Annotated[int, Meta(ge=1, le=INT64_MAX)]
Natural = Annotated[int, Meta(ge=0, le=INT64_MAX)]
Share = Annotated[float, Meta(gt=0, le=1)]
Seconds = Annotated[
    float, Meta(ge=0.01, le=3600, description="a number of seconds from 0.01 to 3600")
]
Size = Annotated[
    int,
    Meta(ge=1, le=INT64_MAX, description="a positive integer, or a size such as 8k or 8K"),
    _from_size,
]
Text = Annotated[
    str,
    Meta(pattern=r"\A[^\0\ud800-\udfff]+\Z", description="a non-empty string of valid text"),
    _from_path,
]
JsonObject = Annotated[dict[str, Any], Meta(description="a dict of JSON values"), _from_json]


def without_none(kind: Any) -> Any:
    """`X` for `X | None`."""
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def read_field(field: "dataclasses.Field[Any]", value: Any, prefix: str = "") -> Any:
    """Checks a value by its field's reader, if it has one, and otherwise by the field's type."""
    name, kind = prefix + field.name, without_none(field.type)
    if reader := field.metadata.get("read"):
        value = reader(name, value)
    if get_origin(kind) is Literal:
        return checks.choice(name, value, get_args(kind))
    return value if reader else checks.convert(name, value, kind)


def read_keys(name: str, value: Any, kind: Any) -> dict[str, Any]:
    """The keys that are set, from a dict, its JSON text or an instance of the dataclass `kind`."""
    given = dataclasses.asdict(value) if isinstance(value, kind) else value
    entries = checks.convert(name, {} if given == "" else given, JsonObject)
    known = {field.name: field for field in dataclasses.fields(kind)}
    for key in entries:
        checks.choice(f"Each key of {name}", key, tuple(known))
    return {
        key: read_field(known[key], entry, f"{name}.")
        for key, entry in entries.items()
        if entry not in (None, "")
    }


def read_with(reader: Reader) -> Any:
    """An optional key of such a dataclass."""
    return dataclasses.field(default=None, metadata={"read": reader})


def optional_text(name: str, value: Any) -> Any:
    return None if value == "" else checks.convert(name, value, Text)


def absolute_path(name: str, value: Any) -> str | None:
    path = optional_text(name, value)
    return None if path is None else os.path.abspath(os.path.expanduser(path))


def texts(name: str, value: Any) -> list[str] | None:
    values = value if isinstance(value, list | tuple) else [value]
    return [checks.convert(name, item, Text) for item in values] or None


def size_or_auto(name: str, value: Any) -> Any:
    return -1 if value in (-1, "-1", "auto") else checks.convert(name, value, Size)


def classes(name: str, value: Any) -> list[str | type]:
    if not isinstance(value, list | tuple) or not all(isinstance(v, str | type) for v in value):
        raise checks.wrong(name, "a list of classes or 'module:Class' names", value)
    return list(value)


def dtype_name(name: str, value: Any) -> Any:
    """Takes a torch.dtype too."""
    spelled = str(value).removeprefix("torch.")
    others = {"half": "float16", "fp16": "float16", "bf16": "bfloat16"}
    return (others | {"float": "float32", "fp32": "float32"}).get(spelled, spelled)


def quantization(name: str, value: object) -> str | None:
    """A checkpoint's own method may be named too, as in vLLM."""
    stored = ["awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "mxfp4"]
    stored += ["gpt_oss_mxfp4", "modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"]
    stored += ["gguf"]
    return None if value == "none" else checks.choice(name, value, ("int8", "int4", "fp8", *stored))


def model_impl(name: str, value: object) -> object:
    return "paceline" if value == "vllm" else value


def cache_type(name: str, value: object) -> object:
    return "fp8" if value == "fp8_e4m3" else value
