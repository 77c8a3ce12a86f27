"""paceline: an LLM inference and serving engine with vLLM's interfaces."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.compat.import_paths import install_aliases
from paceline.log import configure_logging
from paceline.version import __version__

if TYPE_CHECKING:
    from paceline.api.async_llm import AsyncLLM, AsyncLLMEngine
    from paceline.api.llm import LLM
    from paceline.api.llm_engine import LLMEngine
    from paceline.config.args import AsyncEngineArgs, EngineArgs
    from paceline.inputs import PromptType, TextPrompt, TokensPrompt
    from paceline.outputs import (
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from paceline.pooling_params import PoolingParams
    from paceline.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

# Imported on first use, so that `import paceline` and `paceline --help` are quick.
_HOMES = {
    "LLM": "api.llm",
    "AsyncEngineArgs": "config.args",
    "AsyncLLM": "api.async_llm",
    "AsyncLLMEngine": "api.async_llm",
    "CompletionOutput": "outputs",
    "EmbeddingOutput": "outputs",
    "EmbeddingRequestOutput": "outputs",
    "EngineArgs": "config.args",
    "LLMEngine": "api.llm_engine",
    "PoolingParams": "pooling_params",
    "PoolingRequestOutput": "outputs",
    "PromptType": "inputs",
    "RequestOutput": "outputs",
    "SamplingParams": "sampling_params",
    "ScoringOutput": "outputs",
    "ScoringRequestOutput": "outputs",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(import_module(f"paceline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


configure_logging()
install_aliases()
