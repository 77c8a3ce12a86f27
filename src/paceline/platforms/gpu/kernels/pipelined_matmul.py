"""`matmul` and `grouped_matmul` for 4-bit weights on Hopper, in Gluon.

The weights are the left operand, since only that one can come from registers. A thread widens the
next CHUNK columns while the tensor cores multiply the last, which Triton cannot be made to do. One
more warp has the copy engine bring both operands into a ring of stages in shared memory.

A tensor's sizes are powers of two, so a tile's tokens are in one or two parts: 192 is 128 and 64.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from paceline.platforms.gpu.kernels.common import await_inputs
from paceline.platforms.gpu.kernels.epilogue import activated, load_addends
from paceline.platforms.gpu.kernels.linear import place_tile
from paceline.platforms.gpu.kernels.weights import row_scales, scale_nibbles, spread_nibbles

CHUNK = gl.constexpr(64)
_PIECE = gl.constexpr(256)  # sums for each warp that pass through shared memory at once


class Sizes(NamedTuple):
    """The kernel's constant C. Each field is wrapped as a constant too."""

    outputs: int  # N, K and GROUP elsewhere
    inputs: int
    group: int
    m: int  # the fields from here on are those of `WordTile`
    rest: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int
    programs: int


@gluon.constexpr_function
def _sums_layout(tokens: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, tokens, 16])


@gluon.constexpr_function
def _lines_layout(n: int, width: int, warps: int, is_shared: bool) -> gl.DistributedLinearLayout:
    """For [n, width], with each row in the four threads that have it as a left operand.

    They take its columns in turn, or if it `is_shared`, each has them all.
    """
    first = 1 if is_shared else 4
    columns = [[0, first << bit] for bit in range((width // first).bit_length() - 1)]
    rows = [[16 * warps << bit, 0] for bit in range((n // (16 * warps)).bit_length() - 1)]
    lanes = [[0, 0], [0, 0]] if is_shared else [[0, 1], [0, 2]]
    return gl.DistributedLinearLayout(
        [*columns, [8, 0], *rows],
        [*lanes, [1, 0], [2, 0], [4, 0]],
        [[16 << bit, 0] for bit in range(warps.bit_length() - 1)],
        [],
        [n, width],
    )


@gluon.constexpr_function
def _stores_layout(n: int, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // n, n // 8], [warps, 1], [1, 0])


@gluon.jit
def _share(C: gl.constexpr) -> gl.tuple:
    """This program's first column, and its turns of `k` columns."""
    TURNS: gl.constexpr = (C.inputs + C.k - 1) // C.k
    first = 0 if C.splits == 1 else gl.program_id(1) * TURNS // C.splits
    last = TURNS if C.splits == 1 else (gl.program_id(1) + 1) * TURNS // C.splits
    return first * C.k, last - first


@gluon.jit
def _copy_stages(
    x_tiles: gl.tuple,
    word_tiles: tma.tensor_descriptor,
    ring: gl.tuple,
    place: gl.tuple,
    WAITS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The first stages' weights are on their way before the last kernel has ended."""
    first_row, first_line = place[0], place[1]
    begin, turns = _share(C)
    for turn in range(gl.minimum(turns, C.stages)):
        _copy_words(word_tiles, ring, first_line, begin + turn * C.k, turn, C)
    await_inputs(WAITS)
    for turn in range(turns):
        at, stage = begin + turn * C.k, turn % C.stages
        if turn >= C.stages:
            mbarrier.wait(ring[1].index(stage), (turn // C.stages & 1) ^ 1)
            _copy_words(word_tiles, ring, first_line, at, stage, C)
        for part in gl.static_range(len(x_tiles)):
            for chunk in gl.static_range(C.k // CHUNK):
                corner = first_row + part * C.m, at + chunk * CHUNK
                target = ring[3 + part].index(stage * (C.k // CHUNK) + chunk)
                tma.async_copy_global_to_shared(x_tiles[part], corner, ring[0].index(stage), target)


@gluon.jit
def _copy_words(
    word_tiles: tma.tensor_descriptor,
    ring: gl.tuple,
    first_line: gl.tensor,
    at: gl.tensor,
    stage: gl.tensor,
    C: gl.constexpr,
) -> None:
    full, target = ring[0].index(stage), ring[2].index(stage)
    mbarrier.expect(full, C.k * (C.n // 2 + 2 * (C.m + C.rest)))  # with the inputs, which follow
    tma.async_copy_global_to_shared(word_tiles, (first_line, at // 8), full, target)


@gluon.jit
def _lines(place: gl.tuple, LAYOUT: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """The tile's rows of the weight [n, 1]. Those past its end repeat the last."""
    first_line, tile = place[1], place[2]
    lanes = gl.arange(0, C.n, gl.SliceLayout(1, LAYOUT))[:, None]
    return first_line + gl.minimum(lanes, C.outputs - 1 - tile * C.n)


@gluon.jit
def _load_scales(
    scales: gl.tensor, zeros: gl.tensor, place: gl.tuple, at: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    """For each chunk of the stage at column `at`: its spans' scales, and zero points if any.

    FP4's scales for a chunk are bytes, which are read as one integer.
    """
    IS_FP4: gl.constexpr = scales.dtype.element_ty.is_int()
    if IS_FP4:
        scales = scales.to(gl.pointer_type(gl.int16 if C.group == 32 else gl.int32))
    GROUP: gl.constexpr = CHUNK if IS_FP4 else C.group
    SPAN: gl.constexpr = min(GROUP & -GROUP, CHUNK)
    LAYOUT: gl.constexpr = _lines_layout(C.n, CHUNK // SPAN, C.warps, True)
    lines = _lines(place, LAYOUT, C)
    spans = gl.arange(0, CHUNK // SPAN, gl.SliceLayout(0, LAYOUT))[None, :]
    chunks = ()  # type: tuple[tuple[gl.tensor, ...], ...]
    for chunk in gl.static_range(C.k // CHUNK):
        if chunk * CHUNK % (GROUP & -GROUP) > 0:
            chunks += (chunks[chunk - 1],)
        else:
            columns = gl.minimum(at + chunk * CHUNK + spans * SPAN, C.inputs - 1).to(gl.uint32)
            groups = lines.to(gl.int64) * (C.inputs // GROUP) + columns // GROUP
            if zeros is None:
                chunks += ((gl.load(scales + groups),),)
            else:
                chunks += ((gl.load(scales + groups), gl.load(zeros + groups)),)
    return chunks


@gluon.jit
def _cut(x: gl.tensor, MOST: gl.constexpr) -> gl.tuple:
    """Runs of columns, of at most MOST elements each. No element leaves its thread."""
    if x.shape[0] * x.shape[1] <= MOST:
        pieces = (x,)
    else:
        halves = gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2))
        first, second = gl.split(gl.permute(halves, (0, 2, 1)))
        pieces = _cut(first, MOST) + _cut(second, MOST)
    return pieces


@gluon.jit
def _load_words(stored: gl.shared_memory_descriptor, C: gl.constexpr) -> gl.tuple:
    """A stage's words, by chunk."""
    return _cut(stored.load(_lines_layout(C.n, C.k // 8, C.warps, False)), C.n * CHUNK // 8)


@gluon.jit
def _widen(words: gl.tensor, loaded: gl.tuple, TYPE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _sums_layout(C.m, C.warps), 2)
    IS_FP4: gl.constexpr = loaded[0].dtype.is_int()
    SPANS: gl.constexpr = CHUNK // C.group if IS_FP4 else loaded[0].shape[1]
    values = gl.convert_layout(spread_nibbles(words, IS_FP4, TYPE), OPERAND)
    values = gl.reshape(values, (C.n, SPANS, CHUNK // SPANS))
    BY_SPAN: gl.constexpr = gl.SliceLayout(2, values.type.layout)
    zero_points = None if len(loaded) == 1 else gl.convert_layout(loaded[1], BY_SPAN)
    factors = gl.convert_layout(loaded[0], BY_SPAN)
    if IS_FP4:
        shifts = 8 * gl.arange(0, SPANS, gl.SliceLayout(0, BY_SPAN))[None, :]
        factors = (factors >> shifts).to(gl.uint8 if C.group == 32 else gl.int8)
    values = scale_nibbles(values, factors, zero_points, C.group < C.inputs)
    return gl.convert_layout(gl.reshape(values, (C.n, CHUNK)), OPERAND, assert_trivial=True)


@gluon.jit
def _multiply(
    ring: gl.tuple, scales: gl.tensor, zeros: gl.tensor, place: gl.tuple, C: gl.constexpr
) -> gl.tuple:
    """float32 [n, tokens] for each part, over this program's share of the columns."""
    TYPE: gl.constexpr = ring[3].dtype
    CHUNKS: gl.constexpr = C.k // CHUNK
    begin, turns = _share(C)
    sums = (gl.zeros((C.n, C.m), gl.float32, _sums_layout(C.m, C.warps)),)  # type: gl.tuple
    if C.rest:
        sums += (gl.zeros((C.n, C.rest), gl.float32, _sums_layout(C.rest, C.warps)),)
    factors = _load_scales(scales, zeros, place, begin, C)
    mbarrier.wait(ring[0].index(0), 0)
    words = _load_words(ring[2].index(0), C)
    weights = _widen(words[0], factors[0], TYPE, C)

    stage, phase = 0, 0
    for turn in range(turns):
        following = _load_scales(scales, zeros, place, begin + (turn + 1) * C.k, C)
        running, earlier = sums, weights
        for chunk in gl.static_range(CHUNKS):
            running = _start_products(weights, ring, stage * CHUNKS + chunk, running, C)
            if chunk == 0:  # past the barrier, every warp is done with the stage before this one
                gl.thread_barrier()
                spent = gl.where(stage == 0, C.stages, stage) - 1
                mbarrier.arrive(ring[1].index(spent), pred=turn > 0)
            else:
                hopper.warpgroup_mma_wait(len(sums), deps=[earlier])
            earlier = weights
            if chunk < CHUNKS - 1:
                weights = _widen(words[chunk + 1], factors[chunk + 1], TYPE, C)
        # After the last turn, this widens whatever the next stage holds, and nothing uses it.
        phase ^= (stage == C.stages - 1).to(gl.int32)
        stage = gl.where(stage == C.stages - 1, 0, stage + 1)
        mbarrier.wait(ring[0].index(stage), phase, turn + 1 < turns)
        words, factors = _load_words(ring[2].index(stage), C), following
        weights = _widen(words[0], factors[0], TYPE, C)
        # ptxas does not protect the registers of a product that runs on into the next turn.
        sums = _finish_products(running, earlier)
    return sums


@gluon.jit
def _start_products(
    weights: gl.tensor, ring: gl.tuple, chunk: gl.tensor, sums: gl.tuple, C: gl.constexpr
) -> gl.tuple:
    tokens = ring[3].index(chunk).permute((1, 0))
    started = (hopper.warpgroup_mma(weights, tokens, sums[0], is_async=True),)  # type: gl.tuple
    if C.rest:
        OPERAND: gl.constexpr = gl.DotOperandLayout(0, _sums_layout(C.rest, C.warps), 2)
        same = gl.convert_layout(weights, OPERAND, assert_trivial=True)
        others = ring[4].index(chunk).permute((1, 0))
        started += (hopper.warpgroup_mma(same, others, sums[1], is_async=True),)
    return started


@gluon.jit
def _finish_products(running: gl.tuple, weights: gl.tensor) -> gl.tuple:
    if len(running) == 1:
        sums = (hopper.warpgroup_mma_wait(0, deps=[running[0], weights])[0],)  # type: gl.tuple
    else:
        first, second, _ = hopper.warpgroup_mma_wait(0, deps=[running[0], running[1], weights])
        sums = first, second
    return sums


@gluon.jit
def _offsets(y: gl.tensor) -> gl.tensor:
    lines = gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))[:, None]
    return lines * y.shape[1] + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]


@gluon.jit
def _compute(
    ring: gl.tuple,
    place: gl.tuple,
    scales: gl.tensor,
    zeros: gl.tensor,
    global_scales: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    order: gl.tensor,
    partials: gl.tensor,
    arrivals: gl.tensor,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    WAITS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = (C.m + C.rest) * C.n
    sums, is_last = _multiply(ring, scales, zeros, place, C), True
    await_inputs(WAITS)
    if C.splits > 1:  # the last program to arrive adds the shares up, in a fixed order
        partials += gl.program_id(0) * (C.splits * SIZE)
        for part in gl.static_range(len(sums)):
            first = gl.program_id(1) * SIZE + part * C.m * C.n
            gl.store(partials + first + _offsets(sums[part]), sums[part])
        gl.thread_barrier()  # every warp has stored before one thread announces it
        is_last = gl.atomic_add(arrivals + gl.program_id(0), 1, sem="acq_rel") == C.splits - 1
        gl.store(arrivals + gl.program_id(0), 0, is_last)
    if is_last:
        for part in gl.static_range(len(sums)):
            y = sums[part]
            if C.splits > 1:
                sources = partials + part * C.m * C.n + _offsets(y)
                y = gl.load(sources, cache_modifier=".cg")
                for split in range(1, C.splits):
                    y += gl.load(sources + split * SIZE, cache_modifier=".cg")
            lines = _lines(place, gl.constexpr(y.type.layout), C)
            y *= row_scales(scales, global_scales, lines, C.inputs, C.group)
            if bias is not None:
                y += gl.load(bias + lines).to(gl.float32)
            pieces = _cut(y, max(_PIECE * C.warps, 8 * C.n))
            for index in gl.static_range(len(pieces)):
                first_row = place[0] + part * C.m + index * pieces[0].shape[1]
                _store(pieces[index], residual, out, order, first_row, place, FUNCTION, GATED, C)


@gluon.jit
def _store(
    y: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    order: gl.tensor,
    first_row: gl.tensor,
    place: gl.tuple,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """`y` is [n, tokens], for the rows from `first_row` on."""
    LAYOUT: gl.constexpr = _stores_layout(C.n, C.warps)
    WIDTH: gl.constexpr = C.outputs // 2 if GATED else C.outputs
    tile, own, end = place[2], place[3], place[4]
    y = gl.convert_layout(gl.permute(y, (1, 0)), LAYOUT)
    rows = first_row + gl.arange(0, y.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    real = (rows >= own) & (rows < end)
    rows = (rows if order is None else gl.load(order + rows, real, 0)).to(gl.int64)
    features = tile * C.n + gl.arange(0, C.n, gl.SliceLayout(0, LAYOUT))[None, :]
    y += load_addends(None, residual, rows, real, features, C.outputs, GATED)
    y = activated(y, FUNCTION, GATED)
    rows, real = gl.convert_layout(rows, y.type.layout), gl.convert_layout(real, y.type.layout)
    columns = tile * y.shape[1] + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
    gl.store(out + rows * WIDTH + columns[None, :], y, real & (columns < WIDTH)[None, :])


@gluon.jit
def _new_ring(x_tiles: gl.tuple, word_tiles: tma.tensor_descriptor, C: gl.constexpr) -> gl.tuple:
    """Barriers that say a stage is full, those that say it is spent, words, and each part."""
    full = gl.allocate_shared_memory(gl.int64, [C.stages, 1], mbarrier.MBarrierLayout())
    spent = gl.allocate_shared_memory(gl.int64, [C.stages, 1], mbarrier.MBarrierLayout())
    words = gl.allocate_shared_memory(gl.int32, [C.stages, C.n, C.k // 8], word_tiles.layout)
    ring = full, spent, words  # type: gl.tuple
    for part in gl.static_range(len(x_tiles)):
        ring += (
            gl.allocate_shared_memory(
                x_tiles[0].dtype,
                [C.stages * C.k // CHUNK, C.rest if part else C.m, CHUNK],
                x_tiles[0].layout,
            ),
        )
    for stage in gl.static_range(C.stages):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(spent.index(stage), 1)
    hopper.fence_async_shared()
    return ring


@gluon.jit(do_not_specialize=["num_rows"])
def pipelined_matmul(
    first_tiles: tma.tensor_descriptor,
    rest_tiles: tma.tensor_descriptor,
    word_tiles: tma.tensor_descriptor,
    scales: gl.tensor,
    zeros: gl.tensor,
    global_scales: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    out: gl.tensor,
    groups: gl.tensor,
    order: gl.tensor,
    partials: gl.tensor,
    arrivals: gl.tensor,
    num_rows: gl.tensor,
    C: gl.constexpr,
    FUNCTION: gl.constexpr,
    GATED: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """`first_tiles` and `rest_tiles` describe the inputs, with the box of each part.

    With `groups`, the inputs have a row for each pair, in the order of `experts.sort_pairs`. So has
    `out`, unless that `order` is given. `partials` and `arrivals` are as for `matmul`.
    """
    HEIGHT: gl.constexpr = C.m + C.rest
    N: gl.constexpr = C.outputs
    if groups is None:
        own, first_row, tile = place_tile(num_rows, N, HEIGHT, C.n, True)
        first_row, end, first_line = gl.maximum(first_row, 0), num_rows, tile * C.n
    else:
        TILES: gl.constexpr = (N + C.n - 1) // C.n
        line, tile = groups + gl.program_id(0) // TILES * 3, gl.program_id(0) % TILES
        await_inputs(PDL)
        own, first_line = gl.load(line + 1), gl.load(line) * N + tile * C.n
        first_row, end = own, own + gl.load(line + 2)
        if end == own:
            return
    x_tiles = (first_tiles,) if rest_tiles is None else (first_tiles, rest_tiles)
    ring, place = _new_ring(x_tiles, word_tiles, C), (first_row, first_line, tile, own, end)
    WAITS: gl.constexpr = PDL and groups is None
    gl.warp_specialize(
        [
            (
                _compute,
                (
                    ring, place, scales, zeros, global_scales, bias, residual, out, order,
                    partials, arrivals, FUNCTION, GATED, WAITS, C,
                ),
            ),
            (_copy_stages, (x_tiles, word_tiles, ring, place, WAITS, C)),
        ],
        [1],
        [24],
    )  # fmt: skip
