"""Attention through another library's paged kernel, over the cache that our own kernels keep."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch.nn import functional

from paceline.platforms.gpu import attention
from paceline.platforms.gpu.kernels.page_tails import clear_page_tails
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Batch, ScheduleColumn


@dataclass(frozen=True)
class PagedStep:
    """A step of S sequences in FlashAttention's terms, as int32. Padding has no tokens."""

    query_starts: torch.Tensor  # [S + 1]
    key_starts: torch.Tensor  # [S + 1]: running sums of `lengths`
    lengths: torch.Tensor  # [S], with this step's tokens
    blocks: torch.Tensor  # [block tables, S, most blocks] from `plan`; a kernel gets one table
    max_queries: int  # upper bounds, so that a graph holds for any lengths
    max_length: int


# From queries [T, heads, dim], and keys and values [blocks, page, kv_heads, dim], to the result.
PagedKernel: TypeAlias = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, PagedStep, AttentionSpec], torch.Tensor
]


def window_of(spec: AttentionSpec) -> tuple[int, int]:
    """How many positions a token sees before and after its own; -1 for all."""
    return (-1, -1) if spec.window is None else (spec.window - 1, 0 if spec.causal else -1)


def plan(batch: Batch) -> PagedStep:
    tables, shape, width = batch.tables, batch.shape, batch.tables.blocks.shape[1]
    lines = tables.schedule[: shape.num_seqs]
    rows, counts = lines[:, ScheduleColumn.ROW], lines[:, ScheduleColumn.COUNT]
    # While kernels compile, `computed` stands still, and could be less than the count.
    lengths = tables.computed.index_select(0, rows).maximum(counts) * (counts > 0)
    starts = (functional.pad(x.cumsum(0, dtype=torch.int32), (1, 0)) for x in (counts, lengths))
    return PagedStep(
        query_starts=next(starts),
        key_starts=next(starts),
        lengths=lengths,
        blocks=tables.blocks.view(-1, len(tables.computed), width).index_select(1, rows),
        max_queries=shape.num_tokens if shape.num_prefills else 1,
        max_length=width * tables.block_size,
    )


def attend(
    launcher: Launcher,
    kernel: PagedKernel,
    qkv: torch.Tensor,
    layer: AttentionLayer,
    cache: torch.Tensor,
    batch: Batch,
) -> torch.Tensor:
    spec, (_, kv_heads, _, page, dim) = layer.spec, cache.shape
    step = replace(batch.plan, blocks=batch.plan.blocks[batch.table])
    queries = qkv.new_empty((len(qkv), spec.num_heads * spec.head_dim))
    attention.store(launcher, qkv, queries, layer, cache, batch)
    args = cache, step.blocks, step.query_starts, step.lengths, step.blocks.shape[1]
    constants = kv_heads, page, dim, attention.gap_of(cache), batch.tables.table_windows[0]
    launcher.run(clear_page_tails, (len(step.lengths), kv_heads), *args, *constants)
    keys, values = cache[..., : spec.head_dim].permute(2, 0, 3, 1, 4)
    heads = queries.view(len(qkv), spec.num_heads, spec.head_dim)
    return kernel(heads, keys, values, step, spec)[..., : spec.value_dim].flatten(1).contiguous()
