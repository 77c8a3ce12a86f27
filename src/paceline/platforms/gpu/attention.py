"""`Ops.gather_inputs` and `Ops.attention` on a GPU. No launch depends on a context's length."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import triton

from paceline.platforms.gpu import tiles
from paceline.platforms.gpu.kernels import inputs
from paceline.platforms.gpu.kernels.common import padded
from paceline.platforms.gpu.kernels.decode_attention import decode_attention
from paceline.platforms.gpu.kernels.prefill_attention import prefill_attention
from paceline.platforms.gpu.kernels.rotary import rotate_and_store
from paceline.platforms.gpu.kernels.shared_attention import (
    MOST_MEMBERS,
    find_prefix_groups,
    shared_attention,
)
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Batch, BatchShape, RowTables

_LONG_DUMMY_PROMPT = 128  # tokens


@dataclass(frozen=True)
class SharedPlan:
    """For the prefixes that a step's sequences share. See kernels/shared_attention.py."""

    tile: tiles.AttentionTile
    prefix_groups: torch.Tensor
    items: torch.Tensor
    target: int  # about how many spans they are cut into
    num_partials: int  # at most


@dataclass(frozen=True)
class AttentionPlan:
    """One step's work lists and scratch, shared by all layers of the same spec."""

    decode_tiles: list[tiles.AttentionTile]  # one; while kernels compile, both that could be chosen
    prefill_tile: tiles.AttentionTile
    decode_items: torch.Tensor
    prefill_items: torch.Tensor
    partials: torch.Tensor  # float32 [spans, heads, dim]
    log_masses: torch.Tensor  # float32 [spans, heads]
    arrivals: torch.Tensor  # int32 [decode items, kv_heads]; zero between kernels
    shared: SharedPlan | None


def padded_dim(spec: AttentionSpec) -> int:
    return int(padded(spec.head_dim))


def gather(launcher: Launcher, tables: RowTables, shape: BatchShape) -> Batch:
    """The batch's `slots` has those of all block tables, one after another."""
    num_tokens, num_tables = shape.num_tokens, tables.num_block_tables
    # Each table's slots start at a multiple of 16 bytes, or Triton would compile for both cases.
    stride = num_tokens if num_tables == 1 else -(-num_tokens // 4) * 4
    sizes = num_tokens, num_tokens, num_tables * stride, shape.num_seqs
    token_ids, positions, slots, last_tokens = map(tables.computed.new_empty, sizes)
    launcher.run(
        inputs.gather,
        (shape.num_seqs + 1,),
        *(tables.schedule, tables.tokens, tables.blocks, tables.computed),
        *(token_ids, positions, slots, last_tokens),
        *(tables.tokens.shape[1], tables.blocks.shape[1], shape.num_seqs, num_tokens),
        *(tables.blocks.numel() // num_tables, stride),
        TABLES=num_tables,
        PAGE=tables.block_size,
        MAX_SEQS=max_seqs(tables),
        BLOCK=512,
    )
    return Batch(shape, tables, token_ids, positions, slots, last_tokens)


def plan(launcher: Launcher, batch: Batch, spec: AttentionSpec, itemsize: int) -> AttentionPlan:
    chip, shape, tables, dim = launcher.chip, batch.shape, batch.tables, padded_dim(spec)
    group = spec.num_heads // spec.num_kv_heads
    shared = _plan_shared_prefixes(launcher, batch, spec, dim * itemsize)
    sizes = shape.num_seqs, spec.num_kv_heads
    decode_tile = partial(tiles.for_decode, chip, *sizes, group, dim * itemsize)
    decode_tiles = [decode_tile(shared is not None)]
    if launcher.is_compiling and (unshared := decode_tile(False)) not in decode_tiles:
        decode_tiles.append(unshared)
    num_prefills = shape.num_seqs if chip.deterministic else shape.num_prefills
    mean_tokens = shape.num_tokens // max(num_prefills, 1)
    is_small = shape.num_tokens * spec.num_heads < 64 * chip.num_processors
    # With few heads, even the longest dummy prompt is small. It must still compile the large tile.
    if is_small and not (launcher.is_compiling and mean_tokens >= _LONG_DUMMY_PROMPT):
        mean_tokens = 1  # large tiles would leave over half of the processors idle
    prefill_tile = tiles.for_prefill(chip, mean_tokens, group, dim * itemsize)
    tile_tokens = prefill_tile.queries // group
    target, min_span = tiles.decode_spans(chip, *sizes, shared is not None)
    num_decode = 0 if chip.deterministic else target + shape.num_seqs
    num_prefill = num_prefills and num_prefills + (shape.num_tokens - num_prefills) // tile_tokens
    decodes, prefills = _new_items(tables, num_decode), _new_items(tables, num_prefill)
    arrivals = decodes.new_empty((num_decode, spec.num_kv_heads))
    # Without shared prefixes, the kernel reads neither list, so any tensor can stand in.
    shared_lists = (shared.prefix_groups, shared.items) if shared else (decodes, decodes)
    launcher.run(
        inputs.plan_attention,
        (shape.num_seqs + 1,),
        *(tables.schedule, tables.computed, decodes, prefills, arrivals),
        *shared_lists,
        *(num_decode, num_prefill, len(shared.items) if shared else 0),
        *(target, min_span, shared.target if shared else 1),
        KV_HEADS=spec.num_kv_heads,
        WINDOW=spec.window,
        DECODE_TILE=decode_tiles[0].positions,
        PREFILL_TILE=tile_tokens,
        SPLITS=not chip.deterministic,
        MAX_SEQS=max_seqs(tables),
    )
    num_partials = num_decode + (shared.num_partials if shared else 0)
    return AttentionPlan(
        decode_tiles,
        prefill_tile,
        decodes,
        prefills,
        partials=tables.floats.new_empty((num_partials, spec.num_heads, dim)),
        log_masses=tables.floats.new_empty((num_partials, spec.num_heads)),
        arrivals=arrivals,
        shared=shared,
    )


def _plan_shared_prefixes(
    launcher: Launcher, batch: Batch, spec: AttentionSpec, key_bytes: int
) -> SharedPlan | None:
    """Dummy steps share nothing, so while kernels compile, every step counts as sharing."""
    chip, shape, tables = launcher.chip, batch.shape, batch.tables
    if not (shape.shares_prefixes or launcher.is_compiling) or chip.deterministic:
        return None
    group = spec.num_heads // spec.num_kv_heads
    tile = tiles.for_shared(chip, group, key_bytes)
    size = min(tile.queries // group, MOST_MEMBERS)
    if spec.window is not None or min(size, shape.num_seqs) < 2:
        return None
    prefix_groups = tables.computed.new_empty((shape.num_seqs, inputs.PREFIX_GROUP_WIDTH.value))
    args = tables.schedule, tables.computed, tables.blocks, prefix_groups, tables.blocks.shape[1]
    launcher.run(
        find_prefix_groups, (shape.num_seqs,), *args, tables.block_size, size, max_seqs(tables)
    )
    target = tiles.shared_spans(chip, spec.num_kv_heads)
    items = _new_items(tables, target + shape.num_seqs // 2)
    return SharedPlan(tile, prefix_groups, items, target, size * target + shape.num_seqs)


def _new_items(tables: RowTables, count: int) -> torch.Tensor:
    items: torch.Tensor = tables.computed.new_empty((count, inputs.ITEM_WIDTH.value))
    return items


def store(
    launcher: Launcher,
    qkv: torch.Tensor,
    queries: torch.Tensor,
    layer: AttentionLayer,
    cache: torch.Tensor,
    batch: Batch,
    chained: bool = True,
) -> None:
    """Norm and rotate: queries go to `queries`, and keys and values to the cache."""
    spec = layer.spec
    launch = launcher.chain if chained else partial(launcher.run, PDL=False)
    launch(
        rotate_and_store,
        (len(qkv),),
        *(qkv, queries, cache, batch.positions, batch.slots, *_factors(layer)),
        layer.q_norm.eps if layer.q_norm else 0.0,
        *_sizes(spec, cache),
        ROTATED=0 if layer.rotary is None else layer.rotary.shape[1],
        WIDTH=qkv.shape[1],
        STORES=layer.stores,
        VALUE_DIM=spec.value_dim,
        VALUE_SCALE=layer.value_scale,
        BLOCK_HEADS=8,
        BY_TOKEN=layer.rotates_by_token,
    )


def attention(
    launcher: Launcher, qkv: torch.Tensor, layer: AttentionLayer, cache: torch.Tensor, batch: Batch
) -> torch.Tensor:
    spec, blocks = layer.spec, batch.tables.blocks
    work: AttentionPlan = batch.plan[spec]
    out = queries = qkv.new_empty((len(qkv), spec.num_heads * spec.head_dim))
    if spec.value_padding:
        out = qkv.new_empty((len(qkv), spec.num_heads * spec.value_dim))
    eps = layer.q_norm.eps if layer.q_norm else 0.0
    scale = spec.scale * math.log2(math.e)
    sizes, values = _sizes(spec, cache), (spec.value_dim, layer.value_scale)
    rotated = 0 if layer.rotary is None else layer.rotary.shape[1]
    view = spec.window, spec.softcap and spec.softcap / spec.scale

    if len(work.prefill_items) or work.shared:  # first: any sequence may read what a prefill stores
        store(launcher, qkv, queries, layer, cache, batch)
    if shared := work.shared:
        launcher.chain(
            shared_attention,
            (len(shared.items) * spec.num_kv_heads,),
            *(queries, cache, blocks, batch.tables.schedule, shared.prefix_groups, shared.items),
            *(work.partials, work.log_masses, layer.cache_scales, blocks.shape[1], scale),
            *(*sizes, view[1], shared.tile.queries, shared.tile.positions),
            num_warps=shared.tile.warps,
            num_stages=shared.tile.stages,
        )
    # A dummy step of prompts also stands for steps of its size that have decodes.
    decodes = len(work.decode_items) and (launcher.is_compiling or not batch.shape.lacks_decodes)
    for tile in work.decode_tiles if decodes else ():
        launcher.chain(
            decode_attention,
            (len(work.decode_items) * spec.num_kv_heads,),
            *(qkv, out, cache, blocks, work.decode_items),
            *(work.partials, work.log_masses, work.arrivals, *_factors(layer), layer.sinks),
            *(blocks.shape[1], int(shared is not None), eps, scale, *sizes, rotated),
            *(qkv.shape[1], layer.stores, *values, *view),
            *(tile.queries, tile.positions, tile.prefetch, layer.rotates_by_token),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    if not len(work.prefill_items):
        return out
    tile, pipeline = work.prefill_tile, None
    if spec.causal and layer.sees_ahead is None and cache.itemsize == 2:
        pipeline = tiles.for_pipeline(launcher.chip, tile, cache.shape[-1])
    if pipeline is not None:
        from paceline.platforms.gpu.pipelined import attend

        attend(launcher, queries, out, layer, cache, blocks, work.prefill_items, scale, pipeline)
    else:
        programs, parts, scratch = len(work.prefill_items) * spec.num_kv_heads, 1, [None, None]
        if spec.window is None and tile.queries <= 64:
            parts = tiles.prefill_parts(launcher.chip, programs)
            size = (parts > 1) * programs * parts * tile.queries * (cache.shape[-1] + 4)
            scratch = [work.partials.new_empty(size), launcher.arrivals]  # type: ignore[list-item]
        launcher.chain(
            prefill_attention,
            (programs, parts),
            *(queries, None if out is queries else out, cache, blocks, work.prefill_items),
            *(layer.cache_scales, layer.sinks, layer.sees_ahead, *scratch),
            *(blocks.shape[1], scale, *sizes, spec.value_dim),
            *(spec.causal, *view, tile.queries, tile.positions),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return out


def gap_of(cache: torch.Tensor) -> int:
    """The elements between one block and the next, in a cache that lies beside others."""
    return cache.stride(0) - math.prod(cache.shape[1:]) if len(cache) > 1 else 0


def _sizes(spec: AttentionSpec, cache: torch.Tensor) -> tuple[int, ...]:
    *_, page, dim = cache.shape
    return spec.num_heads, spec.num_kv_heads, spec.head_dim, dim, page, gap_of(cache)


def _factors(layer: AttentionLayer) -> tuple[torch.Tensor | None, ...]:
    """What multiplies queries, keys and values, in the order that the kernels take it."""
    gains = (x.weight if x else None for x in (layer.q_norm, layer.k_norm, layer.v_norm))
    return layer.rotary, *gains, layer.cache_scales, layer.query_scales


def max_seqs(tables: RowTables) -> int:
    """One size for a whole engine, so that no step brings a new specialisation."""
    return max(int(triton.next_power_of_2(len(tables.schedule))), 256)
