"""Sends tokens to experts, and adds up the answers. Pair p belongs to token p // TOP_K."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF, await_inputs


@triton.jit
def route(
    scores: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token. NaN scores give real experts, with shares of NaN."""
    token, ids = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    await_inputs(PDL)
    x = tl.load(scores + token * EXPERTS + ids, ids < EXPERTS, MINUS_INF)
    weights = tl.exp(x - tl.max(x))
    keys = tl.where(ids < EXPERTS, tl.where(weights == weights, weights, 0.0), -1.0)
    places = tl.full(ids.shape, TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        is_best = ids == tl.argmax(keys, 0)
        keys, places = tl.where(is_best, -1.0, keys), tl.where(is_best, place, places)
    is_chosen = places < TOP_K
    total = tl.sum(tl.where(is_chosen, weights, 0.0) if RENORMALIZE else weights)
    tl.store(experts + token * TOP_K + places, ids, is_chosen)
    tl.store(shares + token * TOP_K + places, weights / total, is_chosen)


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
    BINS: tl.constexpr = max(triton.next_power_of_2(EXPERTS), 32)
    expert, ids, lanes = tl.program_id(0), tl.arange(0, BINS), tl.arange(0, BLOCK)
    await_inputs(PDL)
    counts = tl.zeros((BINS,), tl.int32)
    for at in range(0, num_pairs, BLOCK):
        local = tl.load(experts + at + lanes, at + lanes < num_pairs, -1) - FIRST
        is_held = (local >= 0) & (local < EXPERTS)
        counts += tl.histogram(tl.where(is_held, local, 0), BINS, is_held)
    start, count = (
        tl.sum(tl.where(ids < expert, counts, 0)),
        tl.sum(tl.where(ids == expert, counts, 0)),
    )

    first = tl.sum(tl.where(ids < expert, tl.cdiv(counts, GROUP_SIZE), 0))
    num_lines = tl.where(expert == EXPERTS - 1, num_groups - first, tl.cdiv(count, GROUP_SIZE))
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
def add_answers(
    answers: tl.tensor,
    shares: tl.tensor,
    experts: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `experts`, only pairs that `sort_pairs` kept have an answer. `residual` is optional."""
    token, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    if residual is None:
        total = tl.zeros((BLOCK,), tl.float32)
    else:
        total = tl.load(residual + token * WIDTH + k, k < WIDTH).to(tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        answer = tl.load(shares + pair) * tl.load(answers + pair * WIDTH + k, k < WIDTH)
        if experts is not None:
            local = tl.load(experts + pair) - FIRST
            answer = tl.where((local >= 0) & (local < EXPERTS), answer, 0.0)
        total += answer
    tl.store(out + token * WIDTH + k, total, k < WIDTH)
