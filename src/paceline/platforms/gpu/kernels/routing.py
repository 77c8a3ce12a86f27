"""The op `route_by_softplus`."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF, await_inputs, softplus


@triton.jit
def route_by_softplus(
    shares: tl.tensor,
    chosen: tl.tensor,
    logits: tl.tensor,
    selection_bias: tl.tensor,
    table: tl.tensor,
    token_ids: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token. NaN logits give real experts, with shares of NaN."""
    token, places = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))
    logits += token.to(tl.int64) * EXPERTS
    await_inputs(PDL)
    if table is not None:
        experts = tl.load(table + tl.load(token_ids + token) * TOP_K + places, places < TOP_K, 0)
    else:
        ids = tl.arange(0, triton.next_power_of_2(EXPERTS))
        keys = tl.sqrt(softplus(tl.load(logits + ids, ids < EXPERTS, 0.0)))
        keys += tl.load(selection_bias + ids, ids < EXPERTS, 0.0)
        keys = tl.where(ids < EXPERTS, tl.where(keys > -1e30, keys, -1e30), MINUS_INF)
        experts = tl.zeros(places.shape, tl.int32)
        for place in range(TOP_K):
            best = tl.argmax(keys, 0)
            keys = tl.where(ids == best, MINUS_INF, keys)
            experts = tl.where(places == place, best, experts)
    scores = tl.where(places < TOP_K, tl.sqrt(softplus(tl.load(logits + experts))), 0.0)
    tl.store(chosen + token * TOP_K + places, experts, places < TOP_K)
    scores *= scale / (tl.sum(scores) + 1e-20)
    tl.store(shares + token * TOP_K + places, scores, places < TOP_K)
