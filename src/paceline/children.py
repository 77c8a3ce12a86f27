"""What a child process needs in order to see paceline as its parent does."""

import os
import sys
from pathlib import Path


def module_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def child_environment() -> dict[str, str]:
    """With the parent's import path: this copy of paceline, and any logits processors."""
    paths = [os.path.abspath(path) for path in sys.path]
    home = str(Path(__file__).parents[1])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths if home in paths else [home, *paths])}
