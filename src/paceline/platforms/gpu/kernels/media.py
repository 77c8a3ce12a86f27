"""The ops that `ops/media.py` specifies. Each program takes a row, or BLOCK columns of one."""

import triton
import triton.language as tl


@triton.jit
def widen_bytes(x: tl.tensor, data: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + k
    tl.store(x + offsets, tl.load(data + offsets, k < WIDTH).to(tl.float32), k < WIDTH)


@triton.jit
def map_columns(x: tl.tensor, factors: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, real = x + tl.program_id(0).to(tl.int64) * WIDTH + k, k < WIDTH
    y = tl.load(own, real).to(tl.float32) * tl.load(factors + k, real)
    y += tl.load(factors + WIDTH + k, real)
    low, high = tl.load(factors + 2 * WIDTH + k, real), tl.load(factors + 3 * WIDTH + k, real)
    tl.store(own, tl.where(y < low, low, tl.where(y > high, high, y)), real)


@triton.jit
def mix_rows(
    x: tl.tensor,
    table: tl.tensor,
    targets: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    ADDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    n, k = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    target = n if targets is None else tl.load(targets + n)
    own, total = x + target.to(tl.int64) * WIDTH + k, tl.zeros((BLOCK,), tl.float32)
    if ADDS:
        total += tl.load(own, k < WIDTH).to(tl.float32)
    for part in range(COUNT):
        source = tl.load(sources + n * COUNT + part).to(tl.int64)
        row = tl.load(table + source * WIDTH + k, k < WIDTH).to(tl.float32)
        total += row if weights is None else row * tl.load(weights + n * COUNT + part)
    tl.store(own, total, k < WIDTH)


@triton.jit
def rotary_angles(
    out: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor,
    PAIRS: tl.constexpr,
    AXES: tl.constexpr,
    GAIN: tl.constexpr,
) -> None:
    """Whole turns come off in float64, and a series gives a quarter of the rest, to be doubled.

    The library's sine would keep a table in local memory, for large angles.
    """
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(PAIRS))
    real = pairs < PAIRS
    places = tl.load(offsets + token * AXES + tl.load(axes + pairs, real, 0))
    if positions is not None:
        places += tl.load(positions + token)
    exact = (places.to(tl.float32) * tl.load(frequencies + pairs, real, 0.0)).to(tl.float64)
    turn = tl.full(exact.shape, 6.283185307179586, tl.float64)
    x = (exact - tl.floor(exact / turn + 0.5) * turn).to(tl.float32) / 4
    xx = x * x
    sine = x * (1 - xx / 6 * (1 - xx / 20 * (1 - xx / 42 * (1 - xx / 72))))
    cosine = 1 - xx / 2 * (1 - xx / 12 * (1 - xx / 30 * (1 - xx / 56 * (1 - xx / 90))))
    for _ in tl.static_range(2):
        sine, cosine = 2 * sine * cosine, 1 - 2 * sine * sine
    tl.store(out + token * 2 * PAIRS + pairs, cosine * GAIN, real)
    tl.store(out + token * 2 * PAIRS + PAIRS + pairs, sine * GAIN, real)
