"""Hardware lives here: nothing outside this package asks which device it runs on."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "AttentionBackend",
    "Feature",
    "GraphSizes",
    "GraphSupport",
    "Platform",
    "select_platform",
]

if TYPE_CHECKING:
    from paceline.platforms.base import (
        AttentionBackend,
        Feature,
        GraphSizes,
        GraphSupport,
        Platform,
    )
    from paceline.platforms.registry import select_platform
else:
    # These import torch, which a process that only compiles kernels does without.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "registry" if name == "select_platform" else "base"
        return getattr(import_module(f"{__name__}.{module}"), name)
