"""`prefill_attention` for Hopper, in Gluon, which states what Triton would leave to its compiler.

A program stays on its processor and takes one item after another. One warp has the copy engine
bring tiles of keys and values into rings in shared memory. Two groups of four warps each hold 64
queries. They take turns on the tensor cores: while one starts a tile's scores and mixes the last
tile's values, the other works out its softmax.

The copy engine moves whole boxes, of BOX positions by 64 dimensions. Slots past a sequence's end
may hold NaN, so its last box is read from a negative offset, where the engine gives zeros. That
moves the real positions to the box's end, and the masks allow for it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from paceline.platforms.gpu.kernels.common import MINUS_INF, await_inputs
from paceline.platforms.gpu.kernels.inputs import ITEM_WIDTH
from paceline.platforms.gpu.kernels.softmax_tile import cap_scores, first_tile, load_sinks

BOX_WIDTH = gl.constexpr(64)
BOX_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=4))
_TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_ROWS_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_TURNS = gl.constexpr(8)  # the first of two hardware barriers that Triton does not use


class Sizes(NamedTuple):
    """The kernel's constant C. Each field is wrapped as a constant too."""

    heads: int
    kv_heads: int
    head_dim: int
    dim: int  # `head_dim`, padded
    page: int
    value_dim: int
    window: int | None
    softcap: float | None
    box: int
    tile: int  # the fields from here on are those of `PipelineTile`
    stages: int


@gluon.constexpr_function
def _sums_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def _turn_instruction(verb: str, barrier: int) -> str:
    return f"bar.{verb} {barrier}, 256; mov.u32 $0, 0;"


@gluon.jit
def _turn(VERB: gl.constexpr, GROUP: gl.constexpr) -> None:
    """The verb "sync" waits for a group's turn, and "arrive" gives it the turn."""
    INSTRUCTION: gl.constexpr = _turn_instruction(VERB, _TURNS + GROUP)
    gl.inline_asm_elementwise(INSTRUCTION, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _load_work(
    items: gl.tensor, num_items: gl.tensor, round: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    """The longest items come first, so programs go through each other round backwards."""
    me, programs = gl.program_id(0), gl.num_programs(0)
    index = round * programs + gl.where(round % 2 == 0, me, programs - 1 - me)
    item, is_listed = items + index // C.kv_heads * ITEM_WIDTH, index < num_items * C.kv_heads
    row, start = gl.load(item, is_listed, 0), gl.load(item + 1, is_listed, 0)
    count, position = gl.load(item + 2, is_listed, 0), gl.load(item + 3, is_listed, 0)
    begin = first_tile(position, C.window, C.tile)
    last = (position + count - 1) // C.tile * C.tile
    return index % C.kv_heads, row, start, count, position, begin, last


@gluon.jit
def _copy_tiles(
    boxes: tma.tensor_descriptor,
    rings: gl.tuple,
    blocks: gl.tensor,
    block_width: gl.tensor,
    items: gl.tensor,
    num_items: gl.tensor,
    C: gl.constexpr,
) -> None:
    """From an item's last tile to its first."""
    DOWN: gl.constexpr = C.tile // C.box
    ACROSS: gl.constexpr = C.dim // BOX_WIDTH
    SHAPE: gl.constexpr = [C.stages * ACROSS * DOWN, 1, 1, C.box, BOX_WIDTH]
    turn = 0
    for round in range(gl.cdiv(num_items * C.kv_heads, gl.num_programs(0))):
        kv_head, row, _, count, position, begin, last = _load_work(items, num_items, round, C)
        end, entries = position + count, blocks + row * block_width
        for index in range(gl.where(count > 0, (last - begin) // C.tile + 1, 0)):
            places = ()  # type: tuple[tuple[gl.tensor, ...], ...]
            for down in gl.static_range(DOWN):
                first = last - index * C.tile + down * C.box
                is_seen = first < end
                if C.window is not None:  # an earlier block may have been freed
                    is_seen &= first + C.box - 1 > position - C.window
                block = gl.load(entries + first // C.page, is_seen, 0)
                offset = gl.where(is_seen, gl.minimum(end - first - C.box, 0), -C.box)
                places += ((block, first % C.page // C.box, offset),)
            stage = turn % C.stages
            for half in gl.static_range(2):
                tiles, full, empty = rings[half]
                targets = tiles._reinterpret(tiles.dtype, SHAPE, BOX_LAYOUT)
                mbarrier.wait(empty.index(stage), (turn // C.stages & 1) ^ 1)
                mbarrier.expect(full.index(stage), 2 * C.tile * C.dim)
                for down in gl.static_range(DOWN):
                    block, box, offset = places[down]
                    box += (2 * kv_head + half) * (C.page // C.box)
                    for across in gl.static_range(ACROSS):
                        target = targets.index((stage * ACROSS + across) * DOWN + down)
                        place = block, box, offset, across * BOX_WIDTH
                        tma.async_copy_global_to_shared(boxes, place, full.index(stage), target)
            turn += 1


@gluon.jit
def _await_tile(ring: gl.tuple, turn: gl.tensor, C: gl.constexpr) -> gl.shared_memory_descriptor:
    mbarrier.wait(ring[1].index(turn % C.stages), turn // C.stages & 1)
    return ring[0].index(turn % C.stages)


@gluon.jit
def _release_tile(ring: gl.tuple, turn: gl.tensor, C: gl.constexpr) -> None:
    gl.thread_barrier()  # one thread speaks for the group
    mbarrier.arrive(ring[2].index(turn % C.stages))


@gluon.jit
def _start_scores(
    q: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, C: gl.constexpr
) -> gl.tensor:
    blank = gl.zeros((64, C.tile), gl.float32, _sums_layout(C.tile))
    return hopper.warpgroup_mma(q, keys.permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def _softmax(
    scores: gl.tensor,
    peak: gl.tensor,
    mass: gl.tensor,
    at: gl.tensor,
    view: gl.tuple,
    MASKS: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """The weights of the tile that starts `at`, the decay of earlier ones, `peak` and `mass`."""
    own, end, scale = view
    scores = cap_scores(scores, C.softcap)
    if MASKS:
        lanes = gl.arange(0, C.tile, gl.SliceLayout(0, scores.type.layout))
        firsts = at + lanes // C.box * C.box
        positions = at + lanes + gl.minimum(end - firsts - C.box, 0)
        positions = gl.where(positions >= firsts, positions, end)[None, :]
        visible = positions <= own[:, None]
        if C.window is not None:
            visible &= positions > own[:, None] - C.window
        scores = gl.where(visible, scores, MINUS_INF)
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, decay, new_peak, mass * decay + gl.sum(weights, 1)


@gluon.jit
def _as_operand(weights: gl.tensor, TYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.to(TYPE), gl.DotOperandLayout(0, _sums_layout(C.dim), 2))


@gluon.jit
def _by_row(x: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, _sums_layout(C.dim)))[:, None]


@gluon.jit
def _fold_tiles(
    state: gl.tuple,
    q: gl.shared_memory_descriptor,
    rings: gl.tuple,
    view: gl.tuple,
    stop: gl.tensor,
    MASKS: gl.constexpr,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Go down to the tile at `stop`. `weights` are those of the tile `at`, yet to be mixed in."""
    weights, mixed, peak, mass, at, turn = state
    for _ in range((at - stop) // C.tile):
        at -= C.tile
        keys = _await_tile(rings[0], turn + 1, C)
        _turn("sync", GROUP)
        scores = _start_scores(q, keys, C)
        values = _await_tile(rings[1], turn, C)
        mixing = hopper.warpgroup_mma(weights, values, mixed, is_async=True)
        _turn("arrive", 1 - GROUP)
        scores = hopper.warpgroup_mma_wait(1, deps=[scores])
        _release_tile(rings[0], turn + 1, C)
        following, decay, peak, mass = _softmax(scores, peak, mass, at, view, MASKS, C)
        mixed, weights, following = hopper.warpgroup_mma_wait(0, deps=[mixing, weights, following])
        _release_tile(rings[1], turn, C)
        weights = _as_operand(following, weights.dtype, C)
        mixed *= _by_row(decay, C)
        turn += 1
    return weights, mixed, peak, mass, at, turn


@gluon.jit
def _attend(
    staging: gl.shared_memory_descriptor,
    rings: gl.tuple,
    queries: gl.tensor,
    out: gl.tensor,
    sinks: gl.tensor,
    items: gl.tensor,
    num_items: gl.tensor,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """One group of warps. Its queries, and then its results, pass through `staging`."""
    MEMBERS: gl.constexpr = C.heads // C.kv_heads
    SCORES: gl.constexpr = _sums_layout(C.tile)
    if GROUP == 1:
        _turn("arrive", 0)
    turn = 0
    for round in range(gl.cdiv(num_items * C.kv_heads, gl.num_programs(0))):
        kv_head, _row, start, count, position, begin, last = _load_work(items, num_items, round, C)
        if count > 0:
            first_head = start.to(gl.int64) * C.heads + kv_head * MEMBERS
            heads, dims, real = _rows(count, GROUP, C)
            source = queries + first_head * C.head_dim + (heads * C.head_dim + dims)
            staging.store(gl.load(source, real & (dims < C.head_dim), 0.0))
            hopper.fence_async_shared()
            gl.thread_barrier()

            lanes = 64 * GROUP + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
            view = position + gl.minimum(lanes // MEMBERS, count - 1), position + count, scale
            peak = gl.full((64,), -1e30, gl.float32, gl.SliceLayout(1, SCORES))
            mass = gl.zeros_like(peak)
            if sinks is not None:
                peak, mass = load_sinks(sinks, kv_head * MEMBERS + lanes % MEMBERS), mass + 1
            scores = _start_scores(staging, _await_tile(rings[0], turn, C), C)
            scores = hopper.warpgroup_mma_wait(0, deps=[scores])
            _release_tile(rings[0], turn, C)
            first, _decay, peak, mass = _softmax(scores, peak, mass, last, view, True, C)
            mixed = gl.zeros((64, C.dim), gl.float32, _sums_layout(C.dim))
            state = _as_operand(first, staging.dtype, C), mixed, peak, mass, last, turn

            # Tiles on the diagonal, those that every query sees whole, and the window's edge.
            diagonal = position // C.tile * C.tile
            state = _fold_tiles(state, staging, rings, view, diagonal, True, GROUP, C)
            whole = begin
            if C.window is not None:
                whole = gl.cdiv(gl.maximum(position + count - C.window, 0), C.tile) * C.tile
            state = _fold_tiles(state, staging, rings, view, whole, False, GROUP, C)
            if C.window is not None:
                state = _fold_tiles(state, staging, rings, view, begin, True, GROUP, C)
            weights, mixed, peak, mass, _at, turn = state
            mixed = hopper.warpgroup_mma(weights, _await_tile(rings[1], turn, C), mixed)
            _release_tile(rings[1], turn, C)
            turn += 1

            staging.store((mixed * _by_row(1 / mass, C)).to(staging.dtype))
            heads, dims, real = _rows(count, GROUP, C)
            target = out + first_head * C.value_dim + (heads * C.value_dim + dims)
            gl.store(target, staging.load(_ROWS_LAYOUT), real & (dims < C.value_dim))


@gluon.jit
def _rows(count: gl.tensor, GROUP: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """For a group's queries: their heads' distances from the item's first, and which exist."""
    MEMBERS: gl.constexpr = C.heads // C.kv_heads
    lanes = 64 * GROUP + gl.arange(0, 64, gl.SliceLayout(1, _ROWS_LAYOUT))[:, None]
    dims = gl.arange(0, C.dim, gl.SliceLayout(0, _ROWS_LAYOUT))[None, :]
    return lanes // MEMBERS * C.heads + lanes % MEMBERS, dims, lanes // MEMBERS < count


@gluon.jit
def _new_ring(TYPE: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """Tiles, and for each the barriers that say it is full and that both groups have read it."""
    tiles = gl.allocate_shared_memory(TYPE, [C.stages, C.tile, C.dim], _TILE_LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, [C.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [C.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(C.stages):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 2)
    return tiles, full, empty


@gluon.jit(do_not_specialize=["block_width", "num_items"])
def pipelined_attention(
    boxes: tma.tensor_descriptor,
    queries: gl.tensor,
    out: gl.tensor,
    blocks: gl.tensor,
    items: gl.tensor,
    sinks: gl.tensor,
    block_width: gl.tensor,
    num_items: gl.tensor,
    scale: gl.tensor,
    C: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """Causal, over a 16-bit cache. `boxes` shows it as [blocks, boxes, BOX, DIM].

    `out` may be `queries`. An item has at most 128 of them.
    """
    TYPE: gl.constexpr = queries.dtype.element_ty
    rings = _new_ring(TYPE, C), _new_ring(TYPE, C)
    first = gl.allocate_shared_memory(TYPE, [64, C.dim], _TILE_LAYOUT)
    second = gl.allocate_shared_memory(TYPE, [64, C.dim], _TILE_LAYOUT)
    hopper.fence_async_shared()
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_attend, (first, rings, queries, out, sinks, items, num_items, scale, 0, C)),
            (_attend, (second, rings, queries, out, sinks, items, num_items, scale, 1, C)),
            (_copy_tiles, (boxes, rings, blocks, block_width, items, num_items, C)),
        ],
        [4, 1],
        [232, 40],
    )
