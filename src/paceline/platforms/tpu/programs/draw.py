"""Draws tokens, and scores them."""

import jax.numpy as jnp
from jax import Array, lax

from paceline.platforms.tensors import FloatColumn, IntColumn, ScheduleColumn
from paceline.platforms.tpu.cells import program
from paceline.platforms.tpu.programs.tables import scheduled


@program(updates=1)
def draw(
    tokens: Array,
    logits: Array,
    num_seqs: Array,
    schedule: Array,
    computed: Array,
    ints: Array,
    floats: Array,
) -> tuple[Array, Array]:
    rows = scheduled(schedule, ScheduleColumn.ROW, len(logits))
    positions, settings = computed[rows], list(ints[rows].T)
    temperature = floats[rows, int(FloatColumn.TEMPERATURE), None]
    seed = settings[IntColumn.SEED_LOW], settings[IntColumn.SEED_HIGH]
    noise = _gumbel_noise(*seed, positions, logits.shape[1])
    x = jnp.where(temperature > 0, logits / temperature + noise, logits)
    can_draw = (x > -jnp.inf).any(1) & ~jnp.isnan(x).any(1)
    drawn = jnp.where(can_draw, lax.argmax(x, 1, jnp.int32), -1)
    stores = (jnp.arange(len(logits)) < num_seqs) & (positions >= settings[IntColumn.KNOWN_LEN])
    targets = jnp.where(stores, rows, len(tokens))  # the others are out of bounds
    return tokens.at[targets, positions].set(jnp.maximum(drawn, 0), mode="drop"), drawn


def _gumbel_noise(seed_low: Array, seed_high: Array, positions: Array, vocab_size: int) -> Array:
    """The reference's `gumbel_noise`, for each row."""
    low, high, at = (x.view(jnp.uint32)[:, None] for x in (seed_low, seed_high, positions))
    first_key = _mix(_mix(at + jnp.uint32(0x9E3779B9)) + low)
    second_key = _mix(_mix(low ^ jnp.uint32(0x7F4A7C15)) + _mix(high + first_key))
    bits = _mix(_mix(jnp.arange(vocab_size, dtype=jnp.uint32) + first_key) ^ second_key)
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _mix(x: Array) -> Array:
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.bitwise_xor(x, x >> 16)


@program()
def score(
    logits: Array,
    chosen: Array,
    extra_ids: Array,
    num_extra: Array,
    temperatures: Array,
    normalize: Array,
    *,
    top_n: int,
) -> tuple[Array, Array, Array, Array]:
    """The fields of `Scores`. Only the first `num_extra` columns of `extra_ids` are ranked."""
    ids = jnp.concatenate([jnp.maximum(chosen, 0)[:, None], extra_ids], axis=1)
    named = jnp.take_along_axis(logits, ids, axis=1)
    best, best_ids = lax.top_k(jnp.where(logits == 0, 0, logits), top_n)  # the two zeros tie

    def rank(column: Array, ranks: Array) -> Array:
        return ranks.at[:, column].set(1 + (logits > named[:, column, None]).sum(1))

    ranks = lax.fori_loop(0, 1 + num_extra, rank, jnp.zeros_like(ids))
    # Not the first of `best`: given a slice of it, XLA sorts the whole vocabulary.
    peak = jnp.where(normalize, logits.max(1, keepdims=True), 0)
    temperatures = temperatures[:, None]
    total = jnp.exp((logits - peak) / temperatures).sum(1, keepdims=True)
    shift = jnp.where(normalize, jnp.log(total), 0)
    values, best = ((x - peak) / temperatures - shift for x in (named, best))
    return values, ranks, best_ids, best
