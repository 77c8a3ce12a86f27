"""The `pooler_config` option."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from paceline.config import values
from paceline.exceptions import ConfigError

METHODS = ("CLS", "LAST", "MEAN", "MAX")


@dataclass(kw_only=True)
class PoolerConfig:
    """Replaces what a model's sentence-transformers files say. Each setting has two names."""

    pooling_type: str | None = None
    seq_pooling_type: str | None = None
    use_activation: bool | None = None
    normalize: bool | None = None


def read_pooler_config(name: str, value: Any) -> dict[str, Any]:
    """With each setting under its first name."""
    given = values.json_object(name, asdict(value) if isinstance(value, PoolerConfig) else value)
    known, settings = [option.name for option in fields(PoolerConfig)], dict[str, Any]()
    for key, setting in given.items():
        if key not in known:
            raise ConfigError(f"{name} cannot set {key!r}. It takes {', '.join(known)}.")
        if setting is None:
            continue
        if key.endswith("pooling_type"):
            main, setting = "pooling_type", values.choice(key, str(setting).upper(), METHODS)
        else:
            main, setting = "use_activation", values.flag(key, setting)
        if settings.setdefault(main, setting) != setting:
            raise ConfigError(f"{name} sets {main} under two names, and they differ. Set one.")
    return settings
