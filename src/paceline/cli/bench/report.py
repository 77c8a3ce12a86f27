"""A benchmark's figures, printed and saved under vLLM's names."""

import json
import os
from pathlib import Path
from typing import Any

from paceline.exceptions import ConfigError

_HEADLINES = ("avg_latency", "tokens_per_second", "request_throughput")  # one from each command


def check_writable(path: str | None) -> None:
    """Called first, so that a typing mistake costs neither a long run's figures nor a file."""
    if path and (os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK)):
        raise ConfigError(f"Cannot write {path}. Name a file in a folder that exists.")
    if path and os.path.isfile(path) and os.path.getsize(path) and not _holds_figures(path):
        raise ConfigError(f"{path} exists, and holds no benchmark's figures. Name another file.")


def _holds_figures(path: str) -> bool:
    try:
        content = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and not content.keys().isdisjoint(_HEADLINES)


def report(figures: dict[str, Any], path: str | None, saved: dict[str, Any] | None = None) -> None:
    """`saved` goes into the file too, and is not printed."""
    for name, value in figures.items():
        if isinstance(value, int | float):
            print(f"{name:32}{value:>14,.{3 if isinstance(value, float) else 0}f}")
    if path:
        with open(path, "w", encoding="utf-8") as file:
            json.dump((saved or {}) | figures, file, indent=2)
