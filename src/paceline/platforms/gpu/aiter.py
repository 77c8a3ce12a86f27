"""ROCM_AITER_FA, and the one place that knows where AITER keeps its functions."""

from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from typing import Any

import torch

from paceline.exceptions import ConfigError
from paceline.platforms.base import AttentionBackend, Feature, GraphSupport
from paceline.platforms.gpu.library_attention import PagedKernel, PagedStep, window_of
from paceline.platforms.tensors import AttentionSpec

_ROOT = "aiter.ops.triton"
# The modules that each function has lived in, newest first.
_HOMES = {
    "get_num_sms": ("utils.device_info", "utils._triton.arch_info", "utils.arch_info"),
    "unified_attention": ("attention.unified_attention", "unified_attention"),
}


def find(name: str) -> Callable[..., Any]:
    """One of AITER's functions, or a ConfigError that says which AITER this is."""
    try:
        import_module("aiter")
    except Exception as error:  # it looks for a compiler and a device as it is imported
        if isinstance(error, ModuleNotFoundError) and error.name == "aiter":
            raise ConfigError("AITER is not installed") from None
        raise ConfigError(f"AITER {version()} does not import ({error})") from error
    failures = []
    for home in (f"{_ROOT}.{home}" for home in _HOMES[name]):
        try:
            function: Callable[..., Any] = getattr(import_module(home), name)
        except Exception as error:
            failures.append(f"{home} ({error})")
        else:
            return function
    raise ConfigError(f"AITER {version()} has no {name} in {' or '.join(failures)}")


def version() -> str:
    for distribution in ("amd-aiter", "aiter"):
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return "of unknown version"


def load_kernel() -> PagedKernel:
    return partial(_attend, find("unified_attention"))


def _attend(
    function: Any,
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    step: PagedStep,
    spec: AttentionSpec,
) -> torch.Tensor:
    out = torch.empty_like(q)
    function(
        *(q, keys, values, out),
        cu_seqlens_q=step.query_starts,
        max_seqlen_q=step.max_queries,
        seqused_k=step.lengths,
        max_seqlen_k=step.max_length,
        softmax_scale=spec.scale,
        causal=spec.causal,
        window_size=window_of(spec),
        block_table=step.blocks,
        softcap=spec.softcap or 0.0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
    )
    return out


def _why_unavailable() -> str | None:
    try:
        for name in _HOMES:
            find(name)
    except ConfigError as error:
        return str(error)
    return None


def _why_unfit(spec: AttentionSpec) -> str | None:
    if spec.has_sinks:
        return "its layers have attention sinks"
    if not spec.causal:
        return "its attention is not causal"
    if spec.head_dim > 256:
        return f"its heads have {spec.head_dim} dimensions, more than 256"
    return None


BACKEND = AttentionBackend(
    "ROCM_AITER_FA",
    GraphSupport.UNIFORM_BATCH,
    dtypes=("bfloat16", "float16"),
    cache_dtypes=("auto",),
    # Its attention is always causal.
    lacks=frozenset(
        {
            Feature.DETERMINISTIC,
            Feature.POOLING,
            Feature.TWO_WAY_SPANS,
            Feature.LATENT_ATTENTION,
            Feature.SPARSE_ATTENTION,
        }
    ),
    why_unavailable=_why_unavailable,
    why_unfit=_why_unfit,
)
