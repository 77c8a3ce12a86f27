"""Cascade attention: reads a shared prefix once for the decoding sequences that have it.

Sequences whose block tables start alike form prefix groups, each at most one tile of queries.
`shared_attention` gives each member a partial result for every span of the prefix, and
`decode_attention` merges those with the results for the rest of the member's context. With
dependent launch the two run side by side, since this one has too few programs to fill the bus.

This takes two more kernels a layer and a separate graph, so the host first guesses whether it is
worthwhile.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import (
    COUNT,
    ROW,
    SCHEDULE_WIDTH,
    START,
    await_shared_inputs,
)
from paceline.platforms.gpu.kernels.inputs import (
    FIRST_PARTIAL,
    ITEM_WIDTH,
    MEMBERS,
    PLACE,
    PREFIX_GROUP_WIDTH,
    SHARED,
    SHARED_UNIT,
)
from paceline.platforms.gpu.kernels.softmax_tile import attend
from paceline.platforms.tensors import SHORTEST_SHARED_PREFIX

MOST_MEMBERS = PREFIX_GROUP_WIDTH.value - MEMBERS.value
_SHORTEST = tl.constexpr(SHORTEST_SHARED_PREFIX)


@triton.jit(do_not_specialize=["block_width"])
def find_prefix_groups(
    schedule: tl.tensor,
    computed: tl.tensor,
    blocks: tl.tensor,
    prefix_groups: tl.tensor,
    block_width: tl.tensor,
    PAGE: tl.constexpr,
    SIZE: tl.constexpr,
    MAX_SEQS: tl.constexpr,
) -> None:
    """A program per sequence writes its line of `prefix_groups`. SIZE is the most members.

    Sequences are grouped by the last block of the shortest prefix that counts.
    """
    seq, seqs = tl.program_id(0), tl.arange(0, MAX_SEQS)
    places = tl.arange(0, PREFIX_GROUP_WIDTH // 2)
    is_listed = seqs < tl.num_programs(0)
    rows = tl.load(schedule + seqs * SCHEDULE_WIDTH + ROW, is_listed, 0)
    decodes = tl.load(schedule + seqs * SCHEDULE_WIDTH + COUNT, is_listed, 0) == 1
    is_long = tl.load(computed + rows, decodes, 0) > _SHORTEST
    keys = tl.load(blocks + rows * block_width + (_SHORTEST // PAGE - 1), is_long, -1)
    is_alike = is_long & (keys == tl.sum(tl.where(seqs == seq, keys, 0)))
    ranks = tl.cumsum(is_alike.to(tl.int32)) - 1
    rank = tl.sum((is_alike & (seqs < seq)).to(tl.int32))
    size = tl.minimum(tl.sum(is_alike.to(tl.int32)) - rank // SIZE * SIZE, SIZE)
    line, place = prefix_groups + seq * PREFIX_GROUP_WIDTH, ranks - rank // SIZE * SIZE
    tl.store(line + MEMBERS + place, seqs, is_alike & (place >= 0) & (place < SIZE))
    tl.store(line + MEMBERS + places, -1, places >= size)
    tl.debug_barrier()

    shared = 0
    if size > 1:
        members = tl.load(line + MEMBERS + tl.minimum(places, size - 1))
        own_rows = tl.load(schedule + members * SCHEDULE_WIDTH + ROW)
        limit = (tl.min(tl.load(computed + own_rows)) - 1) // PAGE
        shared = limit
        for at in range(0, limit, 64):
            entries = at + tl.arange(0, 64)
            ids = tl.load(blocks + own_rows[:, None] * block_width + entries, entries < limit, 0)
            differs = tl.min(ids, 0) != tl.max(ids, 0)
            shared = tl.minimum(shared, tl.min(tl.where(differs, entries, limit)))
    tl.store(line + SHARED, shared * PAGE // SHARED_UNIT * SHARED_UNIT)
    tl.store(line + PLACE, rank % SIZE)


@triton.jit(do_not_specialize=["block_width"])
def shared_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    schedule: tl.tensor,
    prefix_groups: tl.tensor,
    items: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    cache_scales: tl.tensor,
    block_width: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    GAP: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per KV head, prefix group and span. `queries` are normed and rotated already."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, item = tl.program_id(0) % KV_HEADS, items + tl.program_id(0) // KV_HEADS * ITEM_WIDTH
    leader, begin = tl.load(item), tl.load(item + 1)
    end, part = tl.load(item + 2), tl.load(item + 3)
    if end == 0:
        if tl.program_id(0) == 0:  # so that one waits, even if nothing is shared
            await_shared_inputs(PDL)
        return

    lanes, dims = tl.arange(0, QUERY_TILE)[:, None], tl.arange(0, DIM)[None, :]
    places, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    members = prefix_groups + leader * PREFIX_GROUP_WIDTH + MEMBERS
    seqs = tl.load(members + places, places < PREFIX_GROUP_WIDTH // 2, -1)
    real = seqs >= 0
    tokens = tl.load(schedule + seqs * SCHEDULE_WIDTH + START, real, 0).to(tl.int64)
    first_partials = tl.load(prefix_groups + seqs * PREFIX_GROUP_WIDTH + FIRST_PARTIAL, real, 0)
    lines = (first_partials + part) * HEADS + heads
    blocks += tl.load(schedule + leader * SCHEDULE_WIDTH + ROW) * block_width
    await_shared_inputs(PDL)

    q = tl.load(queries + (tokens * HEADS + heads) * HEAD_DIM + dims, real & (dims < HEAD_DIM), 0.0)
    peak = tl.full((QUERY_TILE,), -1e30, tl.float32)
    mass, mixed = tl.zeros((QUERY_TILE,), tl.float32), tl.zeros((QUERY_TILE, DIM), tl.float32)
    peak, mass, mixed = attend(
        q, peak, mass, mixed, cache, blocks, kv_head, begin, end, None, None,
        scale, KV_HEADS, PAGE, GAP, TILE, None, SOFTCAP,
    )  # fmt: skip
    if cache_scales is not None:
        mixed *= tl.load(cache_scales + 1)
    tl.store(partials + lines * DIM + dims, mixed * (1 / mass)[:, None], real)
    tl.store(log_masses + lines, (peak + tl.log2(mass))[:, None], real)
