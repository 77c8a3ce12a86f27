"""Attention through PyTorch's `scaled_dot_product_attention`, over the C kernels' cache.

It reads the step's lengths on the host, so it waits for the queue and cannot be recorded.
"""

import torch
from torch.nn import functional

from paceline.platforms.base import AttentionBackend, Feature, GraphSupport
from paceline.platforms.cpu.layouts import Cache, Format
from paceline.platforms.cpu.memory import Array, tensor_at, view_of
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Batch


def _why_unfit(spec: AttentionSpec) -> str | None:
    if spec.has_sinks:
        return "PyTorch's attention has no sinks"
    return None if spec.softcap is None else "PyTorch's attention cannot cap scores"


_LACKS = frozenset({Feature.DETERMINISTIC, Feature.LATENT_ATTENTION, Feature.SPARSE_ATTENTION})
TORCH_SDPA, SDPA_PREFILL = (
    AttentionBackend(name, support, lacks=_LACKS, why_unfit=_why_unfit)
    for name, support in (
        ("TORCH_SDPA", GraphSupport.NEVER),
        ("SDPA_PREFILL", GraphSupport.UNIFORM_SINGLE_TOKEN_DECODE),  # decode steps stay in C
    )
)


def attend(out: Array, qkv: Array, layer: AttentionLayer, cache: Cache, batch: Batch) -> None:
    """The device is idle, the queries are rotated, and the step's keys and values are stored."""
    spec, tables, size = layer.spec, batch.tables, cache.block_size
    results = view_of(out).view(-1, spec.num_heads, spec.value_dim)
    queries = view_of(qkv)[:, : spec.num_heads * spec.head_dim].view(*results.shape[:2], -1)
    if layer.query_scales is not None:
        queries = queries * view_of(layer.query_scales)[view_of(batch.positions), None, None]
    results.zero_()
    for row, start, count in view_of(tables.schedule)[: batch.shape.num_seqs].tolist():
        if count == 0:
            continue
        length = int(view_of(tables.computed)[row])
        first = max(length - count + 1 - spec.window, 0) // size if spec.window else 0
        blocks = view_of(tables.blocks)[row, first : -(-length // size)]
        length -= first * size  # the blocks before those may have been freed
        keys, values = _read(cache, blocks, length)
        distances = torch.arange(length - count, length)[:, None] - torch.arange(length)
        ahead = view_of(layer.sees_ahead)[start : start + count, None] if layer.sees_ahead else 0
        visible = ((distances >= -ahead) | (not spec.causal)) & (
            distances < (spec.window or length)
        )
        mixed = functional.scaled_dot_product_attention(
            queries[None, start : start + count].transpose(1, 2),
            keys[None],
            values[None],
            attn_mask=visible if spec.causal or spec.window else None,
            scale=spec.scale,
            enable_gqa=True,
        )
        results[start : start + count] = mixed[0, ..., : spec.value_dim].transpose(0, 1)


def _read(cache: Cache, blocks: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys and values as float32 [kv_heads, length, head_dim]. See csrc/kernels/cache.h."""
    dtype = torch.float32 if cache.format == Format.FLOAT32 else torch.int16
    size, dim, per_word = cache.block_size, cache.head_dim, 4 // dtype.itemsize
    words = size * dim // per_word
    count, stride, page = int(blocks.max()) + 1, cache.block_bytes // 4, 2 * (words + size)
    memory = tensor_at(
        cache.address, ((count - 1) * stride + cache.kv_heads * page,), torch.float32
    )
    pages = memory.as_strided((count, cache.kv_heads, page), (stride, page, 1))
    pages = pages[blocks].transpose(0, 1).contiguous()
    keys, values, key_scales, value_scales = torch.split(pages, [words, words, size, size], -1)
    keys = torch.unflatten(keys.view(dtype), 2, (-1, size, per_word)).transpose(2, 3)
    values = torch.unflatten(values.view(dtype), 2, (-1, dim, per_word)).transpose(3, 4)

    def scaled(stored: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        rows = stored.reshape(cache.kv_heads, -1, dim) * scales.reshape(cache.kv_heads, -1, 1)
        return rows[:, :length]

    return scaled(keys, key_scales), scaled(values, value_scales)
