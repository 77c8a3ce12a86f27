"""Rotation, the cache write, and attention through the cache.

A cache is [blocks, block_size, width]. A token's line has its keys, head by head, then its values.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from paceline.platforms.tensors import AttentionSpec, Norm
from paceline.platforms.tpu.cells import program
from paceline.platforms.tpu.programs.layers import normalized
from paceline.platforms.tpu.programs.paged_attention import attend_with_pallas
from paceline.platforms.tpu.programs.softmax import Item, Sums
from paceline.platforms.tpu.programs.work import AttentionPlan, query_tile

_LANES = 128  # a TPU stores and copies lines in multiples of this
_CHUNK = 128


def cache_width(spec: AttentionSpec) -> int:
    return -(-2 * spec.num_kv_heads * spec.head_dim // _LANES) * _LANES


@program(updates=1)
def attention(
    cache: Array,
    qkv: Array,
    rotary: Array | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    v_norm: Norm | None,
    query_scales: Array | None,
    sinks: Array | None,
    positions: Array,
    slots: Array,
    plan: AttentionPlan,
    *,
    spec: AttentionSpec,
    value_scale: float,
    stores: bool,
    kernel: str,
) -> tuple[Array, Array]:
    (num_tokens, _), kv_heads, dim = qkv.shape, spec.num_kv_heads, spec.head_dim
    rotated = (spec.num_heads + kv_heads * stores) * dim
    heads = qkv[:, :rotated].reshape(num_tokens, -1, dim)
    angles = None if rotary is None else rotary[positions, None]
    q = _rotate(normalized(heads[:, : spec.num_heads], q_norm), angles)
    q = (q if query_scales is None else q * query_scales[positions, None, None]).astype(qkv.dtype)
    if stores:
        k = _rotate(normalized(heads[:, spec.num_heads :], k_norm), angles).astype(qkv.dtype)
        v = qkv[:, rotated : rotated + kv_heads * spec.value_dim].reshape(num_tokens, kv_heads, -1)
        v = (normalized(v, v_norm) * value_scale).astype(qkv.dtype)
        v = jnp.pad(v, ((0, 0), (0, 0), (0, spec.value_padding)))
        cache = _store(cache, jnp.concatenate([k, v], axis=1).reshape(num_tokens, -1), slots)

    tile = query_tile(num_tokens)
    q = q.reshape(-1, tile, kv_heads, spec.num_heads // kv_heads, dim).transpose(0, 2, 3, 1, 4)
    tiles = q.reshape(len(q), kv_heads, -1, dim)  # [tiles, kv_heads, rows, head_dim]
    if sinks is not None:
        sinks = jnp.repeat(sinks[: spec.num_heads], tile).reshape(kv_heads, -1, 1)
    if kernel == "xla":
        out = _attend(tiles, sinks, cache, plan, spec, tile)
    else:
        out = attend_with_pallas(tiles, sinks, cache, plan, spec, tile, kernel == "interpreted")
    out = out.reshape(q.shape)[..., : spec.value_dim]
    return cache, out.transpose(0, 3, 1, 2, 4).reshape(num_tokens, -1)


def _rotate(x: Array, angles: Array | None) -> Array:
    if angles is None:
        return x
    cos, sin = jnp.split(angles, 2, axis=-1)
    first, second, rest = jnp.split(x, [cos.shape[-1], angles.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _store(cache: Array, lines: Array, slots: Array) -> Array:
    num_blocks, block_size, width = cache.shape
    lines = jnp.pad(lines, ((0, 0), (0, width - lines.shape[1])))
    blocks = jnp.where(slots < 0, num_blocks, slots // block_size)  # padding is out of bounds
    return cache.at[blocks, slots % block_size].set(lines.view(cache.dtype), mode="drop")


def _attend(
    q: Array, sinks: Array | None, cache: Array, plan: AttentionPlan, spec: AttentionSpec, tile: int
) -> Array:
    """The Pallas kernel's work as plain loops, which any XLA device can compile."""
    block_size, kv_heads = cache.shape[1], spec.num_kv_heads
    chunk = max(_CHUNK, block_size)

    def run_item(index: Array, out: Array) -> Array:
        place, seq = plan.item_tiles[index], plan.item_seqs[index]
        item = Item(
            spec, tile, plan.starts[seq] - place * tile, plan.counts[seq], plan.lengths[seq]
        )
        absorb, (begin, end) = jax.vmap(item.absorb, in_axes=(0, 0, 1, 1, None)), item.span()

        def run_chunk(number: Array, sums: Sums) -> Sums:
            pages = number * (chunk // block_size) + jnp.arange(chunk // block_size)
            lines = cache[plan.blocks[seq, 0, pages]][..., : 2 * kv_heads * spec.head_dim]
            k, v = jnp.split(lines.view(q.dtype).reshape(chunk, 2 * kv_heads, -1), 2, axis=1)
            return absorb(sums, q[place], k, v, number * chunk)

        sums = lax.fori_loop(begin // chunk, -(-end // chunk), run_chunk, Sums.empty(q.shape[1:]))
        result = sums.result(sinks).astype(q.dtype)
        return out.at[place].set(jnp.where(item.owns(result.shape), result, out[place]))

    out: Array = lax.fori_loop(0, plan.num_items, run_item, jnp.zeros_like(q))
    return out
