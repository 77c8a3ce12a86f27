"""The `profiler_config` option."""

from dataclasses import dataclass
from typing import Any, Literal

from paceline.config.option_types import absolute_path, read_keys, read_with
from paceline.exceptions import ConfigError


@dataclass(kw_only=True)
class ProfilerConfig:
    profiler: Literal["torch"] | None = None
    torch_profiler_dir: str | None = read_with(absolute_path)
    torch_profiler_with_stack: bool = True
    torch_profiler_record_shapes: bool = False
    torch_profiler_with_memory: bool = False
    torch_profiler_use_gzip: bool = True
    # A profile covers every step between its start and its stop, so these must be 0.
    delay_iterations: int = 0
    max_iterations: int = 0


def read_profiler_config(name: str, value: Any) -> dict[str, Any] | None:
    keys = read_keys(name, value, ProfilerConfig)
    if keys.get("delay_iterations") or keys.get("max_iterations"):
        raise ConfigError(f"{name} cannot count steps. Start and stop the profile around them.")
    if ("profiler" in keys) != ("torch_profiler_dir" in keys):
        raise ConfigError(f"{name} needs both profiler, which is 'torch', and torch_profiler_dir.")
    return keys if "profiler" in keys else None
