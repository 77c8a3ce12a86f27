"""Sends tokens to experts, and adds up their outputs. Pair p belongs to token p // TOP_K."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF, await_inputs, soft_cap

_LOWEST_KEY = tl.constexpr(-1e30)  # two of them still add up to a finite number


@triton.jit
def _drop_other_groups(
    keys: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BY_TWO: tl.constexpr,
) -> tl.tensor:
    """Minus infinity for the keys outside the groups with the best key, or BY_TWO the best sum."""
    ids, groups = tl.arange(0, keys.shape[0])[None, :], tl.arange(0, triton.next_power_of_2(GROUPS))
    is_member = ids // SIZE == groups[:, None]
    members = tl.where(is_member, keys[None, :], MINUS_INF)
    sums, where = tl.max(members, 1, return_indices=True)
    if BY_TWO:
        sums += tl.max(tl.where(ids == where[:, None], MINUS_INF, members), 1)
    wins_tie = (sums[None, :] == sums[:, None]) & (groups[None, :] < groups[:, None])
    places = tl.sum(((sums[None, :] > sums[:, None]) | wins_tie).to(tl.int32), 1)
    is_kept = tl.sum((is_member & (places < TOP_GROUPS)[:, None]).to(tl.int32), 0) > 0
    return tl.where(is_kept, keys, MINUS_INF)


@triton.jit
def _take_best(
    keys: tl.tensor, places: tl.tensor, ids: tl.tensor, place: tl.tensor, TAKEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    is_best = ids == tl.argmax(keys, 0)
    return tl.where(is_best, TAKEN, keys), tl.where(is_best, place, places)


@triton.jit
def route(
    logits: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    gates: tl.tensor,
    selection_bias: tl.tensor,
    factors: tl.tensor,
    EXPERTS: tl.constexpr,
    TERMS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    EPSILON: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token: see `Routing`. NaN logits give real experts, with shares of NaN.

    A token's logits are the sum of TERMS runs. With `gates`, each run ends with the gate's logit.
    """
    WIDTH: tl.constexpr = EXPERTS if gates is None else EXPERTS + 1
    TAKEN: tl.constexpr = MINUS_INF if SIGMOID else -1.0  # below every key
    token, ids = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    if selection_bias is not None:
        bias = tl.load(selection_bias + ids, ids < EXPERTS, 0.0)
    if factors is not None:
        scales = tl.load(factors + ids, ids < EXPERTS, 0.0)
    await_inputs(PDL)
    logits += token * (TERMS * WIDTH)
    x = tl.load(logits + ids, ids < EXPERTS, MINUS_INF)
    for term in tl.static_range(1, TERMS):
        x += tl.load(logits + term * WIDTH + ids, ids < EXPERTS, 0.0)
    if gates is not None:
        gate = tl.sum(tl.load(logits + tl.arange(0, TERMS) * WIDTH + EXPERTS))
    if SOFTCAP is not None:
        x = tl.where(ids < EXPERTS, soft_cap(x, SOFTCAP), MINUS_INF)
    if SIGMOID:
        weights = tl.sigmoid(x)
        keys = weights if selection_bias is None else weights + bias
        keys = tl.where(ids < EXPERTS, tl.where(keys > _LOWEST_KEY, keys, _LOWEST_KEY), TAKEN)
    else:
        weights = tl.exp(x - tl.max(x))
        keys = tl.where(ids < EXPERTS, tl.where(weights == weights, weights, 0.0), TAKEN)
    if TOP_GROUPS < GROUPS:
        keys = _drop_other_groups(keys, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, SIGMOID)
    places = tl.full(ids.shape, TOP_K, tl.int32)
    if TOP_K <= 10:
        for place in tl.static_range(TOP_K):
            keys, places = _take_best(keys, places, ids, place, TAKEN)
    else:  # unrolled, this would take seconds to compile
        for place in range(TOP_K):
            keys, places = _take_best(keys, places, ids, place, TAKEN)
    is_chosen = places < TOP_K
    if SIGMOID:
        total = tl.sum(tl.where(is_chosen, weights, 0.0)) + EPSILON if RENORMALIZE else 1.0
    else:
        total = tl.sum(tl.where(is_chosen, weights, 0.0) if RENORMALIZE else weights)
    if factors is not None:
        weights *= scales
    tl.store(experts + token * TOP_K + places, ids, is_chosen)
    tl.store(shares + token * TOP_K + places, weights / total, is_chosen)
    if gates is not None:
        tl.store(gates + token, tl.sigmoid(gate))


@triton.jit(do_not_specialize=["num_pairs", "num_groups"])
def sort_pairs(
    experts: tl.tensor,
    order: tl.tensor,
    groups: tl.tensor,
    num_pairs: tl.tensor,
    num_groups: tl.tensor,
    FIRST: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per expert lists its pairs in `order`, and cuts that run into groups.

    A line of `groups` is an expert, a start in `order` and a count, which is 0 if it is spare.
    The device holds EXPERTS experts from number FIRST on, and other pairs are left out.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(PDL)
    earlier, own = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for at in range(0, num_pairs, BLOCK):
        local = tl.load(experts + at + lanes, at + lanes < num_pairs, -1) - FIRST
        earlier += ((local >= 0) & (local < expert)).to(tl.int32)
        own += (local == expert).to(tl.int32)
    start, count = tl.sum(earlier), tl.sum(own)

    # Earlier experts need at most so many lines: their full groups, and a partial one each.
    first = start // GROUP_SIZE + tl.minimum(expert, start)
    following = (start + count) // GROUP_SIZE + tl.minimum(expert + 1, start + count)
    num_lines = tl.where(expert == EXPERTS - 1, num_groups, following) - first
    for at in range(0, num_lines, BLOCK):
        line, real = groups + (first + at + lanes) * 3, at + lanes < num_lines
        skipped = (at + lanes) * GROUP_SIZE
        tl.store(line, expert, real)
        tl.store(line + 1, start + skipped, real)
        tl.store(line + 2, tl.minimum(tl.maximum(count - skipped, 0), GROUP_SIZE), real)
    for at in range(0, num_pairs, BLOCK):
        chosen = tl.load(experts + at + lanes, at + lanes < num_pairs, -1)
        is_own = (chosen == FIRST + expert).to(tl.int32)
        tl.store(order + start + tl.cumsum(is_own) - 1, at + lanes, is_own == 1)
        start += tl.sum(is_own)


@triton.jit
def gather_pairs(
    x: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    FANOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each pair's input, in `order`. Where pairs were left out, `order` ends with any numbers."""
    line, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    pair = tl.minimum(tl.maximum(tl.load(order + line), 0), tl.num_programs(0) - 1).to(tl.int64)
    tl.store(out + line * WIDTH + k, tl.load(x + pair // FANOUT * WIDTH + k, k < WIDTH), k < WIDTH)


@triton.jit
def combine_outputs(
    outputs: tl.tensor,
    shares: tl.tensor,
    experts: tl.tensor,
    residual: tl.tensor,
    shared: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `experts`, only pairs that `sort_pairs` kept have an output.

    `residual`, `shared` and the `gates` that multiply it are optional.
    """
    token, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    if residual is None:
        total = tl.zeros((BLOCK,), tl.float32)
    else:
        total = tl.load(residual + token * WIDTH + k, k < WIDTH).to(tl.float32)
    if shared is not None:
        gate = 1.0 if gates is None else tl.load(gates + token)
        total += gate * tl.load(shared + token * WIDTH + k, k < WIDTH).to(tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        output = tl.load(shares + pair) * tl.load(outputs + pair * WIDTH + k, k < WIDTH)
        if experts is not None:
            local = tl.load(experts + pair) - FIRST
            output = tl.where((local >= 0) & (local < EXPERTS), output, 0.0)
        total += output
    tl.store(out + token * WIDTH + k, total, k < WIDTH)
