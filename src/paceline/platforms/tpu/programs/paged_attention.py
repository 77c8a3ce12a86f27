"""The Pallas kernel for paged attention. One grid step is one item of the step's plan.

The cache stays in the chip's main memory. An item copies only the pages that its queries see,
a chunk at a time, into one of two buffers while it works on the other. So no shape depends on a
context's length, and one kernel serves prefill, decode and their mixtures.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from paceline.platforms.tensors import AttentionSpec
from paceline.platforms.tpu.programs.softmax import Item, Sums
from paceline.platforms.tpu.programs.work import AttentionPlan

_USUAL_VECTOR_BYTES = 2**24  # what a kernel gets unless it asks, and all that a v4 has
_BUFFER_BYTES = 2**20  # for each of the two, if a chunk of 128 tokens fits


def attend_with_pallas(
    q: Array,
    sinks: Array | None,
    cache: Array,
    plan: AttentionPlan,
    spec: AttentionSpec,
    tile: int,
    interpret: bool,
) -> Array:
    """`q` and the result are [tiles, kv_heads, rows, head_dim], and `sinks` [kv_heads, rows, 1]."""
    _, block_size, width = cache.shape
    fits = _BUFFER_BYTES // (width * cache.dtype.itemsize)
    chunk = max(256 if fits >= 256 else 128, block_size)
    column = pltpu.VMEM((*q.shape[1:3], 1), jnp.float32)
    by_tile = pl.BlockSpec((None, *q.shape[1:]), lambda item, tiles, *_: (tiles[item], 0, 0, 0))
    # One sequence's at a time: the whole table can outgrow scalar memory.
    blocks = pl.BlockSpec(
        (None, *plan.blocks.shape[1:]),
        lambda item, _, seqs, *__: (seqs[item], 0, 0),
        memory_space=pltpu.SMEM,
    )
    by_row = None if sinks is None else pl.BlockSpec(sinks.shape, lambda *_: (0, 0, 0))
    scalars = plan.item_tiles, plan.item_seqs, plan.starts, plan.counts, plan.lengths
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=len(scalars),
        grid=(jnp.maximum(plan.num_items, 1),),
        in_specs=[blocks, by_tile, by_row, pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=by_tile,
        scratch_shapes=[
            pltpu.VMEM((2, chunk, width), cache.dtype),
            pltpu.SemaphoreType.DMA((2,)),
            Sums(column, column, pltpu.VMEM(q.shape[1:], jnp.float32)),
        ],
    )
    out: Array = pl.pallas_call(
        partial(_kernel, spec=spec, tile=tile),
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=grid,
        # In order: a tile's items come one after another, and each adds its rows to the last's.
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=_vector_bytes(q, cache, chunk)
        ),
        interpret=pltpu.InterpretParams() if interpret else False,
        name="paged_attention",
    )(*scalars, plan.blocks, q, sinks, cache)
    return out


def _vector_bytes(q: Array, cache: Array, chunk: int) -> int:
    """The buffers, and 12 tiles in float32: four of queries and results, three sums, and spills."""
    _, heads, rows, dim = q.shape
    tiles = 12 * heads * rows * max(dim, 128) * 4
    return max(2 * chunk * cache.shape[2] * cache.dtype.itemsize + tiles, _USUAL_VECTOR_BYTES)


def _kernel(*refs: Any, spec: AttentionSpec, tile: int) -> None:
    tiles, seqs, starts, counts, lengths, blocks, q, sinks, cache, out = refs[:-3]
    buffers, arrivals, sums = refs[-3:]
    index, block_size, chunk = pl.program_id(0), cache.shape[1], buffers.shape[1]
    seq = seqs[index]
    item = Item(spec, tile, starts[seq] - tiles[index] * tile, counts[seq], lengths[seq])
    begin, end = item.span()

    def copy_chunk(number: Array, *, wait: bool) -> None:
        """Start or await the copies of a chunk's pages. Past the span there are none."""
        side, first_page = number & 1, number * (chunk // block_size)

        @pl.loop(
            jnp.maximum(first_page, lax.div(begin, block_size)),
            jnp.minimum(first_page + chunk // block_size, pl.cdiv(end, block_size)),
        )
        def _(page: Array) -> None:
            offset = pl.multiple_of((page - first_page) * block_size, block_size)
            target = buffers.at[side, pl.ds(offset, block_size)]
            copy = pltpu.make_async_copy(cache.at[blocks[0, page]], target, arrivals.at[side])
            if wait:
                copy.wait()
            else:
                copy.start()

    copy_chunk(lax.div(begin, chunk), wait=False)
    for ref, empty in zip(sums, Sums.empty(q.shape), strict=True):
        ref[...] = empty

    @pl.loop(lax.div(begin, chunk), pl.cdiv(end, chunk))
    def _(number: Array) -> None:
        copy_chunk(number + 1, wait=False)
        copy_chunk(number, wait=True)
        for head in range(spec.num_kv_heads):
            k, v = (
                buffers[number & 1, :, pl.ds(place * spec.head_dim, spec.head_dim)]
                for place in (head, spec.num_kv_heads + head)
            )
            so_far = Sums(*(ref[head] for ref in sums))
            for ref, new in zip(
                sums, item.absorb(so_far, q[head], k, v, number * chunk), strict=True
            ):
                ref[head] = new

    result = Sums(*(ref[...] for ref in sums)).result(None if sinks is None else sinks[...])
    others = out[...].astype(jnp.float32)
    out[...] = jnp.where(item.owns(result.shape), result, others).astype(out.dtype)
