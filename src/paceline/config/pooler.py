"""The `pooler_config` option."""

from dataclasses import dataclass
from typing import Any, Literal

from paceline import checks
from paceline.config.option_types import read_keys, read_with
from paceline.exceptions import ConfigError

METHODS = ("CLS", "LAST", "MEAN", "MAX", "ALL")  # ALL keeps a vector for each token


def _read_method(name: str, value: Any) -> str:
    return checks.choice(name, str(value).upper(), METHODS)


@dataclass(kw_only=True)
class PoolerConfig:
    """Replaces what a model's sentence-transformers files say."""

    task: Literal["embed", "token_embed", "classify"] | None = None
    pooling_type: str | None = read_with(_read_method)
    seq_pooling_type: str | None = read_with(_read_method)  # vLLM's other name for it
    tok_pooling_type: Literal["ALL"] | None = None
    use_activation: bool | None = None


def read_pooler_config(name: str, value: Any) -> dict[str, Any]:
    keys = read_keys(name, value, PoolerConfig)
    method = keys.pop("seq_pooling_type", None)
    if method and keys.setdefault("pooling_type", method) != method:
        raise ConfigError(f"{name} sets pooling_type under two names, and they differ. Set one.")
    keys.pop("tok_pooling_type", None)
    if keys.get("task") == "token_embed":
        keys["pooling_type"] = "ALL"
    elif keys.get("pooling_type") == "ALL":
        raise ConfigError(f"{name} has pooling_type ALL. Set its task to 'token_embed' too.")
    return keys
