"""Draws by the Gumbel-max trick, with the reference platform's `gumbel_noise`."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import (
    FLOATS_WIDTH,
    INTS_WIDTH,
    KNOWN_LEN,
    MINUS_INF,
    ROW,
    SCHEDULE_WIDTH,
    SEED_HIGH,
    SEED_LOW,
    TEMPERATURE,
    await_inputs,
    position_of,
)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _log(x: tl.tensor, HAS_PTX: tl.constexpr) -> tl.tensor:
    """The hardware's logarithm is one instruction, and is off by about 2^-22 near 1."""
    if HAS_PTX:
        code: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;"
        y = 0.6931471805599453 * tl.inline_asm_elementwise(code, "=r,r", [x], tl.float32, True, 1)
    else:
        y = tl.log(x)
    return y


@triton.jit
def _gumbel_noise(
    settings: tl.tensor, position: tl.tensor, ids: tl.tensor, HAS_PTX: tl.constexpr
) -> tl.tensor:
    low = tl.load(settings + SEED_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(settings + SEED_HIGH).to(tl.uint32, bitcast=True)
    first_key = _mix(_mix(position.to(tl.uint32) + 0x9E3779B9) + low)
    second_key = _mix(_mix(low ^ 0x7F4A7C15) + _mix(high + first_key))
    bits = _mix(_mix(ids.to(tl.uint32) + first_key) ^ second_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))  # 1 - u would round small u away
    return -_log(tl.where(u < 2.0**-5, series, -_log(1 - u, HAS_PTX)), HAS_PTX)


@triton.jit
def best_in_chunks(
    logits: tl.tensor,
    schedule: tl.tensor,
    computed: tl.tensor,
    offsets: tl.tensor,
    ints: tl.tensor,
    floats: tl.tensor,
    best_values: tl.tensor,
    best_ids: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per sequence and chunk of the vocabulary. A NaN wins, as id -1."""
    seq, chunk = tl.program_id(0), tl.program_id(1)
    await_inputs(PDL)
    row = tl.load(schedule + seq * SCHEDULE_WIDTH + ROW)
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + seq.to(tl.int64) * VOCAB + ids, ids < VOCAB, MINUS_INF)
    temperature = tl.load(floats + row * FLOATS_WIDTH + TEMPERATURE)
    if temperature > 0:
        position = position_of(computed, offsets, row, seq)
        x = x / temperature + _gumbel_noise(ints + row * INTS_WIDTH, position, ids, PDL)
    is_nan = x != x
    x = tl.where(is_nan, -MINUS_INF, x)
    best = tl.max(x)
    at = seq * tl.num_programs(1) + chunk
    tl.store(best_values + at, best)
    tl.store(best_ids + at, tl.min(tl.where(is_nan, -1, tl.where(x == best, ids, VOCAB))))


@triton.jit(do_not_specialize=["token_width"])
def pick_best(
    best_values: tl.tensor,
    best_ids: tl.tensor,
    schedule: tl.tensor,
    computed: tl.tensor,
    offsets: tl.tensor,
    ints: tl.tensor,
    tokens: tl.tensor,
    drawn: tl.tensor,
    token_width: tl.tensor,
    CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    seq = tl.program_id(0)
    await_inputs(PDL)
    row = tl.load(schedule + seq * SCHEDULE_WIDTH + ROW)
    chunks = tl.minimum(tl.arange(0, triton.next_power_of_2(CHUNKS)), CHUNKS - 1)
    values = tl.load(best_values + seq * CHUNKS + chunks)
    ids = tl.load(best_ids + seq * CHUNKS + chunks)
    best = tl.max(values)
    token = tl.where(best > MINUS_INF, tl.min(tl.where(values == best, ids, 2**31 - 1)), -1)
    tl.store(drawn + seq, token)
    position = position_of(computed, offsets, row, seq)
    is_new = position >= tl.load(ints + row * INTS_WIDTH + KNOWN_LEN)
    tl.store(tokens + row.to(tl.int64) * token_width + position, tl.maximum(token, 0), is_new)
