"""Latent attention on a GPU. No launch depends on a context's length.

A kernel decides for each sequence whether its context is expanded or its queries are absorbed.
So a step with prefills launches both ways, and each leaves the other's tokens alone.

Heads take turns, to keep scratch memory within 1 GiB, and a context that still does not fit is
absorbed. With `deterministic`, every context is absorbed and none is split.
"""

import math
from dataclasses import dataclass

import torch

from paceline.platforms.gpu import latent_tiles
from paceline.platforms.gpu.attention import max_seqs
from paceline.platforms.gpu.kernels import latent_absorbed, latent_expanded, latent_plan
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.linear import tile_settings
from paceline.platforms.gpu.tiles import AttentionTile
from paceline.platforms.latent_ops import LatentLayer, LatentOps
from paceline.platforms.ops import MemoryOps
from paceline.platforms.tensors import AttentionSpec, Batch, select_table

_RUN = latent_plan.RUN.value


@dataclass(frozen=True)
class LatentPlan:
    """One step's work lists and scratch. See `plan_latents`."""

    tile: AttentionTile  # for absorbed queries
    are_absorbed: torch.Tensor  # int32 [T]
    spans: torch.Tensor
    merges: torch.Tensor
    tiles: torch.Tensor
    runs: torch.Tensor
    num_runs: torch.Tensor  # int32 [1]: those in use
    partials: torch.Tensor  # [partial results, heads, rank], in the activations' type
    log_masses: torch.Tensor  # float32 [partial results, heads]


def plan(launcher: Launcher, batch: Batch, spec: AttentionSpec, dtype: torch.dtype) -> LatentPlan:
    itemsize = dtype.itemsize
    chip, tables, (tokens, seqs, prefills, *_) = launcher.chip, batch.tables, batch.shape
    tile, least = latent_tiles.for_absorbed(chip, spec, itemsize), latent_tiles.LEAST_EXPANDED
    target, min_span = latent_tiles.absorbed_spans(chip, -(-spec.num_heads // tile.queries))
    query_tile = latent_tiles.expanded_queries(chip, itemsize)
    num_tiles = most_runs = 0
    if prefills and tokens >= least and not chip.deterministic:
        expanded = min(prefills, tokens // least)
        num_tiles = tokens // query_tile + expanded
        context = min(spec.num_chosen or 2**31, tables.blocks.shape[1] * tables.block_size)
        # Room for a chunk far into the longest context, or for many chunks that are near a start.
        room = min(max(context, 4 * tokens), 64 * tokens, expanded * context)
        most_runs = room // _RUN + expanded
    num_merges = 0 if chip.deterministic else min(tokens, target)
    new = tables.computed.new_empty
    work = LatentPlan(
        tile,
        are_absorbed=new((tokens,)),
        spans=new((tokens + target, latent_plan.SPAN_WIDTH.value)),
        merges=new((num_merges, latent_plan.MERGE_WIDTH.value)),
        tiles=new((num_tiles, latent_plan.TILE_WIDTH.value)),
        runs=new((most_runs, latent_plan.RUN_WIDTH.value)),
        num_runs=new((1,)),
        partials=new((target, spec.num_heads, spec.value_dim), dtype=dtype),
        log_masses=tables.floats.new_empty((target, spec.num_heads)),
    )
    lists = work.are_absorbed, work.spans, work.merges, work.tiles, work.runs
    launcher.run(
        latent_plan.plan_latents,
        (seqs + 1,),
        *(tables.schedule, tables.computed, *lists, work.num_runs),
        *(*map(len, lists), target, min_span),
        *(spec.num_chosen, least, tile.positions, query_tile, max_seqs(tables)),
    )
    return work


class GpuLatentOps(MemoryOps, LatentOps):
    _launcher: Launcher
    _dtype: torch.dtype

    def pack_heads(self, matrices: torch.Tensor, into: torch.Tensor | None = None) -> torch.Tensor:
        return self.pack_activations(matrices) if into is None else into.copy_(matrices)

    def multiply_heads(self, x: torch.Tensor, heads: torch.Tensor) -> torch.Tensor:
        return _multiply_heads(self._launcher, x, heads, heads.shape[2], None)

    def store_latents(
        self, x: torch.Tensor, start: int, layer: LatentLayer, cache: torch.Tensor, batch: Batch
    ) -> torch.Tensor:
        cache, batch = select_table(cache, batch)
        out, query_gain = x, None
        if layer.query_norm is not None:
            out, query_gain = x.new_empty((len(x), start)), layer.query_norm.weight
        self._launcher.chain(
            latent_absorbed.store_latents,
            (len(x),),
            *(x, out, cache, batch.positions, batch.slots),
            *(layer.rotary, layer.norm.weight, query_gain, layer.norm.eps),
            *(x.shape[1], start, self.cache_limit, *_cache_sizes(layer, cache)),
        )
        return out

    def latent_attention(
        self,
        queries: torch.Tensor,
        layer: LatentLayer,
        cache: torch.Tensor,
        batch: Batch,
        chosen: torch.Tensor | None = None,
    ) -> torch.Tensor:
        cache, batch = select_table(cache, batch)
        args = self._launcher, batch.plan[layer.spec], queries, layer, cache, batch.tables.blocks
        out = _attend_absorbed(*args, chosen)
        if len(batch.plan[layer.spec].tiles):
            _attend_expanded(*args, out)
        return out


def _multiply_heads(
    launcher: Launcher,
    x: torch.Tensor,
    matrices: torch.Tensor,
    head_stride: int,
    are_wanted: torch.Tensor | None,
) -> torch.Tensor:
    heads, n, k = matrices.shape
    tile = latent_tiles.for_heads(launcher.chip, len(x), n, k, x.element_size())
    out = x.new_empty((len(x), heads * n))
    launcher.chain(
        latent_absorbed.multiply_heads,
        (heads * -(-n // tile.n), -(-len(x) // tile.m)),
        *(x, matrices, out, are_wanted, len(x), x.shape[1], head_stride, heads, n, k, tile.m),
        **tile_settings(tile),
    )
    return out


def _attend_absorbed(
    launcher: Launcher,
    work: LatentPlan,
    queries: torch.Tensor,
    layer: LatentLayer,
    cache: torch.Tensor,
    blocks: torch.Tensor,
    chosen: torch.Tensor | None,
) -> torch.Tensor:
    spec, tile, head_dim = layer.spec, work.tile, layer.nope_dim + layer.rope_dim
    mixed = _multiply_heads(launcher, queries, layer.key_up, head_dim, work.are_absorbed)
    launcher.chain(
        latent_absorbed.attend_latents,
        (len(work.spans) * -(-spec.num_heads // tile.queries),),
        *(mixed, queries, cache, blocks, chosen, work.spans, work.partials, work.log_masses),
        *(layer.rotary, layer.query_scales, blocks.shape[1], spec.scale * math.log2(math.e)),
        *(queries.shape[1], spec.num_heads, layer.nope_dim, spec.num_chosen),
        *(*_cache_sizes(layer, cache), tile.queries, tile.positions),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if len(work.merges):
        at_once, block, warps = latent_tiles.for_merging(len(queries))
        launcher.chain(
            latent_absorbed.merge_latents,
            (len(work.merges), spec.num_heads, -(-layer.rank // block)),
            *(mixed, work.merges, work.partials, work.log_masses),
            *(spec.num_heads, layer.rank, at_once, block),
            num_warps=warps,
        )
    return _multiply_heads(launcher, mixed, layer.value_up, layer.rank, work.are_absorbed)


def _attend_expanded(
    launcher: Launcher,
    work: LatentPlan,
    queries: torch.Tensor,
    layer: LatentLayer,
    cache: torch.Tensor,
    blocks: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """In as few passes over the heads as keep the scratch within its limit."""
    chip, spec, itemsize = launcher.chip, layer.spec, queries.element_size()
    capacity, heads = len(work.runs) * _RUN, spec.num_heads
    head_bytes = capacity * (layer.nope_dim + layer.value_dim) * itemsize
    passes = -(-heads // max(latent_tiles.EXPANDED_BYTES // head_bytes, 1))
    each = -(-heads // passes)
    keys, values = (out.new_empty((each, capacity, n)) for n in (layer.nope_dim, layer.value_dim))
    shared_keys = out.new_empty((capacity, layer.rope_dim)) if layer.rope_dim else None
    tile = latent_tiles.for_expanded(
        chip, layer.nope_dim + layer.rope_dim, layer.value_dim, itemsize
    )
    shares = min(len(work.runs), max(-(-len(queries) // _RUN), 32))

    for first in range(0, heads, each):
        count = min(each, heads - first)
        for matrices, target in ((layer.key_up, keys), (layer.value_up, values)):
            n, are_keys = target.shape[2], target is keys
            product = latent_tiles.for_expansion(chip, n, layer.rank, itemsize)
            launcher.chain(
                latent_expanded.expand_latents,
                (count * -(-n // product.n), shares),
                *(cache, blocks, work.runs, work.num_runs, matrices, target),
                *(shared_keys if are_keys else None, blocks.shape[1], first, capacity),
                *(n, are_keys, *_cache_sizes(layer, cache)),
                **tile_settings(product),
            )
        launcher.chain(
            latent_expanded.attend_expanded,
            (len(work.tiles) * count,),
            *(queries, out, keys, shared_keys, values, work.tiles),
            *(layer.rotary, layer.query_scales, first, count, capacity),
            *(spec.scale * math.log2(math.e), queries.shape[1], heads),
            *(layer.nope_dim, layer.rope_dim, layer.value_dim, tile.queries, tile.positions),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _cache_sizes(layer: LatentLayer, cache: torch.Tensor) -> tuple[int, int, int, int]:
    return layer.rank, layer.rope_dim, cache.shape[1], cache.stride(0)
