"""Attention over the paged cache. The kernels take context lengths as host integers.

Decodes share one paged call. The paged prefill kernel takes neither ragged batches nor small
blocks, so each prefill copies its context out of the cache and has a call of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from paceline.exceptions import ConfigError
from paceline.platforms.ascend.device import Npu, aligned, kernels
from paceline.platforms.ascend.graphs import Recording
from paceline.platforms.ascend.inputs import Step
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Batch

_MASK_SIZE = 2048  # the kernel tiles one triangle of this size over any context
_PLAIN_SCORES = 2**25  # the most that the plain path holds at once


@dataclass(frozen=True)
class PagedCache:
    """Each is [blocks + 1, block_size, kv_heads * aligned(head_dim)]; padding gets the last."""

    keys: torch.Tensor
    values: torch.Tensor


def new_cache(npu: Npu, spec: AttentionSpec, num_blocks: int, block_size: int) -> PagedCache:
    shape = num_blocks + 1, block_size, spec.num_kv_heads * aligned(spec.head_dim)
    if math.prod(shape) >= 2**31:
        most = (2**31 - 1) // math.prod(shape[1:]) - 1
        raise ConfigError(
            f"Ascend's attention kernels reach {most} blocks of this model's KV cache, and "
            f"{num_blocks} were planned. Set num_gpu_blocks_override to {most} or less."
        )
    return PagedCache(*(torch.empty(shape, dtype=npu.dtype, device=npu.device) for _ in "kv"))


class Attention:
    """Queries and results are [T, heads * aligned(head_dim)]."""

    def __init__(self, npu: Npu) -> None:
        self._npu = npu
        self._is_fused = npu.soc.has_fused_ops
        self._max_decodes, self._max_context = (2**16, 2**18) if self._is_fused else (2**8, 2**16)
        if self._is_fused:
            self._future = npu.upload(~np.tri(_MASK_SIZE, dtype=np.bool_))

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: PagedCache, batch: Batch) -> None:
        step: Step = batch.plan
        for stored, new in ((cache.keys, k), (cache.values, v)):
            lines = stored.flatten(0, 1)
            kernels.npu_scatter_nd_update_(lines, step.slots(batch, len(lines) - 1), new)

    def record(
        self,
        q: torch.Tensor,
        layer: AttentionLayer,
        cache: PagedCache,
        batch: Batch,
        recording: Recording,
    ) -> torch.Tensor:
        step: Step = batch.plan
        spec = layer.spec
        step.pages(batch, spec.window)  # now, so that the graph refreshes them
        fits = self._is_fused and _has_kernel(spec) and not batch.shape.num_prefills
        if fits and recording.holds_attention:
            return self._record_decodes(q, spec, cache, batch, recording)
        shared = recording.buffer(tuple(q.shape), q.dtype, q.device).copy_(q)  # by all layers

        def between_graphs() -> None:
            shared.copy_(self.run(shared, layer, cache, batch))

        recording.split(between_graphs)
        return shared.clone()

    def run(
        self, q: torch.Tensor, layer: AttentionLayer, cache: PagedCache, batch: Batch
    ) -> torch.Tensor:
        step: Step = batch.plan
        spec = layer.spec
        lengths = step.visible(step.decodes.ends, spec.window)
        out, alone = torch.empty_like(q), [step.prefills]
        if _has_kernel(spec) and lengths.max(initial=0) <= self._max_context:
            for run in self._runs(lengths, cache):
                tokens = step.decode_tokens[run]
                part = self._decode(
                    q.index_select(0, tokens), spec, cache, batch, run, lengths[run]
                )
                kernels.npu_scatter_nd_update_(out, tokens[:, None], part)
        else:
            alone.append(step.decodes)
        for seqs in alone:
            for row, start, count, end in np.stack(seqs, axis=1).tolist():
                span, blocks = slice(start, start + count), batch.tables.blocks[row]
                out[span] = self._one_sequence(q[span], layer, cache, blocks, end)
        return out

    def _record_decodes(
        self,
        q: torch.Tensor,
        spec: AttentionSpec,
        cache: PagedCache,
        batch: Batch,
        recording: Recording,
    ) -> torch.Tensor:
        step: Step = batch.plan
        size = len(q)

        def fits_one_call() -> bool:
            lengths = step.visible(step.scheduled().ends, spec.window)
            is_short = lengths.max(initial=0) <= self._max_context
            return bool(is_short and len(list(self._runs(lengths, cache))) == 1)

        def padded_lengths() -> list[int]:
            lengths: list[int] = step.visible(step.decodes.ends, spec.window).tolist()
            return lengths + [0] * (size - len(lengths))

        recording.conditions.setdefault(spec.window, fits_one_call)
        recording.segments[-1].lengths.append(padded_lengths)
        return self._decode(q, spec, cache, batch, slice(size), np.eye(1, size, dtype=np.int32)[0])

    def _runs(self, lengths: np.ndarray, cache: PagedCache) -> Iterator[slice]:
        """A call may not name more blocks than the cache has, as shared prefixes can."""
        num_blocks, block_size, _ = cache.keys.shape
        named, start = np.cumsum(np.r_[0, -(-lengths // block_size)]), 0
        while start < len(lengths):
            fitting = int(np.searchsorted(named, named[start] + num_blocks, "right")) - 1
            stop = min(max(fitting, start + 1), start + self._max_decodes)
            yield slice(start, stop)
            start = stop

    def _decode(
        self,
        q: torch.Tensor,
        spec: AttentionSpec,
        cache: PagedCache,
        batch: Batch,
        run: slice,
        lengths: np.ndarray,
    ) -> torch.Tensor:
        table, before_window = batch.plan.pages(batch, spec.window)
        paged: dict[str, object] = {
            "atten_mask": None if before_window is None else before_window[run],
            "block_table": table[run],
            "block_size": cache.keys.shape[1],
            "input_layout": "BSH",
            "inner_precise": 0,
        }
        if self._is_fused:
            paged["actual_seq_lengths_kv"] = lengths.tolist()
            return _fused(q[:, None], cache.keys, cache.values, spec, paged)[:, 0]
        # This kernel has no grouped queries: each call takes one query head of each group.
        paged |= {"actual_seq_lengths": lengths.tolist(), "scale_value": spec.scale}
        groups = q.view(len(q), spec.num_kv_heads, -1, aligned(spec.head_dim))
        results = [
            kernels.npu_incre_flash_attention(
                heads.contiguous().view(len(q), 1, -1),
                cache.keys,
                cache.values,
                num_heads=spec.num_kv_heads,
                **paged,
            ).view(heads.shape)
            for heads in groups.unbind(2)
        ]
        return torch.stack(results, dim=2).view(q.shape)

    def _one_sequence(
        self,
        q: torch.Tensor,
        layer: AttentionLayer,
        cache: PagedCache,
        blocks: torch.Tensor,
        end: int,
    ) -> torch.Tensor:
        spec, size = layer.spec, cache.keys.shape[1]
        oldest = max(end - len(q) + 1 - spec.window, 0) if spec.window else 0
        first = oldest // size
        k, v = (
            stored.index_select(0, blocks[first : -(-end // size)]).flatten(0, 1)
            for stored in (cache.keys, cache.values)
        )
        seen = slice(oldest - first * size, end - first * size)
        if not (self._is_fused and _has_kernel(spec) and len(q) > 1):
            return self._plain(q, k[seen], v[seen], layer)
        options: dict[str, object] = {"input_layout": "BSH"}
        if spec.causal:  # modes 3 and 4 line the last query up with the last key
            options |= {"atten_mask": self._future, "sparse_mode": 3}
        if spec.window and spec.window < end:
            options |= {"sparse_mode": 4, "pre_tokens": spec.window - 1, "next_tokens": 0}
        return _fused(q[None], k[None, seen], v[None, seen], spec, options)[0]

    def _plain(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layer: AttentionLayer
    ) -> torch.Tensor:
        """Matrix products and a softmax, for what no kernel takes. `q` ends where `k` does."""
        spec = layer.spec
        heads, dim, length = spec.num_kv_heads, aligned(spec.head_dim), len(k)
        k, v = (x.float().view(length, heads, dim).transpose(0, 1) for x in (k, v))
        results, position, keys = [], length - len(q), self._npu.arange(length)
        for part in torch.split(q, max(_PLAIN_SCORES // (length * spec.num_heads), 1)):
            count = len(part)
            groups = (part.float() * spec.scale).view(count, heads, -1, dim).transpose(0, 1)
            scores = torch.bmm(groups.reshape(heads, -1, dim), k.transpose(1, 2))
            scores = capped(scores, spec.softcap).view(heads, count, -1, length)
            if spec.causal:
                distances = (self._npu.arange(count) + position)[:, None, None] - keys
                hidden = (distances < 0) | (distances >= (spec.window or length))
                scores = scores.masked_fill(hidden, -math.inf)
            if layer.sinks is not None:
                sinks = layer.sinks.view(heads, 1, -1, 1).expand(-1, count, -1, -1)
                scores = torch.cat([scores, sinks], dim=-1)
            mixed = torch.bmm(scores.softmax(-1)[..., :length].reshape(heads, -1, length), v)
            results.append(mixed.view(heads, count, -1).transpose(0, 1).reshape(count, -1))
            position += count
        return torch.cat(results).to(q.dtype)


def _fused(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    spec: AttentionSpec,
    options: dict[str, object],
) -> torch.Tensor:
    heads = {"num_heads": spec.num_heads, "num_key_value_heads": spec.num_kv_heads}
    results: tuple[torch.Tensor, torch.Tensor] = kernels.npu_fused_infer_attention_score(
        q, k, v, scale=spec.scale, **heads, **options
    )
    return results[0]


def _has_kernel(spec: AttentionSpec) -> bool:
    dim = aligned(spec.head_dim)
    return (
        spec.softcap is None
        and not spec.has_sinks
        and dim <= 512
        and spec.num_heads <= min(256, 64 * spec.num_kv_heads)
        and spec.num_heads * dim < 65535
    )


def capped(x: torch.Tensor, softcap: float | None) -> torch.Tensor:
    return x if softcap is None else (x / softcap).tanh() * softcap


def padded_heads(x: torch.Tensor) -> torch.Tensor:
    """[T, heads, head_dim] as the kernels take it. Zeros change no score."""
    spare = aligned(x.shape[2]) - x.shape[2]
    return (functional.pad(x, (0, spare)) if spare else x).contiguous().flatten(1)
