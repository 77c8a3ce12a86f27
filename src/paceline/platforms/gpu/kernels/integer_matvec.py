"""`matvec` for weights that are stored as integers: int4, int8 and FP4. Converting each one to a
float would take longer than reading it.

A masked field of a word, taken as a float32 with no conversion, is a subnormal number in exact
proportion to the field. So a weight costs one AND and one multiply-add, by an input that is scaled
up to match. Offsets and scales are applied to the sum over a run: the 16 bytes that a thread holds
of a row, which lie in one group. Runs are the first axis, which Triton spreads over threads.

FP4's fields straddle a float32's exponent, so each also needs a shift. NVFP4 has two groups a run.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs
from paceline.platforms.gpu.kernels.epilogue import load_addends, store_activated
from paceline.platforms.gpu.kernels.weights import fp4_factors

# Inputs are multiplied by 2^_LIFT, which leaves room for them and for their products.
_LIFT = tl.constexpr(80)
_SUBNORMAL_BITS = tl.constexpr(149)
_E2M1_PLACES = tl.constexpr(-0x7E400000)  # 0x81C00000: where its bits go in a float32


@triton.jit
def _load_runs(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    lines: tl.tensor,
    runs: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Words [r, n, 4], and each run's scale and zero point [r, n, 1].

    A run past the row's end reads the last one again.
    """
    runs = tl.minimum(runs, K // RUN - 1)  # this also keeps a scale in the thread of its run
    starts = (lines * (K // RUN) + runs) * 4
    words = tl.load(
        weight.to(tl.pointer_type(tl.int32)) + starts + tl.arange(0, 4)[None, None, :],
        eviction_policy="evict_first",
    )
    if GROUP < RUN:  # a run's two scales are read as one
        scales = scales.to(tl.pointer_type(tl.int16))
    SPAN: tl.constexpr = max(GROUP, RUN)
    groups = lines * (K // SPAN) + runs // (SPAN // RUN)
    zero_points = tl.zeros(groups.shape, tl.int8) if zeros is None else tl.load(zeros + groups)
    return words, tl.load(scales + groups), zero_points


@triton.jit
def _widen_eight(words: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """Eight values in a row [r, n, 8], 2^126 times too small.

    A sign must end up six bits further from its magnitude. There is room for that in the next
    byte, so every other byte is spread out at once, and two calls share that work.
    """
    if NIBBLE < 2:
        spread = (words & 0x00770077) | (words << 6 & ~0x00770077)
    else:
        spread = (words >> 6 & 0x01DC01DC) | (words & ~0x01DC01DC)
    SHIFT: tl.constexpr = 6 - 4 * NIBBLE + NIBBLE // 2 * 6
    bits = tl.interleave(spread << (SHIFT + 16), spread << SHIFT) & _E2M1_PLACES
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _multiply_fp4_runs(
    loaded: tl.tuple, x: tl.tensor, norm: tl.tensor, runs: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `_multiply_integer_runs`, but the products are 2^_LIFT times too large."""
    words, scale_bits, _ = loaded
    fields = tl.arange(0, 8)[None, None, :]
    total, products, squares = 0.0, 0.0, 0.0
    for index in tl.static_range(4):
        k = runs * 32 + index * 8 + fields
        v = tl.load(x + k, runs < K // 32, 0.0).to(tl.float32)
        if norm is not None:
            squares += tl.sum(v * v, 2, keep_dims=True)
            v *= tl.load(norm + k, runs < K // 32, 0.0).to(tl.float32)
        products += tl.sum(_widen_eight(words, index) * (v * 2.0**_LIFT), 2, keep_dims=True)
        if scale_bits.dtype == tl.int16 and index % 2 == 1:
            total += products * fp4_factors((scale_bits >> index // 2 * 8).to(tl.int8))
            products = 0.0
    if scale_bits.dtype == tl.uint8:
        total = products * fp4_factors(scale_bits)
    return total, squares


@triton.jit
def _multiply_integer_runs(
    loaded: tl.tuple,
    x: tl.tensor,
    norm: tl.tensor,
    runs: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each run's product with the input [r, n, 1], and the input's squares [r, 1, 1]."""
    words, factors, zero_points = loaded
    FIELDS: tl.constexpr = RUN // 4
    BITS: tl.constexpr = 32 // FIELDS
    fields = tl.arange(0, FIELDS)[None, None, :]
    if BITS == 8:
        words ^= -0x7F7F7F80  # adds 128 to each byte
    products, total, squares = 0.0, 0.0, 0.0
    for index in tl.static_range(4):
        k = runs * RUN + index * FIELDS + fields
        v = tl.load(x + k, runs < K // RUN, 0.0).to(tl.float32)
        if norm is not None:
            squares += tl.sum(v * v, 2, keep_dims=True)
            v *= tl.load(norm + k, runs < K // RUN, 0.0).to(tl.float32)
        total += tl.sum(v, 2, keep_dims=True)
        if BITS == 8:  # these inputs' weights are in one word, and 4-bit ones are in all four
            is_own = tl.arange(0, 4)[None, None, :] == index
            sources, starts = tl.sum(tl.where(is_own, words, 0), 2)[:, :, None], fields * 8
        else:
            sources, starts = tl.interleave(words, words), fields % 2 * 16 + index * 4
        shift = starts // 24 * 8  # the proportion holds for the low 24 bits
        place = starts - shift
        lifts = ((-place + 127 + _LIFT) << 23).to(tl.float32, bitcast=True)
        values = ((sources >> shift) & ((2**BITS - 1) << place)).to(tl.float32, bitcast=True)
        products += tl.sum(values * (v * lifts), 2, keep_dims=True)
    offsets = zero_points.to(tl.float32) + 2 ** (BITS - 1)
    products = products * 2.0 ** (_SUBNORMAL_BITS - _LIFT) - offsets * total
    return products * factors.to(tl.float32), squares


@triton.jit
def _multiply_runs(
    loaded: tl.tuple,
    x: tl.tensor,
    norm: tl.tensor,
    runs: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if loaded[1].dtype.is_int():  # FP4's scales are bits
        products, squares = _multiply_fp4_runs(loaded, x, norm, runs, K)
    else:
        products, squares = _multiply_integer_runs(loaded, x, norm, runs, K, RUN)
    return products, squares


@triton.jit
def integer_matvec(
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
    PDL: tl.constexpr,
) -> None:
    """Each BLOCK_K columns are loaded a turn ahead, the first before the last kernel has ended."""
    RUN: tl.constexpr = 16 if weight.dtype.element_ty == tl.int8 else 32
    tile, row = tl.program_id(0), tl.zeros((1, 1), tl.int64)
    features = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    lines = features if N % BLOCK_N == 0 else tl.minimum(features, N - 1)
    lines = lines.to(tl.int64)[None, :, None]
    if experts is not None:
        await_inputs(PDL)
        first_line = tl.load(experts + tl.program_id(1)) * N
        lines += first_line
        if bias is not None:
            bias += first_line
        row += tl.program_id(1)
        x += tl.program_id(1) // FANOUT * K
    RUNS: tl.constexpr = BLOCK_K // RUN
    runs = tl.arange(0, RUNS)[:, None, None]
    loaded = _load_runs(weight, scales, zeros, lines, runs, K, GROUP, RUN)
    if global_scales is not None:
        factors = tl.reshape(tl.load(global_scales + lines), (1, BLOCK_N))
    if experts is None:
        await_inputs(PDL)

    addends = load_addends(bias, residual, row, True, features[None, :], N, GATED)
    y, squares = tl.zeros((RUNS, BLOCK_N, 1), tl.float32), tl.zeros((RUNS, 1, 1), tl.float32)
    LAST: tl.constexpr = (K - 1) // BLOCK_K * RUNS
    for at in range(0, LAST, RUNS):
        following = _load_runs(weight, scales, zeros, lines, runs + at + RUNS, K, GROUP, RUN)
        products, more_squares = _multiply_runs(loaded, x, norm, runs + at, K, RUN)
        y, squares, loaded = y + products, squares + more_squares, following
    products, more_squares = _multiply_runs(loaded, x, norm, runs + LAST, K, RUN)
    total = tl.sum(tl.sum(y + products, 2), 0)[None, :]
    if global_scales is not None:
        total = total * 2.0**-_LIFT * factors
    if norm is not None:
        total *= tl.rsqrt(tl.sum(squares + more_squares) / K + eps)
    store_activated(total + addends, out, row, True, tile, N, FUNCTION, GATED)
