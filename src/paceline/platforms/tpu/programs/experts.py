"""A mixture of experts: tokens are sorted by expert, and only experts in use are read."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax

from paceline.platforms.tensors import Norm, Routing
from paceline.platforms.tpu.cells import program
from paceline.platforms.tpu.programs.layers import Matrix, normalized, project
from paceline.platforms.tpu.programs.work import list_items

_MAX_TILE = 128  # the matrix unit's height


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    router: Matrix
    gate_ups: Matrix  # stacked on a first axis
    downs: Matrix
    routing: Routing = field(metadata={"static": True})


@program()
def mix_experts(x: Array, experts: Experts, norm: Norm, residual: Array) -> tuple[Array]:
    x, top_k = normalized(x, norm).astype(x.dtype), experts.routing.top_k
    all_shares = jax.nn.softmax(project(x, experts.router))
    shares, chosen = lax.top_k(all_shares, top_k)
    if experts.routing.renormalize:
        shares /= shares.sum(1, keepdims=True)
    order = jnp.argsort(chosen.reshape(-1))
    counts = (chosen.reshape(-1, 1) == jnp.arange(all_shares.shape[1])).sum(0)
    y = _run_sorted(x[order // top_k], counts, experts, min(len(x), _MAX_TILE))
    y = y[jnp.argsort(order)].reshape(len(x), top_k, -1)
    return ((residual + (shares[..., None] * y).sum(1)).astype(x.dtype),)


def _run_sorted(x: Array, counts: Array, experts: Experts, tile: int) -> Array:
    """Expert e takes the next `counts[e]` rows."""
    starts = counts.cumsum() - counts
    num_items, tiles, owners = list_items(starts, counts, len(x), tile)

    def run_item(item: Array, out: Array) -> Array:
        expert, first = owners[item], tiles[item] * tile
        inner = project(lax.dynamic_slice_in_dim(x, first, tile), experts.gate_ups[expert])
        y = project(inner.astype(x.dtype), experts.downs[expert])
        # Rows past this expert's are wrong, until the items that follow write them.
        is_earlier = first + jnp.arange(tile)[:, None] < starts[expert]
        y = jnp.where(is_earlier, lax.dynamic_slice_in_dim(out, first, tile), y)
        return lax.dynamic_update_slice_in_dim(out, y, first, 0)

    out: Array = lax.fori_loop(0, num_items, run_item, jnp.zeros(x.shape, jnp.float32))
    return out
