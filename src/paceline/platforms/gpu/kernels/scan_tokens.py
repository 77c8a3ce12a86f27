"""The delta rule and Mamba-2, token by token, and the norm and gate that end every scan."""

from typing import NamedTuple

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs, exit_early, softplus
from paceline.platforms.gpu.kernels.states import (
    COMMIT,
    COMMITTED,
    COUNT,
    LINE_WIDTH,
    POSITION,
    SOURCE,
    TARGET,
    convolve,
    keep_inputs,
    load_inputs,
    load_line,
    load_taps,
    token_at,
)


class Heads(NamedTuple):
    """The shape of a layer's heads, which kernels take as the constant H."""

    is_delta: bool  # or else it is Mamba-2
    heads: int
    members: int  # the heads of a group, which share queries and keys
    key_dim: int
    key_tile: int  # `key_dim`, padded
    value_dim: int
    first_query: int  # where each part starts among the channels
    first_key: int
    first_value: int
    gate_is_sigmoid: bool = False  # and not SiLU
    decays_by_key: bool = False  # as in `kimi_delta`, whose setting `bound` is
    bound: float | None = None


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def inverse_length(x: tl.tensor) -> tl.tensor:
    """Along the last axis."""
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)


@triton.jit
def load_gates(
    x: tl.tensor,
    recent: tl.tensor,
    line: tl.tuple,
    positions: tl.tensor,
    real: tl.tensor,
    head: tl.tensor,
    bias: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The time by which a token decays the state, and the strength with which it writes."""
    raw = load_inputs(x, recent, line, positions, IN.columns - H.heads + head, real, IN)
    step = softplus(raw + bias)
    if H.is_delta:
        strength = tl.sigmoid(load_inputs(x, recent, line, positions, IN.channels + head, real, IN))
    else:
        step = tl.minimum(tl.maximum(step, min_step), max_step)
        strength = step
    return step, strength


@triton.jit
def load_log_decays(
    x: tl.tensor,
    recent: tl.tensor,
    rates: tl.tensor,
    line: tl.tuple,
    positions: tl.tensor,
    real: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
) -> tl.tensor:
    """For a layer that decays by key. Where not `real`, they are finite and mean nothing."""
    own, is_key = head * H.key_dim + keys, keys < H.key_dim
    rate = tl.load(rates + own, is_key, 0.0)
    raw = load_inputs(x, recent, line, positions, IN.channels + H.heads + own, real & is_key, IN)
    raw += tl.load(rates + H.heads * H.key_dim + own, is_key, 0.0)
    return rate * softplus(raw) if H.bound is None else H.bound * tl.sigmoid(-rate * raw)


@triton.jit
def strip_of(
    states: tl.tensor,
    block: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    H: tl.constexpr,
) -> tl.tensor:
    start = (block.to(tl.int64) * H.heads + head) * (H.key_dim * H.value_dim)
    return states + start + keys[:, None] * H.value_dim + values[None, :]


@triton.jit
def _norm_and_gate(
    y: tl.tensor,
    z: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    H: tl.constexpr,
) -> tl.tensor:
    """Mamba-2 gates first, and has no norm if `gain` is None."""
    if not H.is_delta:
        y *= silu(z)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(y * y, -1, keep_dims=True) / WIDTH + eps) * gain
    if H.is_delta:
        y *= tl.sigmoid(z) if H.gate_is_sigmoid else silu(z)
    return y


@triton.jit(do_not_specialize=["limit"])
def scan_tokens(
    y: tl.tensor,
    x: tl.tensor,
    conv: tl.tensor,
    rates: tl.tensor,
    recent: tl.tensor,
    states: tl.tensor,
    plan: tl.tensor,
    limit: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
    STRIP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per sequence of up to `limit` tokens, head, and strip of its state's columns.

    The strip stays in registers. Tokens of earlier steps need nothing from the last kernel, so in a
    decode step the state is read, brought up to date and written back before the wait. They go
    through the same instructions as new tokens, so no bit depends on where a step ends.
    """
    STRIPS: tl.constexpr = (H.value_dim + STRIP - 1) // STRIP
    program = tl.program_id(0)
    line, head = load_line(plan, program // (STRIPS * H.heads)), program // STRIPS % H.heads
    if (line[COUNT] == 0) | (line[COUNT] > limit):
        exit_early(PDL)
        return

    keys, values = tl.arange(0, H.key_tile), program % STRIPS * STRIP + tl.arange(0, STRIP)
    real_keys, real_values = keys < H.key_dim, values < H.value_dim
    real = real_keys[:, None] & real_values[None, :]
    source = strip_of(states, line[SOURCE], head, keys, values, H)
    state = tl.where(line[COMMITTED] > 0, tl.load(source, real, 0.0), 0.0)  # a mask would spill
    # Queries and keys are one tensor, with an element for each thread. Triton would have every
    # thread work out all that it needs of a smaller one.
    firsts = tl.where(tl.arange(0, 2) == 0, H.first_query, H.first_key)
    shared = firsts[:, None] + (head // H.members * H.key_dim + keys)[None, :]
    own = head * H.value_dim + values
    rate, bias = tl.load(rates + head), tl.load(rates + H.heads + head)
    skip = 0.0 if H.is_delta else tl.load(rates + 2 * H.heads + head)

    for at in range(line[COMMITTED], line[POSITION] + line[COUNT]):
        if at == line[COMMIT]:
            target = tl.load(plan + program // (STRIPS * H.heads) * LINE_WIDTH + TARGET)
            tl.store(strip_of(states, target, head, keys, values, H), state, real)
        if at == line[POSITION]:
            await_inputs(PDL)
        is_new, token = at >= line[POSITION], token_at(line, at)
        # The taps are loaded for each token, since no registers are left to keep them.
        shared_taps = load_taps(conv, shared, real_keys[None, :], IN)
        both = convolve(x, recent, line, shared_taps, at, shared, real_keys[None, :], IN)
        v_taps = load_taps(conv, H.first_value + own, real_values, IN)
        v = convolve(x, recent, line, v_taps, at, H.first_value + own, real_values, IN)
        step, strength = load_gates(
            x, recent, line, at, at >= 0, head, bias, min_step, max_step, IN, H
        )
        both, v = silu(both), silu(v)
        if H.is_delta:
            both *= inverse_length(both)
        q, k = tl.split(tl.trans(both))
        if H.decays_by_key:
            twice = tl.broadcast_to(keys[None, :], shared.shape)  # for the same reason as `shared`
            logs = load_log_decays(x, recent, rates, line, at, at >= 0, head, twice, IN, H)
            decays, _ = tl.split(tl.trans(tl.exp(logs)))
            state *= decays[:, None]
        else:
            state *= tl.exp(rate * step)
        news = v
        if H.is_delta:
            news -= tl.sum(k[:, None] * state, 0)
        state += k[:, None] * (strength * news)[None, :]
        if is_new:
            result = tl.sum(q[:, None] * state, 0)
            if H.is_delta:
                result *= H.key_dim**-0.5
            else:
                result += skip * v
            tl.store(y + token * (H.heads * H.value_dim) + own, result, real_values)


@triton.jit(do_not_specialize=["num_rows"])
def finish_scan(
    out: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    recent: tl.tensor,
    plan: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first programs norm and gate `y`, which may be `out`, seen as [num_rows, WIDTH].

    The others each write BLOCK columns of a sequence's `recent`, which nothing reads any more.
    """
    program = tl.program_id(0) - tl.cdiv(num_rows, ROWS)
    if program < 0:
        ROWS_A_TOKEN: tl.constexpr = H.heads * H.value_dim // WIDTH
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        lanes = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
        real, own = (rows < num_rows) & (lanes < WIDTH), rows % ROWS_A_TOKEN * WIDTH + lanes
        weights = None
        if gain is not None:
            weights = tl.load(gain + (lanes if H.is_delta else own), lanes < WIDTH, 0.0)
        await_inputs(PDL)
        offsets = rows.to(tl.int64) * WIDTH + lanes
        results = tl.load(y + offsets, real, 0.0).to(tl.float32)
        z = tl.load(x + (rows // ROWS_A_TOKEN).to(tl.int64) * IN.x_width + own, real, 0.0)
        results = _norm_and_gate(results, z.to(tl.float32), weights, eps, WIDTH, H)
        tl.store(out + offsets, results, real)
    else:
        BLOCKS: tl.constexpr = (IN.columns + BLOCK - 1) // BLOCK
        line = load_line(plan, program // BLOCKS)
        if line[COUNT] > 0:
            columns = program % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
            await_inputs(PDL)
            keep_inputs(x, recent, line, columns, columns < IN.columns, IN, 4)
