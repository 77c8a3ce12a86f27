"""A mixture of experts: tokens are sorted by expert, and only experts in use are read."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from paceline.platforms.mixture import Routed, Routing
from paceline.platforms.tensors import Norm
from paceline.platforms.tpu.cells import program
from paceline.platforms.tpu.programs.layers import Matrix, capped, normalized, project
from paceline.platforms.tpu.programs.work import list_items

_MAX_TILE = 128  # the matrix unit's height


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    router: Matrix
    ups: Matrix  # stacked on a first axis
    downs: Matrix
    selection_bias: Any
    factors: Any
    routing: Routing = field(metadata={"static": True})


@program()
def route(x: Array, experts: Experts, norm: Norm) -> tuple[Array, ...]:
    """The normalised tokens, their experts and shares, and the gates if the router has them."""
    x, routing = normalized(x, norm).astype(x.dtype), experts.routing
    logits, gates = project(x.astype(experts.router.values.dtype), experts.router), []
    if routing.gates_shared:
        logits, gates = logits[:, :-1], [jax.nn.sigmoid(logits[:, -1:])]
    logits = capped(logits, routing.softcap)
    scores = jax.nn.sigmoid(logits) if routing.sigmoid else jax.nn.softmax(logits)
    keys = scores if experts.selection_bias is None else scores + experts.selection_bias
    if routing.top_groups < routing.groups:
        grouped = keys.reshape(len(x), routing.groups, -1)
        group_scores = lax.top_k(grouped, 1 + routing.sigmoid)[0].sum(2)
        best = lax.top_k(group_scores, routing.top_groups)[1]
        is_kept = (best[:, None, :] == jnp.arange(routing.groups)[:, None]).any(2, keepdims=True)
        keys = jnp.where(is_kept, grouped, -jnp.inf).reshape(keys.shape)
    chosen = lax.top_k(keys, routing.top_k)[1]
    shares = jnp.take_along_axis(scores, chosen, 1)
    if routing.renormalize:
        shares /= shares.sum(1, keepdims=True) + routing.epsilon
    if experts.factors is not None:
        shares *= experts.factors[chosen]
    return x, chosen, shares, *gates


@program()
def apply_experts(
    routed: Routed, experts: Experts, residual: Array | None, shared: Array | None
) -> tuple[Array]:
    x, norm, chosen, shares, gates = routed
    x, top_k = normalized(x, norm).astype(x.dtype), experts.routing.top_k
    order = jnp.argsort(chosen.reshape(-1))
    counts = (chosen.reshape(-1, 1) == jnp.arange(len(experts.downs.values))).sum(0)
    y = _run_sorted(x[order // top_k], counts, experts, min(len(x), _MAX_TILE))
    total = (shares[..., None] * y[jnp.argsort(order)].reshape(len(x), top_k, -1)).sum(1)
    if shared is not None:
        total += shared if gates is None else gates * shared
    return ((total if residual is None else residual + total).astype(x.dtype),)


def _run_sorted(x: Array, counts: Array, experts: Experts, tile: int) -> Array:
    """Expert e takes the next `counts[e]` rows."""
    starts = counts.cumsum() - counts
    num_items, tiles, owners = list_items(starts, counts, len(x), tile)

    def run_item(item: Array, out: Array) -> Array:
        expert, first = owners[item], tiles[item] * tile
        inner = project(lax.dynamic_slice_in_dim(x, first, tile), experts.ups[expert])
        y = project(inner.astype(x.dtype), experts.downs[expert])
        # Rows past this expert's are wrong, until the items that follow write them.
        is_earlier = first + jnp.arange(tile)[:, None] < starts[expert]
        y = jnp.where(is_earlier, lax.dynamic_slice_in_dim(out, first, tile), y)
        return lax.dynamic_update_slice_in_dim(out, y, first, 0)

    out: Array = lax.fori_loop(0, num_items, run_item, jnp.zeros(x.shape, jnp.float32))
    return out
