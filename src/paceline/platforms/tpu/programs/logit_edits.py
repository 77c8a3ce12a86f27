"""The stages that change logits [S, V] before the draw. None sorts, which a TPU does slowly."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from paceline.platforms.tensors import FloatColumn, IntColumn, ScheduleColumn
from paceline.platforms.tpu.cells import program
from paceline.platforms.tpu.programs.tables import scheduled

_HISTORY_CHUNK = 256
_LARGEST = float(np.finfo(np.float32).max)


@program(updates=1)
def mask(logits: Array, bitmasks: Array) -> tuple[Array]:
    vocab_size = logits.shape[1]
    words = jnp.repeat(bitmasks, 32, axis=1)[:, :vocab_size]
    return (jnp.where(words >> jnp.arange(vocab_size) % 32 & 1, logits, -jnp.inf),)


@program(updates=1)
def bias(logits: Array, places: Array, values: Array) -> tuple[Array]:
    return (logits.at[tuple(places)].add(values, mode="drop"),)


@program(updates=1)
def penalize(
    logits: Array,
    seqs: Array,
    num_seqs: Array,
    schedule: Array,
    tokens: Array,
    computed: Array,
    ints: Array,
    floats: Array,
) -> tuple[Array]:
    """The work follows the rows that ask and their real histories, not the tables' size."""

    def penalize_row(index: Array, logits: Array) -> Array:
        seq = seqs[index]
        row, x = schedule[seq, int(ScheduleColumn.ROW)], logits[seq]
        prompt_len, settings = ints[row, int(IntColumn.PROMPT_LEN)], list(floats[row])
        counts = _count(tokens[row], prompt_len, computed[row], len(x))
        is_seen = counts + _count(tokens[row], jnp.int32(0), prompt_len, len(x)) > 0
        repetition = settings[FloatColumn.REPETITION_PENALTY]
        scaled = jnp.where(x > 0, _divide(x, repetition), x * repetition)
        x = jnp.where(is_seen & jnp.isfinite(x), scaled.clip(-_LARGEST, _LARGEST), x)
        x -= settings[FloatColumn.FREQUENCY_PENALTY] * counts
        return logits.at[seq].set(x - settings[FloatColumn.PRESENCE_PENALTY] * (counts > 0))

    return (lax.fori_loop(0, num_seqs, penalize_row, logits),)


def _count(tokens: Array, begin: Array, end: Array, vocab_size: int) -> Array:
    """How often each id is among `tokens[begin:end]`."""

    def add_chunk(number: Array, counts: Array) -> Array:
        places = begin + number * _HISTORY_CHUNK + jnp.arange(_HISTORY_CHUNK)
        return counts.at[tokens[places]].add((places < end).astype(jnp.int32))

    num_chunks = -((begin - end) // _HISTORY_CHUNK)
    counts: Array = lax.fori_loop(0, num_chunks, add_chunk, jnp.zeros(vocab_size, jnp.int32))
    return counts


def _divide(x: Array, positive: Array) -> Array:
    """XLA takes a subnormal divisor for zero, so that one is read from its bits."""
    bits = positive.view(jnp.int32)
    return jnp.where(bits < 2**23, x / (bits * 2.0**-23) * 2.0**126, x / positive)


@program(updates=1)
def truncate(
    logits: Array, num_seqs: Array, schedule: Array, ints: Array, floats: Array
) -> tuple[Array]:
    rows = scheduled(schedule, ScheduleColumn.ROW, len(logits))
    settings, top_k = list(floats[rows].T[..., None]), ints[rows, int(IntColumn.TOP_K), None]
    temperature, top_p = settings[FloatColumn.TEMPERATURE], settings[FloatColumn.TOP_P]
    peak = logits.max(1, keepdims=True)
    is_active = (jnp.arange(len(logits))[:, None] < num_seqs) & (temperature > 0)
    is_active &= jnp.isfinite(peak)

    def weigh(x: Array) -> Array:
        return jnp.exp((x - peak) / temperature)  # the best token's is 1

    logits = jnp.where(is_active & (weigh(logits) < settings[FloatColumn.MIN_P]), -jnp.inf, logits)
    logits = _keep_best(logits, jnp.ones_like, top_k, is_active & (top_k > 0))
    mass = top_p * weigh(logits).sum(1, keepdims=True)
    return (_keep_best(logits, weigh, jnp.maximum(mass, 1), is_active & (top_p < 1)),)


def _keep_best(
    logits: Array, weigh: Callable[[Array], Array], enough: Array, is_active: Array
) -> Array:
    """Keep the fewest best tokens that weigh `enough`, finding the border one bit at a time."""
    bits = jnp.where(logits == 0, 0, logits).view(jnp.uint32)  # the two zeros tie
    top_bit = jnp.uint32(2**31)
    keys, weights = jnp.where(bits >= top_bit, ~bits, bits | top_bit), weigh(logits)

    def try_bit(place: Array, border: Array) -> Array:
        higher = border | top_bit >> place.astype(jnp.uint32)
        weight = jnp.where(keys >= higher, weights, 0).sum(1, keepdims=True)
        return jnp.where(weight >= enough, higher, border)

    lowest = jnp.zeros((len(logits), 1), jnp.uint32)
    border = lax.fori_loop(0, jnp.where(is_active.any(), 32, 0), try_bit, lowest)
    return jnp.where(is_active & (keys < border), -jnp.inf, logits)
