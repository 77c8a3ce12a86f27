"""The keys of the options `structured_outputs_config` and `reasoning_config`."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from paceline.config.option_types import Seconds, Text, read_keys
from paceline.exceptions import ConfigError

Backend = Literal["auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer"]
BACKENDS: tuple[str, ...] = get_args(Backend)[1:]  # in the order that `auto` tries them


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsConfig:
    backend: Backend = "auto"
    disable_any_whitespace: bool = False
    disable_additional_properties: bool | None = None
    disable_fallback: bool = False
    reasoning_parser: Text | None = None
    enable_in_reasoning: bool = False
    compile_timeout: Seconds = 10.0  # of processor time, for a grammar and for each mask


@dataclass(frozen=True, kw_only=True)
class ReasoningConfig:
    reasoning_start_str: Text | None = None
    reasoning_end_str: Text | None = None


def read_structured_outputs(name: str, value: Any) -> dict[str, Any]:
    return read_keys(name, value, StructuredOutputsConfig)


def read_reasoning(name: str, value: Any) -> dict[str, Any]:
    return read_keys(name, value, ReasoningConfig)


def move_reasoning_parser(options: dict[str, Any]) -> None:
    """vLLM also takes the parser as `reasoning_config.reasoning_parser`."""
    config = options.get("reasoning_config")
    if not isinstance(config, dict) or "reasoning_parser" not in config:
        return
    options["reasoning_config"] = rest = dict(config)
    nested, direct = rest.pop("reasoning_parser"), options.get("reasoning_parser")
    if nested and direct and nested != direct:
        raise ConfigError("reasoning_parser differs from the one in reasoning_config. Set one.")
    options["reasoning_parser"] = direct or nested
