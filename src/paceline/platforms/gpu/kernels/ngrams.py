"""The ops of `ops/ngrams.py`."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs


@triton.jit(do_not_specialize=["tokens_width", "end_id"])
def look_up_ngrams(
    out: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    hashes: tl.tensor,
    scale: tl.tensor,
    table: tl.tensor,
    tokens_width: tl.tensor,
    end_id: tl.tensor,
    HEADS: tl.constexpr,
    LENGTH: tl.constexpr,
    DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token, which reads its rows from the host's memory. FP8 comes as bytes."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    numbers = hashes + tl.minimum(heads, HEADS - 1) * (LENGTH + 2)
    await_inputs(PDL)
    row, position = tl.load(rows + token), tl.load(positions + token)
    own = tokens + tl.maximum(row, 0).to(tl.int64) * tokens_width + position
    mixed, has_ended = tl.load(own).to(tl.int64) * tl.load(numbers), row < 0
    for back in tl.static_range(1, LENGTH):
        earlier = tl.load(own - back, position >= back, end_id)
        has_ended |= earlier == end_id
        mixed ^= tl.where(has_ended, end_id, earlier).to(tl.int64) * tl.load(numbers + back)
    size = tl.load(numbers + LENGTH)
    found = (mixed % size + size) % size + tl.load(numbers + LENGTH + 1)
    real = (heads < HEADS) & (dims < DIM)
    values, factor = tl.load(table + found * DIM + dims, real & (row >= 0), 0), tl.load(scale)
    if table.dtype.element_ty == tl.uint8:  # as float16, these bits are 256 times too small
        bits = values.to(tl.int32)
        values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        factor *= 256
    tl.store(out + (token * HEADS + heads) * DIM + dims, values.to(tl.float32) * factor, real)


@triton.jit
def _normed(
    x: tl.tensor, gains: tl.tensor, real: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(gains, real, 0.0)


@triton.jit
def gate_ngrams(
    x: tl.tensor,
    conv_inputs: tl.tensor,
    kv: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token and stream. All streams together have SIZE columns."""
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    own, real = tl.program_id(1) * WIDTH + k, k < WIDTH
    kv += token * (SIZE + WIDTH)
    await_inputs(PDL)
    stream = tl.load(x + token * SIZE + own, real, 0.0).to(tl.float32)
    key = _normed(tl.load(kv + own, real, 0.0).to(tl.float32), gains + own, real, eps, WIDTH)
    match = tl.sum(key * _normed(stream, gains + SIZE + own, real, eps, WIDTH)) * WIDTH**-0.5
    sign = (match > 0).to(tl.float32) - (match < 0).to(tl.float32)
    gate = tl.sigmoid(tl.sqrt(tl.maximum(tl.abs(match), 1e-6)) * sign)
    added = gate * tl.load(kv + SIZE + k, real, 0.0).to(tl.float32)
    tl.store(x + token * SIZE + own, stream + added, real)
    target = conv_inputs + token * (3 * SIZE) + own
    tl.store(target, 1.0, real)
    tl.store(target + SIZE, 1.0, real)
    tl.store(target + 2 * SIZE, _normed(added, gains + 2 * SIZE + own, real, eps, WIDTH), real)
