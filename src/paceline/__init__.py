"""paceline: an LLM inference and serving engine with vLLM's interfaces."""

from paceline.version import __version__

__all__ = ["__version__"]
