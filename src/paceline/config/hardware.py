"""Readers of the options that name a platform and an attention backend."""

from typing import Any

from paceline import checks, plugins
from paceline.config.option_types import Text
from paceline.exceptions import ConfigError

_BUILT_IN = ("auto", "cpu", "cuda", "rocm", "tpu", "ascend", "reference")


def platform(name: str, value: Any) -> str:
    if isinstance(value, str) and value in _BUILT_IN:
        return value
    return checks.choice(name, value, (*_BUILT_IN, *plugins.find_plugins(plugins.PLATFORMS)))


def attention_backend(name: str, value: Any) -> str:
    """In any case, or as a member of vLLM's enumeration. The platform knows which exist."""
    spelled: str = checks.convert(name, getattr(value, "name", value), Text).upper()
    if not spelled.replace("_", "").isalnum() or len(spelled) > 64:
        raise ConfigError(f"{name} must be 'auto' or a backend's name, such as TRITON_ATTN.")
    return "auto" if spelled == "AUTO" else spelled


def move_attention_config(options: dict[str, Any]) -> None:
    """vLLM also takes the backend as `attention_config.backend`."""
    config = options.get("attention_config")
    if not isinstance(config, dict) or "backend" not in config:
        return
    options["attention_config"] = rest = dict(config)
    nested, direct = (
        attention_backend("attention_backend", value or "auto")
        for value in (rest.pop("backend"), options.get("attention_backend"))
    )
    if "auto" not in (nested, direct) and nested != direct:
        raise ConfigError("attention_backend differs from the one in attention_config. Set one.")
    options["attention_backend"] = direct if nested == "auto" else nested
    if not rest:
        del options["attention_config"]
