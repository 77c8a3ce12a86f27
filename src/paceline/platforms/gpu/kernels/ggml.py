"""Reads a matrix in one of the block formats of GGUF files. `gpu/ggml.py` lays it out.

`weight` is uint8 [N, K / 2]: the low four bits of each code, the first of two in the low nibble.
`scales` is int16, and has a header for each group of each row, made of what the format has of:

    a float16 scale, a float16 minimum, a byte for each sub-scale, a byte for each sub-minimum,
    and the codes' high bits, in order from the lowest bit

GROUP is the size in bytes of a group in a file, which tells the formats apart.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _is_one_of(group_bytes: int, kinds: str) -> bool:
    from paceline.platforms.ggml import GGML_GROUPS  # a kernel's globals must be constants

    return any(size.bytes == group_bytes and kind in kinds for kind, size in GGML_GROUPS.items())


@triton.jit
def _levels(codes: tl.tensor) -> tl.tensor:
    """What IQ4's codes stand for, from -127 to 113. Each word holds four, as signed bytes."""
    low = tl.where(codes < 4, -0x4052677F, -0x09152231)
    high = tl.where(codes < 12, 0x26190D01, 0x71594535)
    return tl.where(codes < 8, low, high) << (24 - 8 * (codes & 3)) >> 24


@triton.jit
def _load_half(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def widen_ggml(
    stored: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """float32: the weights of a tile of nibbles. Those past the end of a row are finite."""
    HEIGHT: tl.constexpr = stored.shape[0]
    WIDTH: tl.constexpr = 2 * stored.shape[1]
    INPUTS: tl.constexpr = 256 if GROUP > 32 else 32  # of a group
    HAS_SIX: tl.constexpr = _is_one_of(GROUP, "Q6_K")
    RUN: tl.constexpr = 16 if HAS_SIX else 32  # inputs that share a sub-scale
    HAS_MINIMUMS: tl.constexpr = _is_one_of(GROUP, "Q4_1 Q5_1 Q4_K Q5_K")
    HAS_FIVE: tl.constexpr = _is_one_of(GROUP, "Q5_0 Q5_1 Q5_K")
    HIGH_BITS: tl.constexpr = 2 if HAS_SIX else 1 if HAS_FIVE else 0
    SUBSCALES: tl.constexpr = INPUTS // RUN if INPUTS > 32 else 0
    SUBSCALES_AT: tl.constexpr = 4 if HAS_MINIMUMS else 2
    HIGH_AT: tl.constexpr = SUBSCALES_AT + SUBSCALES * (2 if HAS_MINIMUMS else 1)
    SIZE: tl.constexpr = HIGH_AT + INPUTS * HIGH_BITS // 8  # of a header, in bytes
    first, header_bytes = rows[:, None] * (K // INPUTS), scales.to(tl.pointer_type(tl.int8))

    codes = tl.reshape(tl.join(stored & 15, stored >> 4), (HEIGHT, WIDTH)).to(tl.int32)
    if HIGH_BITS > 0:
        IN_BYTE: tl.constexpr = 8 // HIGH_BITS
        column = tl.minimum(at + tl.arange(0, WIDTH // IN_BYTE)[None, :] * IN_BYTE, K - IN_BYTE)
        place = (first + column // INPUTS) * SIZE + HIGH_AT + column % INPUTS // IN_BYTE
        packed = tl.load(header_bytes + place).to(tl.int32)[:, :, None]
        high = packed >> tl.arange(0, IN_BYTE)[None, None, :] * HIGH_BITS & (2 * HIGH_BITS - 1)
        codes |= tl.reshape(high, (HEIGHT, WIDTH)) << 4
    if _is_one_of(GROUP, "IQ4_NL IQ4_XS"):
        codes = _levels(codes)
    elif not HAS_MINIMUMS:
        codes -= 8 << HIGH_BITS

    k = tl.minimum(at + tl.arange(0, WIDTH // RUN)[None, :] * RUN, K - RUN)
    group = first + k // INPUTS
    own = header_bytes + group * SIZE + SUBSCALES_AT + k % INPUTS // RUN
    factors = _load_half(scales + group * (SIZE // 2))
    if SUBSCALES > 0:
        factors *= tl.load(own).to(tl.float32)
    values = tl.reshape(codes, (HEIGHT, WIDTH // RUN, RUN)).to(tl.float32) * factors[:, :, None]
    if HAS_MINIMUMS:
        minimums = _load_half(scales + group * (SIZE // 2) + 1)
        if SUBSCALES > 0:
            minimums *= -tl.load(own + SUBSCALES).to(tl.float32)
        values += minimums[:, :, None]
    return tl.reshape(values, (HEIGHT, WIDTH))
