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


@triton.jit
def _write(
    state: tl.tensor, k: tl.tensor, v: tl.tensor, strength: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """A token's change to a strip that has already decayed."""
    if H.is_delta:
        v -= tl.sum(k[:, None] * state, 0)
    return state + k[:, None] * (strength * v)[None, :]


@triton.jit
def _read(
    state: tl.tensor, q: tl.tensor, v: tl.tensor, skip: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    result = tl.sum(q[:, None] * state, 0)
    return result * H.key_dim**-0.5 if H.is_delta else result + skip * v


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
        state = _write(state, k, v, strength, H)
        if is_new:
            result = _read(state, q, v, skip, H)
            tl.store(y + token * (H.heads * H.value_dim) + own, result, real_values)


@triton.jit
def _prepared_row(
    prepared: tl.tensor,
    line: tl.tuple,
    seq: tl.tensor,
    at: tl.tensor,
    tail: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
) -> tl.tensor:
    """Before each sequence's rows, there is room for `tail` tokens of earlier steps."""
    return prepared + (token_at(line, at) + (seq + 1) * tail) * (IN.channels + 2 * H.heads)


@triton.jit(do_not_specialize=["tail"])
def prepare_tokens(
    prepared: tl.tensor,
    x: tl.tensor,
    conv: tl.tensor,
    rates: tl.tensor,
    recent: tl.tensor,
    plan: tl.tensor,
    tail: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
    RUNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row of `prepared` has a token's channels as the state takes them, decays and strengths.

    A program per sequence and RUNS runs of `key_dim` channels, and one more for the gates.
    """
    seq, block = tl.program_id(1), tl.program_id(0)
    line = load_line(plan, seq)
    end = tl.where(line[COUNT] > 0, line[POSITION] + line[COUNT], line[COMMITTED])
    if block == tl.num_programs(0) - 1:
        heads = tl.arange(0, triton.next_power_of_2(H.heads))
        is_head = heads < H.heads
        rate, bias = tl.load(rates + heads, is_head), tl.load(rates + H.heads + heads, is_head)
        await_inputs(PDL)
        for at in range(line[COMMITTED], end):
            step, strength = load_gates(
                x, recent, line, at, is_head, heads, bias, min_step, max_step, IN, H
            )
            gates = _prepared_row(prepared, line, seq, at, tail, IN, H) + IN.channels + heads
            tl.store(gates, tl.exp(rate * step), is_head)
            tl.store(gates + H.heads, strength, is_head)
    else:
        lanes = tl.arange(0, H.key_tile)[None, :]
        firsts = (block * RUNS + tl.arange(0, RUNS)[:, None]) * H.key_dim
        columns = firsts + lanes
        real = (lanes < H.key_dim) & (columns < IN.channels)
        taps = load_taps(conv, columns, real, IN)
        await_inputs(PDL)
        for at in range(line[COMMITTED], end):
            mixed = silu(convolve(x, recent, line, taps, at, columns, real, IN))
            if H.is_delta:
                mixed *= tl.where(firsts < H.first_value, inverse_length(mixed), 1.0)
            tl.store(_prepared_row(prepared, line, seq, at, tail, IN, H) + columns, mixed, real)


@triton.jit
def _load_prepared(
    row: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
) -> tl.tuple:
    """A token's query, key, value, decay and strength."""
    shared, is_key = row + head // H.members * H.key_dim + keys, keys < H.key_dim
    q, k = tl.load(shared + H.first_query, is_key, 0.0), tl.load(shared + H.first_key, is_key, 0.0)
    v = tl.load(row + H.first_value + head * H.value_dim + values, values < H.value_dim, 0.0)
    return q, k, v, tl.load(row + IN.channels + head), tl.load(row + IN.channels + H.heads + head)


@triton.jit(do_not_specialize=["tail"])
def scan_prepared(
    y: tl.tensor,
    prepared: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    plan: tl.tensor,
    tail: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
    STRIP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`scan_tokens` after `prepare_tokens`, for many sequences.

    There, each strip convolves its keys again, and that takes longer than moving the states.
    """
    STRIPS: tl.constexpr = (H.value_dim + STRIP - 1) // STRIP
    program = tl.program_id(0)
    seq, head = program // (STRIPS * H.heads), program // STRIPS % H.heads
    line = load_line(plan, seq)
    if line[COUNT] == 0:
        exit_early(PDL)
        return

    keys, values = tl.arange(0, H.key_tile), program % STRIPS * STRIP + tl.arange(0, STRIP)
    real = (keys < H.key_dim)[:, None] & (values < H.value_dim)[None, :]
    state = tl.load(strip_of(states, line[SOURCE], head, keys, values, H), real, 0.0)
    skip = 0.0 if H.is_delta else tl.load(rates + 2 * H.heads + head)
    await_inputs(PDL)
    end = line[POSITION] + line[COUNT]
    row = _prepared_row(prepared, line, seq, line[COMMITTED], tail, IN, H)
    following = _load_prepared(row, head, keys, values, IN, H)
    state = tl.where(line[COMMITTED] > 0, state, 0.0)
    for at in range(line[COMMITTED], end):
        q, k, v, decay, strength = following
        row += tl.where(at + 1 < end, IN.channels + 2 * H.heads, 0)
        following = _load_prepared(row, head, keys, values, IN, H)
        if at == line[COMMIT]:
            tl.store(strip_of(states, line[TARGET], head, keys, values, H), state, real)
        state = _write(state * decay, k, v, strength, H)
        if at >= line[POSITION]:
            first = (token_at(line, at) * H.heads + head) * H.value_dim
            tl.store(y + first + values, _read(state, q, v, skip, H), values < H.value_dim)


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
