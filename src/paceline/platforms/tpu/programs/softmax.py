"""One item of attention, a chunk of context at a time: what the Pallas and XLA forms share.

A tile's rows are its tokens, once for each query head of a group: row = head * tile + token.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from paceline.platforms.tensors import AttentionSpec
from paceline.platforms.tpu.programs.layers import capped, matmul

_LOWEST = -1e30  # finite, so that a row that has seen nothing yet makes no NaN


class Sums(NamedTuple):
    """A running softmax, in float32."""

    peak: Any  # [..., rows, 1]
    mass: Any  # [..., rows, 1]
    values: Any  # [..., rows, head_dim]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Sums":
        column, dtype = (*shape[:-1], 1), jnp.float32
        return cls(
            jnp.full(column, _LOWEST, dtype), jnp.zeros(column, dtype), jnp.zeros(shape, dtype)
        )

    def result(self, sinks: Array | None) -> Array:
        """`sinks` has the shape of `peak`."""
        mass = self.mass if sinks is None else self.mass + jnp.exp(sinks - self.peak)
        out: Array = self.values / mass
        return out


class Item(NamedTuple):
    """One sequence's part of one tile of queries. The arrays are scalars."""

    spec: AttentionSpec
    tile: int  # a power of two
    first_token: Array  # the sequence's, counted from the tile's start; may be negative
    num_tokens: Array
    length: Array

    def span(self) -> tuple[Array, Array]:
        """The first position that any of its queries sees, and the end of those."""
        origin = self.length - self.num_tokens - self.first_token  # the tile's first position
        end = jnp.minimum(origin + self.tile, self.length) if self.spec.causal else self.length
        if self.spec.window is None:
            return jnp.zeros_like(end), end
        first_query = origin + jnp.maximum(self.first_token, 0)
        return jnp.maximum(first_query - self.spec.window + 1, 0), end

    def owns(self, shape: tuple[int, ...]) -> Array:
        """Whether each row of [..., rows, columns] is one of the sequence's."""
        index = self._index_in_sequence(shape)
        return (index >= 0) & (index < self.num_tokens)

    def absorb(self, sums: Sums, q: Array, k: Array, v: Array, at: Array) -> Sums:
        """Add one head's keys and values [chunk, head_dim], which start at position `at`."""
        spec, (begin, end) = self.spec, self.span()
        scores = capped(matmul(q, k, 1) * spec.scale, spec.softcap)
        keys = at + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        queries = self.length - self.num_tokens + self._index_in_sequence(scores.shape)
        is_seen = keys <= queries if spec.causal else keys < end
        if spec.window is not None:
            is_seen &= keys > queries - spec.window
        scores = jnp.where(is_seen, scores, -jnp.inf)
        # Outside the span there may be NaN, which even a weight of zero would let through.
        places = at + lax.broadcasted_iota(jnp.int32, v.shape, 0)
        v = jnp.where((places >= begin) & (places < end), v.astype(jnp.float32), 0).astype(q.dtype)

        peak = jnp.maximum(sums.peak, scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(sums.peak - peak)
        mass = sums.mass * decay + weights.sum(1, keepdims=True)
        return Sums(peak, mass, sums.values * decay + matmul(weights.astype(q.dtype), v, 0))

    def _index_in_sequence(self, shape: tuple[int, ...]) -> Array:
        rows = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2)
        return (rows & (self.tile - 1)) - self.first_token
