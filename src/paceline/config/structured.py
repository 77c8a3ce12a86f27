"""The keys of the options `structured_outputs_config` and `reasoning_config`."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from paceline.config import values

logger = logging.getLogger(__name__)

BACKENDS = ("guidance", "xgrammar", "outlines", "lm-format-enforcer")  # as `auto` tries them
GUIDED_OPTIONS = (
    "guided_decoding_backend",
    "guided_decoding_disable_any_whitespace",
    "guided_decoding_disable_additional_properties",
    "guided_decoding_disable_fallback",
)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsConfig:
    backend: str = "auto"
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    disable_fallback: bool = False
    reasoning_parser: str | None = None
    enable_in_reasoning: bool = False
    compile_timeout: float = 10.0  # seconds of processor time, for a grammar and for each mask


@dataclass(frozen=True, kw_only=True)
class ReasoningConfig:
    reasoning_start_str: str | None = None
    reasoning_end_str: str | None = None


def read_structured_outputs(name: str, value: Any) -> dict[str, Any]:
    readers: dict[str, values.Reader] = {
        "backend": lambda key, given: values.choice(key, given, ("auto", *BACKENDS)),
        "reasoning_parser": values.text,
        "compile_timeout": values.seconds,
    }
    return {
        key: readers.get(key, values.flag)(f"{name}.{key}", given)
        for key, given in _entries(name, value, StructuredOutputsConfig).items()
    }


def read_reasoning(name: str, value: Any) -> dict[str, Any]:
    entries = _entries(name, value, ReasoningConfig)
    return {key: values.text(f"{name}.{key}", given) for key, given in entries.items()}


def move_guided_options(options: dict[str, Any]) -> None:
    """Honour the options that older versions of vLLM had, such as guided_decoding_backend."""
    name = "structured_outputs_config"
    for old in GUIDED_OPTIONS:
        if (value := options.pop(old, None)) is not None:
            key = old.removeprefix("guided_decoding_")
            logger.warning("%s is deprecated. Use the key %s of %s.", old, key, name)
            options[name] = {key: value} | read_structured_outputs(name, options.get(name) or {})


def _entries(name: str, value: Any, kind: Any) -> dict[str, Any]:
    """The keys that are set, from a dict, its JSON text or an instance of `kind`."""
    given = dataclasses.asdict(value) if isinstance(value, kind) else value
    entries = values.json_object(name, {} if given == "" else given)
    known = tuple(field.name for field in dataclasses.fields(kind))
    for key in entries:
        values.choice(f"Each key of {name}", key, known)
    return {key: entry for key, entry in entries.items() if entry not in (None, "")}
