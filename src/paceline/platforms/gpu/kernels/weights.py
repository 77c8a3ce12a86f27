"""Reads a matrix in any format.

`weight` is [N, K] of floats, int8 or fp8. `scales` and `zeros` are [N, K / GROUP], or None.
A `weight` of uint8 is in one of the formats of `ggml.py`.

4-bit values are [N, K / 8] of int32, and int4's have 8 added. A run of 32 values is four words, in
the order in which a tensor core's threads want them: value 8 * i + 2 * t + h of the run is nibble i
of half h of word t.

FP4 has float32 `global_scales` [N]. Its `scales` are bits, which any card can load: e4m3 in int8,
or a float32's exponent in uint8.

An e2m1 value's bits, set in their places in a float32 or a bfloat16, make a number that is 2^126
times too small. `fp4_factors` makes up for that, and `global_scales` for the rest.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from paceline.platforms.gpu.kernels.ggml import widen_ggml

_SIGNS = tl.constexpr(-0x7FFF8000)  # 0x80008000: of both halves of a word


@triton.jit
def load_stored(
    weight: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tensor:
    """BLOCK_K columns from `at` of the int64 `rows`, as they are stored."""
    TYPE: tl.constexpr = weight.dtype.element_ty
    PACKING: tl.constexpr = 8 if tl.int32 == TYPE else 2 if tl.uint8 == TYPE else 1
    k = at // PACKING + tl.arange(0, BLOCK_K // PACKING)[None, :]
    addresses = weight + rows[:, None] * (K // PACKING) + k
    if K % BLOCK_K == 0:
        stored = tl.load(addresses, eviction_policy=EVICT)
    else:
        stored = tl.load(addresses, k < K // PACKING, 0.0, eviction_policy=EVICT)
    return stored


@triton.jit
def _to_float(unsigned: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """Set in the low bits of 2^23: a real conversion runs at a quarter of the rate."""
    return (unsigned.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + OFFSET)


@triton.jit
def fp4_factors(bits: tl.tensor) -> tl.tensor:
    """float32: 2^118 times an e4m3 scale, or the power of two with that exponent."""
    if bits.dtype == tl.uint8:
        factors = (bits.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:  # in their places in a float16, they make a number that is 256 times too small
        shrunken = ((bits.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)
        factors = shrunken.to(tl.float32) * 2.0**126
    return factors


@triton.jit
def _pair(
    words: tl.tensor, NIBBLE: tl.constexpr, IS_FP4: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """[..., 2] of a 16-bit type. Both halves of a word move at once, and stay in one register.

    An integer goes in the last bits of 128 in bfloat16, or of 1,024 in float16.
    """
    if IS_FP4 and TYPE.is_bf16():  # one product puts a copy at the magnitude, and one at the sign
        nibbles = (words >> NIBBLE // 2 * 8) & (0x000F000F << NIBBLE % 2 * 4)
        both = nibbles * (0x1040 >> NIBBLE % 2 * 4) & (_SIGNS | 0x01C001C0)
    elif IS_FP4:
        SHIFT: tl.constexpr = 9 - 4 * NIBBLE
        magnitudes = (words << SHIFT if SHIFT >= 0 else words >> -SHIFT) & 0x0E000E00
        both = magnitudes | (words << (12 - 4 * NIBBLE) & _SIGNS)
    else:
        both = _set_nibbles(words >> 4 * NIBBLE, 0x43004300 if TYPE.is_bf16() else 0x64006400)
    return tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(TYPE, bitcast=True)


@triton.jit
def _set_nibbles(words: tl.tensor, BASE: tl.constexpr) -> tl.tensor:
    """With two constants in it, ptxas would make this two instructions."""
    if cuda_capability_geq(9):
        both = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;",
            "=r,r,r",
            [words, tl.cast(BASE, tl.int32)],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
    else:
        both = words & 0x000F000F | BASE
    return both


@triton.jit
def _in_pairs(a: tl.tensor, b: tl.tensor, ADDS: tl.constexpr) -> tl.tensor:
    """a + b or a * b. Left to pair bfloat16s itself, ptxas swaps each register's halves twice."""
    if a.dtype == tl.bfloat16 and cuda_capability_geq(9):
        INSTRUCTION: tl.constexpr = "add.bf16x2 $0, $1, $2;" if ADDS else "mul.bf16x2 $0, $1, $2;"
        result = tl.inline_asm_elementwise(
            INSTRUCTION, "=r,r,r", [a, b], dtype=tl.bfloat16, is_pure=True, pack=2
        )
    else:
        result = a + b if ADDS else a * b
    return result


@triton.jit
def spread_nibbles(words: tl.tensor, IS_FP4: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """[n, 8 * words] of TYPE, as `_pair` makes them."""
    HEIGHT: tl.constexpr = words.shape[0]
    WIDTH: tl.constexpr = 8 * words.shape[1]
    NARROW: tl.constexpr = tl.bfloat16 if TYPE.is_bf16() else tl.float16
    words = tl.reshape(words, (HEIGHT, WIDTH // 32, 4))
    even = tl.join(_pair(words, 0, IS_FP4, NARROW), _pair(words, 2, IS_FP4, NARROW))
    odd = tl.join(_pair(words, 1, IS_FP4, NARROW), _pair(words, 3, IS_FP4, NARROW))
    values = tl.permute(tl.join(even, odd), (0, 1, 4, 5, 2, 3))  # [n, run, i / 2, i % 2, t, h]
    return tl.reshape(values, (HEIGHT, WIDTH)).to(TYPE)


@triton.jit
def scale_nibbles(
    values: tl.tensor, factors: tl.tensor, zero_points: tl.tensor, HAS_GROUPS: tl.constexpr
) -> tl.tensor:
    """`values` are [n, spans, columns], and the others [n, spans] as they are stored.

    An FP4 value times its scale has six significant bits at most, so 16 bits hold it exactly.
    """
    TYPE: tl.constexpr = values.dtype
    IS_FP4: tl.constexpr = factors.dtype.is_int()
    if IS_FP4:
        factors = fp4_factors(factors)
        if not TYPE.is_bf16():  # where a value is only 2^14 times too small
            factors *= 2.0**-112
    else:
        offsets = tl.cast(-136 if TYPE.is_bf16() else -1032, tl.float32)
        if zero_points is not None:
            offsets = (offsets - zero_points.to(tl.float32))[:, :, None]
        values = _in_pairs(values, offsets.to(TYPE), True)
    if IS_FP4 or HAS_GROUPS:
        values = _in_pairs(values, factors.to(TYPE)[:, :, None], False)
    return values


@triton.jit
def _widen_words(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    HEIGHT: tl.constexpr = words.shape[0]
    WIDTH: tl.constexpr = 8 * words.shape[1]
    IS_FP4: tl.constexpr = scales.dtype.element_ty.is_int()
    SPAN: tl.constexpr = min(GROUP & -GROUP, WIDTH)  # columns that surely lie in one group
    groups = tl.minimum((at + tl.arange(0, WIDTH // SPAN) * SPAN) // GROUP, K // GROUP - 1)
    groups = rows[:, None] * (K // GROUP) + groups[None, :]
    values = tl.reshape(spread_nibbles(words, IS_FP4, TYPE), (HEIGHT, WIDTH // SPAN, SPAN))
    zero_points = None if zeros is None else tl.load(zeros + groups)
    values = scale_nibbles(values, tl.load(scales + groups), zero_points, GROUP < K)
    return tl.reshape(values, (HEIGHT, WIDTH))


@triton.jit
def split_runs(
    stored: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of bytes as float32 runs [n, r, 16], and what to multiply each by [n, r].

    A run is what a thread loads at once, and lies in one group. A scale for the whole row is
    left out: see `row_scales`.
    """
    if stored.dtype == tl.int8:
        values = _to_float(stored.to(tl.int32) + 128, 128)
    else:
        values = stored.to(tl.float32)
    RUNS: tl.constexpr = stored.shape[1] // 16
    runs = tl.reshape(values, (stored.shape[0], RUNS, 16))
    starts = tl.minimum(at + tl.arange(0, RUNS) * 16, K - 1)
    groups = rows[:, None] * (K // GROUP) + starts[None, :] // GROUP
    if zeros is not None:
        runs -= tl.load(zeros + groups).to(tl.float32)[:, :, None]
    if GROUP < K:
        factors = tl.load(scales + groups).to(tl.float32)
    else:
        factors = tl.full(groups.shape, 1, tl.float32)
    return runs, factors


@triton.jit
def widen(
    stored: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """The values of `load_stored`, short of `row_scales`. The caller converts them to TYPE."""
    values = stored
    if stored.dtype == tl.int32:
        values = _widen_words(stored, scales, zeros, rows, at, K, GROUP, TYPE)
    elif stored.dtype == tl.uint8:
        values = widen_ggml(stored, scales, rows, at, K, GROUP)
    elif GROUP < K or stored.dtype.is_int():
        runs, factors = split_runs(stored, scales, zeros, rows, at, K, GROUP)
        values = tl.reshape(
            runs * factors[:, :, None], (runs.shape[0], runs.shape[1] * runs.shape[2])
        )
    return values


@triton.jit
def row_scales(
    scales: tl.tensor,
    global_scales: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """What `widen` leaves out, because it is cheaper to apply to a sum."""
    factors = 1.0
    if global_scales is not None:
        factors = tl.load(global_scales + rows)
    elif scales is not None and GROUP == K:
        factors = tl.load(scales + rows).to(tl.float32)
    return factors


@triton.jit
def read_rows(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scales: tl.tensor,
    indices: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out = scale * weight[indices] + residual. With no `indices`, every row is read."""
    line, at = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1) * BLOCK
    row = line if indices is None else tl.load(indices + line).to(tl.int64)
    stored = load_stored(weight, row, at, K, BLOCK, "")
    values = widen(stored, scales, zeros, row, at, K, GROUP, tl.float32)
    values = values.to(tl.float32) * (
        scale * row_scales(scales, global_scales, row[:, None], K, GROUP)
    )
    k = at + tl.arange(0, BLOCK)[None, :]
    if residual is not None:
        values += tl.load(residual + line[:, None] * K + k, k < K)
    tl.store(out + line[:, None] * K + k, values, k < K)
