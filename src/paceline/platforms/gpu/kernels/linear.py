"""Matrix products, for weights of any format. An argument that is None switches its stage off.

Experts' weights and biases are stacked, N rows for each. A pair is a token and one of its experts,
and FANOUT pairs in a row read the same input.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from paceline.platforms.gpu.kernels.common import await_inputs, prefetch_lines
from paceline.platforms.gpu.kernels.epilogue import load_addends, load_residual, store_activated
from paceline.platforms.gpu.kernels.weights import load_stored, row_scales, split_runs, widen


@triton.jit
def _load_columns(addresses: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(addresses) if EVEN else tl.load(addresses, inside, 0.0)


@triton.jit
def matvec(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    experts: tl.tensor,
    FANOUT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token, or a few pairs, with an RMS norm fused in.

    EARLY runs of columns are in registers before the previous kernel has ended.
    """
    tile, row = tl.program_id(0), tl.zeros((1, 1), tl.int64)
    features = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    lines = tl.minimum(features, N - 1).to(tl.int64)
    if experts is not None:
        await_inputs(PDL)
        first_line = tl.load(experts + tl.program_id(1)) * N
        lines += first_line
        if bias is not None:
            bias += first_line
        row += tl.program_id(1)
        x += tl.program_id(1) // FANOUT * K
    k = tl.arange(0, BLOCK_K)[None, :]
    EVEN: tl.constexpr = K % BLOCK_K == 0
    early = ()  # type: tuple[tl.tensor, ...]
    for at in tl.static_range(0, min(K, EARLY * BLOCK_K), BLOCK_K):
        early += (load_stored(weight, lines, at, K, BLOCK_K, "evict_first"),)
    if norm is not None:
        gain = _load_columns(norm + k, k < K, EVEN)
    factors = row_scales(scales, global_scales, lines[None, :], K, GROUP)
    if experts is None:
        await_inputs(PDL)

    addends = load_addends(bias, residual, row, True, features[None, :], N, GATED)
    y = 0.0
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for at in tl.static_range(0, K, BLOCK_K):
        if at < EARLY * BLOCK_K:
            w = early[at // BLOCK_K]
        else:
            w = load_stored(weight, lines, at, K, BLOCK_K, "evict_first")
        v = _load_columns(x + at + k, k + at < K, EVEN).to(tl.float32)
        if norm is not None:
            if at > 0:
                gain = _load_columns(norm + at + k, k + at < K, EVEN)
            squares += v * v
            v *= gain.to(tl.float32)
        if scales is None:
            y += w.to(tl.float32) * v
        elif w.dtype == tl.uint8:
            y += widen(w, scales, zeros, lines, at, K, GROUP, tl.float32) * v
        else:
            runs, run_factors = split_runs(w, scales, zeros, lines, at, K, GROUP)
            y += tl.sum(runs * tl.reshape(v, (1, runs.shape[1], runs.shape[2])), 2) * run_factors
    total = tl.sum(y, 1)[None, :] * factors
    if norm is not None:
        total *= tl.rsqrt(tl.sum(squares, 1) / K + eps)[:, None]
    store_activated(total + addends, out, row, True, tile, N, FUNCTION, GATED)


@triton.jit
def _completed(y: tl.tensor) -> tl.tensor:
    """Makes Hopper wait for a product whose left operand is in registers, at no other cost.

    Triton 3.6 would let it run on into the loop's next turn, which overwrites those registers.
    """
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        y = tl.inline_asm_elementwise("", "=f,0", [y], dtype=tl.float32, is_pure=True, pack=1)
    return y


@triton.jit
def _accumulate(
    y: tl.tensor,
    v: tl.tensor,
    stored: tl.tensor,
    v_scales: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    lines: tl.tensor,
    block: tl.tensor,
    at: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FLIPPED: tl.constexpr,
    RESULT: tl.constexpr,
) -> tl.tensor:
    """Add the products of the columns from `at` on. `y` is [m, n], or if FLIPPED [n, m].

    Inputs that are rounded to bytes have `v_scales`: the addresses [m] of each row's first scale.
    `block` is None, or the first of `lines`, if they repeat its scales and the next one's by turns.
    Hopper adds FP8 products with about 14 bits. A RESULT of float16 would show that, so its sums
    move to float32 every 128 columns.
    """
    w = stored
    if v.dtype != stored.dtype:
        w = widen(stored, scales, zeros, lines, at, K, GROUP, v.dtype).to(v.dtype)
    left, right = (w, tl.trans(v)) if FLIPPED else (v, tl.trans(w))
    if v_scales is None or GROUP == K:
        RUN: tl.constexpr = 128 if v.dtype.is_fp8() and RESULT.is_fp16() else None
        y = tl.dot(left, right, y, "ieee", max_num_imprecise_acc=RUN, out_dtype=y.dtype)
        if v.dtype != stored.dtype:
            y = _completed(y)
    else:  # the columns lie in one group, on both sides
        own = tl.load(v_scales + at // GROUP)
        if block is not None:  # with only two, a thread has few distinct factors to work out
            first = scales + block * (K // GROUP) + at // GROUP
            even, odd = tl.load(first).to(tl.float32), tl.load(first + K // GROUP).to(tl.float32)
            other = tl.where(tl.arange(0, lines.shape[0]) % 2 == 0, even, odd)
        else:
            other = tl.load(scales + lines * (K // GROUP) + at // GROUP).to(tl.float32)
        factors = other[:, None] * own[None, :] if FLIPPED else own[:, None] * other[None, :]
        y += tl.dot(left, right).to(tl.float32) * factors
    return y


@triton.jit
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    tensors: tl.tuple,
    lines: tl.tensor,
    copies: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FLIPPED: tl.constexpr,
    IN_BLOCKS: tl.constexpr,
    RESULT: tl.constexpr,
) -> tl.tensor:
    """float32 [m, n]: `rows` of `x` by the weight's `lines`, over the columns `begin` to `end`.

    `tensors` are the weight's four. `copies` is None, or both descriptors and their first rows.
    """
    weight, scales, zeros, global_scales = tensors
    M: tl.constexpr = rows.shape[0]
    N: tl.constexpr = lines.shape[0]
    SUMS: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 and GROUP == K else tl.float32
    y, k = tl.zeros((N, M) if FLIPPED else (M, N), SUMS), tl.arange(0, BLOCK_K)[None, :]
    v_scales, block = None, tl.min(lines) if IN_BLOCKS else None
    if x_scales is not None:
        v_scales = x_scales + tl.where(real, rows, 0) * (K // GROUP)
    for at in range(begin, end, BLOCK_K):
        if copies is None:
            inside = real[:, None] if K % BLOCK_K == 0 else real[:, None] & (k + at < K)
            v = tl.load(x + rows[:, None] * K + k + at, inside, 0.0)
            stored = load_stored(weight, lines, at, K, BLOCK_K, "")
        else:  # past an edge, the copies give zeros
            v, stored = copies[0].load([copies[2], at]), copies[1].load([copies[3], at])
        y = _accumulate(
            y, v, stored, v_scales, scales, zeros, lines, block, at, K, GROUP, FLIPPED, RESULT
        )
    y = (tl.trans(y) if FLIPPED else y).to(tl.float32)
    if x_scales is not None and GROUP == K:
        y *= tl.load(v_scales)[:, None]
    return y * row_scales(scales, global_scales, lines[None, :], K, GROUP)


@triton.jit
def _prefetch_weights(
    weight: tl.tensor,
    lines: tl.tensor,
    begin: tl.tensor,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """About so many BYTES in all, from the SPAN columns that start at `begin`."""
    TYPE: tl.constexpr = weight.dtype.element_ty
    BITS: tl.constexpr = (
        4 if tl.int32 == TYPE else 4 if tl.uint8 == TYPE else TYPE.primitive_bitwidth
    )
    COUNT: tl.constexpr = triton.next_power_of_2(
        max(min(BYTES // lines.shape[0], SPAN * BITS // 8) // 128, 1)
    )
    last = tl.minimum(begin + SPAN, K) * BITS // 8 - 1
    offsets = tl.minimum(begin * BITS // 8 + tl.arange(0, COUNT) * 128, last)
    starts = weight.to(tl.pointer_type(tl.int8)) + lines * (K * BITS // 8)
    prefetch_lines(starts[:, None] + offsets[None, :])


@triton.jit
def place_tile(
    num_rows: tl.tensor,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    IS_COPIED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first row that this program writes, the first that it reads, and its tile of weights.

    Programs that run together share a band of row tiles and a few weight tiles, which L2 holds.
    """
    BAND: tl.constexpr = 8
    NUM_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    band, within = tl.program_id(0) // (BAND * NUM_TILES), tl.program_id(0) % (BAND * NUM_TILES)
    height = tl.minimum((num_rows + BLOCK_M - 1) // BLOCK_M - band * BAND, BAND)
    own = (band * BAND + within % height) * BLOCK_M
    # Rows past the end are slow to copy, so the last tile steps back.
    return own, tl.minimum(own, num_rows - BLOCK_M) if IS_COPIED else own, within // height


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    num_rows: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FLIPPED: tl.constexpr,
    IN_BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`x_tiles` and `weight_tiles` describe `x` and `weight` to the copy engine, or are None.

    SPLITS programs share each tile's columns. They need float32 `partials` for their results, and
    a counter in `arrivals` for each tile, which is zero between kernels.
    """
    own, first_row, tile = place_tile(num_rows, N, BLOCK_M, BLOCK_N, x_tiles is not None)
    tokens = (first_row + tl.arange(0, BLOCK_M)).to(tl.int64)
    is_own = (tokens >= own) & (tokens < num_rows)
    rows, real = tokens[:, None], is_own[:, None]
    features = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    lines = tl.minimum(features, N - 1).to(tl.int64)
    SPAN: tl.constexpr = (K + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K) * BLOCK_K
    begin = 0 if SPLITS == 1 else tl.program_id(1) * SPAN
    if PDL and PREFETCH:  # memory would otherwise be idle while the last kernels end
        _prefetch_weights(weight, lines, begin, K, SPAN, PREFETCH)
    await_inputs(PDL)
    # A small tile has the registers to load its residual while it multiplies.
    HOLDS_RESIDUAL: tl.constexpr = residual is not None and BLOCK_M * BLOCK_N <= 4096
    if HOLDS_RESIDUAL:
        held = load_residual(residual, rows, real, features[None, :], N, GATED)
    copies = None if x_tiles is None else (x_tiles, weight_tiles, first_row, tile * BLOCK_N)
    y = _multiply(
        x, x_scales, tokens, is_own, (weight, scales, zeros, global_scales), lines, copies,
        begin, K if SPLITS == 1 else tl.minimum(begin + SPAN, K), K, GROUP, BLOCK_K, FLIPPED,
        IN_BLOCKS, out.dtype.element_ty,
    )  # fmt: skip
    if SPLITS > 1:  # the last program to arrive adds the parts up, in a fixed order
        SIZE: tl.constexpr = BLOCK_M * BLOCK_N
        places = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        parts = partials + tl.program_id(0) * (SPLITS * SIZE) + places
        tl.store(parts + tl.program_id(1) * SIZE, y, real)
        tl.debug_barrier()  # every warp has stored before one thread announces it
        if tl.atomic_add(arrivals + tl.program_id(0), 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.store(arrivals + tl.program_id(0), 0)
        y = tl.load(parts, real, 0.0, cache_modifier=".cg")
        for split in tl.static_range(1, SPLITS):
            y += tl.load(parts + split * SIZE, real, 0.0, cache_modifier=".cg")
    if HOLDS_RESIDUAL:
        y += load_addends(bias, None, rows, real, features[None, :], N, GATED) + held.to(tl.float32)
    else:
        y += load_addends(bias, residual, rows, real, features[None, :], N, GATED)
    store_activated(y, out, rows, real, tile, N, FUNCTION, GATED)


@triton.jit
def grouped_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    groups: tl.tensor,
    FANOUT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FLIPPED: tl.constexpr,
    IN_BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per tile of the weight and line of `groups`: see `experts.sort_pairs`."""
    NUM_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    line, tile = groups + tl.program_id(0) // NUM_TILES * 3, tl.program_id(0) % NUM_TILES
    await_inputs(PDL)
    expert, start, count = tl.load(line), tl.load(line + 1), tl.load(line + 2)
    if count > 0:
        lanes = tl.arange(0, BLOCK_M)
        real = lanes < count
        pairs = tl.load(order + start + lanes, real, 0).to(tl.int64)
        lines = tl.minimum(tile * BLOCK_N + tl.arange(0, BLOCK_N), N - 1).to(tl.int64) + expert * N
        y = _multiply(
            x, x_scales, pairs // FANOUT, real, (weight, scales, zeros, global_scales), lines, None,
            0, K, K, GROUP, BLOCK_K, FLIPPED, IN_BLOCKS, out.dtype.element_ty,
        )  # fmt: skip
        if bias is not None:
            y += tl.load(bias + lines).to(tl.float32)[None, :]
        store_activated(y, out, pairs[:, None], real[:, None], tile, N, FUNCTION, GATED)
