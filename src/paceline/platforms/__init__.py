"""Hardware lives here: nothing outside this package asks which device it runs on."""

from paceline.platforms.base import AttentionBackend, Feature, GraphSizes, GraphSupport, Platform
from paceline.platforms.registry import select_platform

__all__ = [
    "AttentionBackend",
    "Feature",
    "GraphSizes",
    "GraphSupport",
    "Platform",
    "select_platform",
]
