"""The options that choose graphs: `compilation_config` and its shortcuts."""

import logging
import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

from paceline import checks
from paceline.checks import is_integer, shown
from paceline.config.option_types import JsonObject, Size
from paceline.exceptions import ConfigError

logger = logging.getLogger(__name__)


class CUDAGraphMode(Enum):
    """How steps are recorded, on any platform. The values are vLLM's."""

    NONE = 0
    PIECEWISE = 1
    FULL = 2
    FULL_DECODE_ONLY = (2, 0)
    FULL_AND_PIECEWISE = (2, 1)


_GRAPH_KEYS = ("cudagraph_mode", "cudagraph_capture_sizes", "max_cudagraph_capture_size")
_MAX_SIZES = 1024


class CompilationConfig(dict[str, Any]):
    """vLLM's class of this name, as the dict of its keywords."""


@dataclass(frozen=True)
class GraphOptions:
    """What was asked for. None leaves the choice to the platform."""

    mode: CUDAGraphMode | None = None
    sizes: tuple[int, ...] | None = None
    max_size: int | None = None
    splits_attention: bool = True  # an empty `splitting_ops` forbids pieces


def read_compilation_config(name: str, value: Any) -> dict[str, Any]:
    """Keeps the keys that concern graphs. The others steer a compiler, and get a note."""
    if (is_integer(value) and 0 <= value <= 3) or value in ("0", "1", "2", "3"):
        value = {"mode": int(value)}
    elif hasattr(value, "cudagraph_mode"):  # vLLM's own object
        value = {key: getattr(value, key, None) for key in _GRAPH_KEYS}
    given = value if isinstance(value, dict) else checks.convert(name, value or {}, JsonObject)
    kept: dict[str, Any] = {}
    for key, setting in given.items():
        if setting is None:
            continue
        if key == "cudagraph_mode":
            kept[key] = _mode(key, setting).name
        elif key == "cudagraph_capture_sizes":
            kept[key] = capture_sizes(key, setting)
        elif key == "max_cudagraph_capture_size":
            kept[key] = largest_size(key, setting)
        elif key == "splitting_ops" and setting == []:
            kept[key] = []
        else:
            logger.info(
                "%s=%s has no effect: paceline has its own kernels, and no compiler.%s",
                *(name, shown({key: setting}), checks.did_you_mean(key, _GRAPH_KEYS)),
            )
    return kept


def capture_sizes(name: str, value: Any) -> list[int]:
    """From a list, or from a flag's words."""
    words = re.findall(r"[^][,\s]+", value) if isinstance(value, str) else value
    sizes = words if isinstance(words, list | tuple | range) else [words]
    if len(sizes) > _MAX_SIZES:
        raise ConfigError(f"{name} must be at most {_MAX_SIZES} sizes, but got {len(sizes)}.")
    return sorted({checks.convert(name, size, Size) for size in sizes})


def largest_size(name: str, value: Any) -> int:
    return 0 if value in (0, "0") else int(checks.convert(name, value, Size))


def optimization_level(name: str, value: Any) -> int:
    value = getattr(value, "value", value)  # vLLM's enumeration
    spelled = value.removeprefix("O") if isinstance(value, str) else ""
    return checks.integer(name, int(spelled) if spelled in tuple("0123") else value, 0, 3)


def combine(
    config: dict[str, Any], shortcuts: dict[str, Any], level: int | None, enforce_eager: bool
) -> GraphOptions:
    """`enforce_eager` comes before a named mode, and that before the optimization level."""
    settings = dict(config)
    for key, value in shortcuts.items():
        if value is not None and settings.setdefault(key, value) != value:
            raise ConfigError(f"{key} differs from the one in compilation_config. Set one.")
    by_level: dict[int | None, str] = {0: "NONE", 1: "PIECEWISE"}
    name = "NONE" if enforce_eager else settings.get("cudagraph_mode", by_level.get(level))
    sizes = settings.get("cudagraph_capture_sizes")
    return GraphOptions(
        mode=None if name is None else CUDAGraphMode[name],
        sizes=None if sizes is None else tuple(sizes),
        max_size=settings.get("max_cudagraph_capture_size"),
        splits_attention="splitting_ops" not in settings,
    )


def _mode(name: str, value: Any) -> CUDAGraphMode:
    for mode in CUDAGraphMode:
        if value is not True and mode.value == (tuple(value) if type(value) is list else value):
            return mode
    spelled = getattr(value, "name", value)
    spelled = spelled.upper() if isinstance(spelled, str) else spelled
    return CUDAGraphMode[checks.choice(name, spelled, tuple(CUDAGraphMode.__members__))]
