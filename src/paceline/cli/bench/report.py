"""A benchmark's figures, printed and saved under vLLM's names."""

import json
import os
from typing import Any

from paceline.exceptions import ConfigError


def check_writable(path: str | None) -> None:
    """Called first, so that a long run's figures are not lost to a typing mistake."""
    if path and (os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK)):
        raise ConfigError(f"Cannot write {path}. Name a file in a folder that exists.")


def report(figures: dict[str, Any], path: str | None) -> None:
    for name, value in figures.items():
        if isinstance(value, int | float):
            print(f"{name:32}{value:>14,.{3 if isinstance(value, float) else 0}f}")
    if path:
        with open(path, "w", encoding="utf-8") as file:
            json.dump(figures, file, indent=2)
