"""FLASH_ATTN: whichever FlashAttention with a paged KV cache is installed."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch

from paceline.exceptions import ConfigError
from paceline.platforms.base import AttentionBackend, Feature, GraphSupport
from paceline.platforms.gpu.library_attention import PagedKernel, PagedStep, window_of
from paceline.platforms.tensors import AttentionSpec


def _version_3(
    function: Any, q: Any, keys: Any, values: Any, step: PagedStep, spec: AttentionSpec
) -> Any:
    return function(
        *(q, keys, values),
        cache_seqlens=step.lengths,
        page_table=step.blocks,
        cu_seqlens_q=step.query_starts,
        max_seqlen_q=step.max_queries,
        softmax_scale=spec.scale,
        causal=spec.causal,
        window_size=window_of(spec),
        softcap=spec.softcap or 0.0,
    )


def _version_2(
    function: Any, q: Any, keys: Any, values: Any, step: PagedStep, spec: AttentionSpec
) -> Any:
    return function(
        *(q, keys, values, step.query_starts, step.key_starts, step.max_queries, step.max_length),
        softmax_scale=spec.scale,
        causal=spec.causal,
        window_size=window_of(spec),
        softcap=spec.softcap or 0.0,
        block_table=step.blocks,
    )


@dataclass(frozen=True)
class Library:
    title: str
    module: str
    function: str
    keywords: tuple[str, ...]  # that early releases lack
    call: Callable[..., torch.Tensor]
    graph_support: GraphSupport
    block_sizes: tuple[int, ...] | None = None

    def load(self) -> PagedKernel:
        try:
            function = getattr(import_module(self.module), self.function)
        except Exception as error:  # a build for another PyTorch fails in many ways
            raise ConfigError(f"{self.title} does not import ({error})") from error
        if not set(self.keywords) <= set(inspect.signature(function).parameters):
            raise ConfigError(f"{self.title} is too old to take {' and '.join(self.keywords)}")
        return partial(self.call, function)


_HOPPER = Library(
    "FlashAttention 3",
    *("flash_attn_interface", "flash_attn_with_kvcache", ("page_table", "cu_seqlens_q")),
    _version_3,
    GraphSupport.ALWAYS,
)
_PORTABLE = Library(
    "FlashAttention 2",
    *("flash_attn", "flash_attn_varlen_func", ("block_table", "softcap")),
    _version_2,
    GraphSupport.UNIFORM_BATCH,
    block_sizes=(256,),
)


def find_library(capability: int) -> Library:
    """For a device of this major compute capability. Raises ConfigError."""
    problems = []
    for library in (_HOPPER, _PORTABLE) if capability == 9 else (_PORTABLE,):
        try:
            library.load()
        except ConfigError as error:
            problems.append(str(error))
        else:
            return library
    raise ConfigError(f"{'; '.join(problems)}. Install flash-attn 2.6 or later")


def backend(capability: int) -> AttentionBackend:
    """Imports the library."""
    try:
        library = find_library(capability)
    except ConfigError as error:
        problem = str(error)
        return AttentionBackend(
            "FLASH_ATTN", _PORTABLE.graph_support, why_unavailable=lambda: problem
        )
    return AttentionBackend(
        "FLASH_ATTN",
        library.graph_support,
        dtypes=("bfloat16", "float16"),
        cache_dtypes=("auto",),
        block_sizes=library.block_sizes,
        lacks=frozenset(
            {
                Feature.DETERMINISTIC,
                Feature.TWO_WAY_SPANS,
                Feature.LATENT_ATTENTION,
                Feature.SPARSE_ATTENTION,
            }
        ),
        why_unfit=_why_unfit,
    )


def _why_unfit(spec: AttentionSpec) -> str | None:
    if spec.has_sinks:
        return "its layers have attention sinks"
    if spec.head_dim % 8 or spec.head_dim > 256:
        return f"its heads have {spec.head_dim} dimensions, not a multiple of 8 up to 256"
    return None
