"""The delta rule and Mamba-2 for long prefills, a chunk of tokens at a time on tensor cores.

With a chunk's queries Q, keys K and values V, and the state S before it:

    R = V - decays * (K S)    for the delta rule, and R = V for Mamba-2
    Y = decays * (Q S) + blends R
    S = total * S + writes' R

`decays` is what each token still sees of S. `blends` and `writes` do not depend on S, so they are
worked out for all chunks at once, and only `scan_chunks` takes one chunk after another.

A sequence's chunks cover its positions from COMMITTED on, and the first is the partial one. Its
uncommitted tokens then all lie in the last, where `total` and `writes` leave them out.
Scratch tensors have a row for each position. Loops over the lists let a grid have any size.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF, await_inputs, exit_early
from paceline.platforms.gpu.kernels.scan_tokens import (
    inverse_length,
    load_gates,
    load_log_decays,
    silu,
    strip_of,
)
from paceline.platforms.gpu.kernels.states import (
    COMMIT,
    COMMITTED,
    COUNT,
    LINE_WIDTH,
    POSITION,
    SOURCE,
    START,
    TARGET,
    convolve,
    load_inputs,
    load_line,
    load_taps,
    token_at,
)

CHUNK = tl.constexpr(64)
_LEVELS = tl.constexpr(6)  # its logarithm
# A line of `chunks` is: seq, first position, and the row of that position.
ITEM_WIDTH = tl.constexpr(3)
# `factors` is float32 [chunks, heads, FACTORS, CHUNK]: decays; total, repeated; and for Mamba-2,
# the weights that turn keys into writes.
FACTORS = tl.constexpr(3)
# A stronger decay leaves as little, and would cost its chunk's running sums their precision.
_LEAST_LOG_DECAY = tl.constexpr(-30.0)


@triton.jit(do_not_specialize=["limit", "tail"])
def list_chunks(
    plan: tl.tensor,
    chunks: tl.tensor,
    firsts: tl.tensor,
    sizes: tl.tensor,
    limit: tl.tensor,
    tail: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """A program per sequence lists its chunks, if it has more than `limit` tokens.

    `firsts` gets each such sequence's first chunk. One more program stores both lists' `sizes`.
    """
    seq, num_seqs = tl.program_id(0), tl.num_programs(0) - 1
    line = load_line(plan, tl.minimum(seq, num_seqs - 1))
    if (seq < num_seqs) & (line[COUNT] <= limit):
        exit_early(PDL)
        return

    lanes, rank, first = tl.arange(0, 256), 0, 0
    for at in range(0, seq, 256):
        lines, earlier = plan + (at + lanes) * LINE_WIDTH, at + lanes < seq
        counts = tl.load(lines + COUNT, earlier, 0)
        pending = tl.load(lines + POSITION, earlier, 0) - tl.load(lines + COMMITTED, earlier, 0)
        rank += tl.sum((counts > limit).to(tl.int32))
        first += tl.sum(tl.where(counts > limit, tl.cdiv(counts + pending, CHUNK), 0))
    await_inputs(PDL)
    if seq == num_seqs:
        tl.store(sizes, first)
        tl.store(sizes + 1, rank)
    else:
        tl.store(firsts + rank, first)
        end = line[POSITION] + line[COUNT]
        number = tl.cdiv(end - line[COMMITTED], CHUNK)
        for at in range(0, number, 256):
            items, real = chunks + (first + at + lanes) * ITEM_WIDTH, at + lanes < number
            positions = end - (number - at - lanes) * CHUNK
            tl.store(items, seq, real)
            tl.store(items + 1, positions, real)
            tl.store(items + 2, line[START] + rank * tail + positions - line[COMMITTED], real)


@triton.jit
def _load_chunk(
    plan: tl.tensor, chunks: tl.tensor, chunk: tl.tensor
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    item = chunks + chunk * ITEM_WIDTH
    return load_line(plan, tl.load(item)), tl.load(item + 1), tl.load(item + 2).to(tl.int64)


@triton.jit
def convolve_chunks(
    mixed: tl.tensor,
    x: tl.tensor,
    conv: tl.tensor,
    recent: tl.tensor,
    plan: tl.tensor,
    chunks: tl.tensor,
    sizes: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills `mixed` [rows, channels] with Q, K and V. A program takes `key_dim` channels."""
    start, lanes = tl.program_id(0) * H.key_dim, tl.arange(0, H.key_tile)[None, :]
    columns = start + lanes
    real_columns = (lanes < H.key_dim) & (columns < IN.channels)
    taps = load_taps(conv, columns, real_columns, IN)
    await_inputs(PDL)
    PARTS: tl.constexpr = CHUNK // ROWS
    for part in range(tl.program_id(1), tl.load(sizes) * PARTS, tl.num_programs(1)):
        chunk = part // PARTS
        line, first, row = _load_chunk(plan, chunks, chunk)
        within = (part - chunk * PARTS) * ROWS + tl.arange(0, ROWS)[:, None]
        positions = first + within
        real = real_columns & (positions >= line[COMMITTED])
        if first - IN.conv_width < line[POSITION]:
            values = convolve(x, recent, line, taps, positions, columns, real, IN)
        else:
            values = convolve(x, None, line, taps, positions, columns, real, IN)
        values = silu(values)
        if H.is_delta:  # noqa: SIM102
            if start < H.first_value:
                values *= inverse_length(values) * tl.where(start < H.first_key, H.key_dim**-0.5, 1)
        tl.store(mixed + (row + within) * IN.channels + columns, values, real)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of 1 + `lower`, a strictly lower triangle, by blocks that double in size.

    Each block is a part of the result, whose entries are small, so float16 serves. The terms of a
    power series would grow like binomial coefficients when keys repeat.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(tl.float16)
    for level in range(1, _LEVELS):
        links = tl.where(apart >> level == 1, lower, 0.0).to(tl.float16)
        inverse -= tl.dot(inverse, tl.dot(links, inverse).to(tl.float16)).to(tl.float16)
    return inverse


@triton.jit
def solve_chunks(
    blends: tl.tensor,
    writes: tl.tensor,
    factors: tl.tensor,
    mixed: tl.tensor,
    x: tl.tensor,
    rates: tl.tensor,
    recent: tl.tensor,
    plan: tl.tensor,
    chunks: tl.tensor,
    sizes: tl.tensor,
    min_step: tl.tensor,
    max_step: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills `blends` [rows, heads, CHUNK], `factors`, and `writes` [rows, heads, key_tile].

    In the delta rule, each token corrects what earlier ones wrote: a triangular system. Its inverse
    is multiplied in before anything is rounded to bfloat16. Rounded alone, its errors would add up
    over a run of similar keys, to a tenth of the result.
    """
    head = tl.program_id(0)
    rate, bias = tl.load(rates + head), tl.load(rates + H.heads + head)
    await_inputs(PDL)
    for chunk in tl.range(tl.program_id(1), tl.load(sizes), tl.num_programs(1), disable_licm=True):
        line, first, row = _load_chunk(plan, chunks, chunk)
        within, keys = tl.arange(0, CHUNK), tl.arange(0, H.key_tile)[None, :]
        positions, down, across = first + within, within[:, None], within[None, :]
        real = positions >= line[COMMITTED]
        shared = mixed + row * IN.channels + head // H.members * H.key_dim
        shared += down * IN.channels + keys
        q = tl.load(shared + H.first_query, real[:, None] & (keys < H.key_dim), 0.0)
        k = tl.load(shared + H.first_key, real[:, None] & (keys < H.key_dim), 0.0)
        step, strength = load_gates(
            x, recent, line, positions, real, head, bias, min_step, max_step, IN, H
        )
        logs = tl.cumsum(tl.where(real, tl.maximum(rate * step, _LEAST_LOG_DECAY), 0.0))
        last = tl.minimum(line[COMMIT] - first, CHUNK) - 1
        total = tl.sum(tl.where(within == last, logs, 0.0))
        # What token j wrote has the weight exp(logs[i] - origins[j]) at token i.
        origins = logs - tl.log(strength)
        lasting = tl.exp(tl.where(within <= last, total - origins, MINUS_INF))
        own = factors + (chunk * H.heads + head) * (FACTORS * CHUNK) + within
        tl.store(own, tl.exp(logs))
        tl.store(own + CHUNK, tl.exp(total))

        between = tl.exp(tl.where(down >= across, logs[:, None] - origins[None, :], MINUS_INF))
        blend = tl.dot(q, tl.trans(k)) * between
        entry = row * H.heads + head
        if H.is_delta:
            overlaps = tl.dot(k, tl.trans(k)) * between
            blend = blend.to(tl.float16)
            inverse = _invert(tl.where(down > across, overlaps, 0.0).to(tl.float16))
            blend = tl.dot(blend, inverse)
            write = tl.dot(tl.trans(inverse), (k * lasting[:, None]).to(tl.float16))
            target = writes + entry * H.key_tile + (down * (H.heads * H.key_tile) + keys)
            tl.store(target, write, real[:, None])
        else:
            tl.store(own + 2 * CHUNK, lasting)
        target = blends + entry * CHUNK + (down * (H.heads * CHUNK) + across)
        tl.store(target, blend, real[:, None])


@triton.jit
def solve_chunks_by_key(
    blends: tl.tensor,
    writes: tl.tensor,
    totals: tl.tensor,
    mixed: tl.tensor,
    x: tl.tensor,
    rates: tl.tensor,
    recent: tl.tensor,
    plan: tl.tensor,
    chunks: tl.tensor,
    sizes: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`solve_chunks` for a delta rule with a decay for each of a key's dimensions.

    `decays` go into Q and K in `mixed`, and `totals` is float32 [chunks, heads, key_tile].
    The decay between two tokens must be split between the operands of a product, and neither factor
    may overflow. So the chunk is halved again and again, and each pair splits it where they part.
    """
    KEYS: tl.constexpr = min(H.key_tile, 32)  # at a time, to fit in registers
    head = tl.program_id(0)
    await_inputs(PDL)
    for chunk in tl.range(tl.program_id(1), tl.load(sizes), tl.num_programs(1), disable_licm=True):
        line, first, row = _load_chunk(plan, chunks, chunk)
        within, entry = tl.arange(0, CHUNK), row * H.heads + head
        down, across, is_real = within[:, None], within[None, :], first + within >= line[COMMITTED]
        real, last = is_real[:, None], tl.minimum(line[COMMIT] - first, CHUNK) - 1
        raw = load_inputs(x, recent, line, first + within, IN.channels + head, is_real, IN)
        strength = tl.sigmoid(raw)
        own_writes = writes + entry * H.key_tile + down * (H.heads * H.key_tile)
        blend, overlaps = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        for start in tl.range(0, H.key_tile, KEYS, disable_licm=True):
            keys = start + tl.arange(0, KEYS)[None, :]
            logs = load_log_decays(x, recent, rates, line, first + down, real, head, keys, IN, H)
            logs = tl.cumsum(tl.where(real, tl.maximum(logs, _LEAST_LOG_DECAY), 0.0), 0)
            own = mixed + row * IN.channels + head * H.key_dim + (down * IN.channels + keys)
            stored = real & (keys < H.key_dim)
            q, k = (
                tl.load(own + H.first_query, stored, 0.0),
                tl.load(own + H.first_key, stored, 0.0),
            )
            tl.debug_barrier()  # every warp has read them
            tl.store(own + H.first_query, q * tl.exp(logs), stored)
            tl.store(own + H.first_key, k * tl.exp(logs), stored)
            total = tl.sum(tl.where(down == last, logs, 0.0), 0, keep_dims=True)
            tl.store(totals + (chunk * H.heads + head) * H.key_tile + keys, tl.exp(total))
            lasting = (
                k * tl.exp(tl.where(down <= last, total - logs, MINUS_INF)) * strength[:, None]
            )
            as_stored = lasting.to(tl.float16).to(writes.dtype.element_ty, bitcast=True)
            tl.store(own_writes + keys, as_stored, real)  # until the inverse is known

            blend += tl.where(down == across, tl.dot(q, tl.trans(k)), 0.0)
            for level in tl.range(_LEVELS, disable_licm=True):
                parting = ((down >> level | 1) << level) - 1  # the last token of the earlier half
                between = logs - tl.gather(logs, tl.broadcast_to(parting, logs.shape), 0)
                factor = tl.exp(-tl.abs(between))
                scaled, parted = (k * factor).to(tl.float16), (down ^ across) >> level == 1
                by_query = tl.dot((q * factor).to(tl.float16), tl.trans(scaled))
                blend += tl.where(parted, by_query, 0.0)
                overlaps += tl.where(parted, tl.dot(scaled, tl.trans(scaled)), 0.0)

        blend = tl.where(down >= across, blend * strength[None, :], 0.0).to(tl.float16)
        inverse = _invert(tl.where(down > across, overlaps * strength[None, :], 0.0).to(tl.float16))
        target = blends + entry * CHUNK + (down * (H.heads * CHUNK) + across)
        tl.store(target, tl.dot(blend, inverse), real)
        tl.debug_barrier()
        waiting = own_writes + tl.arange(0, H.key_tile)[None, :]
        decayed = tl.load(waiting, real, 0.0).to(tl.float16, bitcast=True)
        tl.store(waiting, tl.dot(tl.trans(inverse), decayed), real)


@triton.jit
def scan_chunks(
    y: tl.tensor,
    blends: tl.tensor,
    writes: tl.tensor,
    factors: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    plan: tl.tensor,
    chunks: tl.tensor,
    firsts: tl.tensor,
    sizes: tl.tensor,
    IN: tl.constexpr,
    H: tl.constexpr,
    STRIP: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a strip of a head's state, which stays in registers, in float32."""
    STRIPS: tl.constexpr = (H.value_dim + STRIP - 1) // STRIP
    NARROW: tl.constexpr = mixed.dtype.element_ty
    head, strip = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS
    skip = 0.0 if H.is_delta else tl.load(rates + 2 * H.heads + head)
    await_inputs(PDL)
    count = tl.load(sizes + 1)
    for rank in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        chunk = tl.load(firsts + rank)
        line, begin, row = _load_chunk(plan, chunks, chunk)
        within, keys = tl.arange(0, CHUNK), tl.arange(0, H.key_tile)
        values, down = strip * STRIP + tl.arange(0, STRIP), within[:, None]
        real_keys, real_values = keys < H.key_dim, (values < H.value_dim)[None, :]
        in_state = real_keys[:, None] & real_values
        source = strip_of(states, line[SOURCE], head, keys, values, H)
        state = tl.load(source, in_state & (line[COMMITTED] > 0), 0.0)
        shared = down * IN.channels + head // H.members * H.key_dim + keys[None, :]
        columns = head * H.value_dim + values[None, :]
        number = (line[POSITION] + line[COUNT] - begin) // CHUNK
        for index in tl.range(number, num_stages=STAGES):
            first, top = begin + index * CHUNK, row + index * CHUNK
            real = first + down >= line[COMMITTED]
            inputs, entry = mixed + top * IN.channels, top * H.heads + head
            q = tl.load(inputs + H.first_query + shared, real & real_keys[None, :], 0.0)
            k = tl.load(inputs + H.first_key + shared, real & real_keys[None, :], 0.0)
            v = tl.load(
                inputs + H.first_value + (down * IN.channels + columns), real & real_values, 0.0
            )
            blend = tl.load(
                blends + entry * CHUNK + (down * (H.heads * CHUNK) + within[None, :]), real, 0.0
            )
            if H.decays_by_key:  # see `solve_chunks_by_key`
                own = factors + ((chunk + index) * H.heads + head) * H.key_tile
                decays, total = 1.0, tl.load(own + keys)[:, None]
            else:
                own = factors + ((chunk + index) * H.heads + head) * (FACTORS * CHUNK)
                decays = tl.load(own + within)[:, None]
                total = tl.load(own + CHUNK + tl.arange(0, STRIP))[None, :]

            if tl.float16 == NARROW:  # whose range a state can outgrow
                scale = tl.maximum(tl.max(tl.abs(state)) * 2**-14, 1.0)
                narrow = (state * (1 / scale)).to(NARROW)
                decays *= scale
            else:
                narrow = state.to(NARROW)
            results = tl.dot(q, narrow) * decays
            if H.is_delta:
                offsets = down * (H.heads * H.key_tile) + keys[None, :]
                write = tl.load(writes + entry * H.key_tile + offsets, real, 0.0)
                v = (v - tl.dot(k, narrow) * decays).to(NARROW)
                state = tl.dot(tl.trans(write), v, state * total)
            else:
                weights = tl.load(own + 2 * CHUNK + within)[:, None]
                state = tl.dot(tl.trans(k), (v * weights).to(NARROW), state * total)
                results += skip * v
            results = tl.dot(blend, v, results)
            target = y + token_at(line, first) * (H.heads * H.value_dim)
            is_new = first + down >= line[POSITION]
            target += down * (H.heads * H.value_dim) + columns
            tl.store(target, results, is_new & real_values)
        tl.store(strip_of(states, line[TARGET], head, keys, values, H), state, in_state)
