"""The part of `Ops` that only platforms with `Feature.LATENT_ATTENTION` implement.

The cache holds one row for each position: a latent of `rank` values, then a key of `rope_dim`
values that all heads share. A head's key is its own projection of the latent, followed by that
shared key, and its value is another projection. A platform may expand latents to keys and values.
Or it may absorb the key's projection into the query, mix the latents themselves, and project the
mixture. The two differ only in rounding.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from paceline.platforms.tensors import AttentionSpec, Batch, LayerCache, Norm, Tensor

HeadWeights: TypeAlias = Any  # a handle, as `LinearWeight` is


def latent_spec(
    num_heads: int, rank: int, rope_dim: int, scale: float, num_chosen: int | None = None
) -> AttentionSpec:
    """Once absorbed, it is attention with one key head, whose values are its leading columns."""
    return AttentionSpec(
        *(num_heads, 1, rank + rope_dim, scale),
        value_padding=rope_dim,
        is_plain=True,
        is_latent=True,
        num_chosen=num_chosen,
    )


@dataclass(frozen=True)
class LatentLayer:
    spec: AttentionSpec  # from `latent_spec`
    nope_dim: int  # of a head's query and key, before the part that may rotate
    value_dim: int
    key_up: HeadWeights  # [heads, rank, nope_dim]: the transpose of each key's projection
    value_up: HeadWeights  # [heads, value_dim, rank]
    norm: Norm  # RMS, of the latent
    query_norm: Norm | None  # RMS with the same eps, if the queries come from a latent too
    rotary: Tensor | None  # as in `AttentionLayer`, for all of `rope_dim`
    query_scales: Tensor | None = None  # as in `AttentionLayer`

    @property
    def rank(self) -> int:
        return self.spec.value_dim

    @property
    def rope_dim(self) -> int:
        return self.spec.value_padding


class LatentOps:
    """All but `pack_heads` can be recorded in a graph."""

    def pack_heads(self, matrices: torch.Tensor, into: HeadWeights | None = None) -> HeadWeights:
        """Copy floats [heads, outputs, inputs] to new memory, or to that of `into`."""
        raise NotImplementedError

    def multiply_heads(self, x: Tensor, heads: HeadWeights) -> Tensor:
        """From [T, heads * inputs] to [T, heads * outputs], each head by its own matrix."""
        raise NotImplementedError

    def store_latents(
        self, x: Tensor, start: int, layer: LatentLayer, cache: LayerCache, batch: Batch
    ) -> Tensor:
        """Norm the latent and rotate the shared key, which `x` has from `start`, into the cache.

        With a `query_norm`, the result is the norm of the columns before. Otherwise it is `x`,
        which stays as it is in either case.
        """
        raise NotImplementedError

    def latent_attention(
        self,
        queries: Tensor,
        layer: LatentLayer,
        cache: LayerCache,
        batch: Batch,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Rotate the queries, and attend through a cache that already has this step's rows.

        `queries` has nope_dim + rope_dim columns for each head, and perhaps further ones. The
        result is [T, heads * value_dim], undefined for padding.

        If the spec has `num_chosen`, a token reads only its row of `chosen`, int32 [T, num_chosen]:
        positions in its sequence, then -1. A context that fits in a row must be there whole.
        """
        raise NotImplementedError
