"""The ops of `ops/streams.py`."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import MINUS_INF, await_inputs, padded, prefetch


@triton.jit(do_not_specialize=["num_tokens"])
def project_streams(
    parts: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    num_tokens: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per ROWS of the matrix's COUNT, stream, and TOKENS tokens."""
    TILES: tl.constexpr = (COUNT + ROWS - 1) // ROWS
    program = tl.program_id(0)
    first, stream = program % TILES * ROWS, program // TILES % STREAMS
    tokens = (program // (TILES * STREAMS) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    rows, real = first + tl.arange(0, ROWS), tokens < num_tokens
    matrix += stream * WIDTH
    if PDL and WIDTH % 8 == 0:  # noqa: SIM102
        if program < TILES * STREAMS:
            ROW_BYTES: tl.constexpr = WIDTH * matrix.dtype.element_ty.primitive_bitwidth // 8
            for row in range(first, tl.minimum(first + ROWS, COUNT)):
                prefetch(matrix + row * (STREAMS * WIDTH), ROW_BYTES)
    await_inputs(PDL)
    weights = matrix + tl.minimum(rows, COUNT - 1)[:, None] * (STREAMS * WIDTH)
    total, squares = tl.zeros((TOKENS, ROWS), tl.float32), tl.zeros((TOKENS, BLOCK), tl.float32)
    for at in range(0, WIDTH, BLOCK):
        k = at + tl.arange(0, BLOCK)[None, :]
        values = tl.load(x + (tokens * STREAMS + stream) * WIDTH + k, real & (k < WIDTH), 0.0)
        w = tl.load(weights + k, k < WIDTH, 0.0)
        total = tl.dot(values, tl.trans(w), total, input_precision="ieee")
        squares += values.to(tl.float32) * values.to(tl.float32)
    own = parts + (tokens * STREAMS + stream) * (COUNT + 1)
    tl.store(own + rows[None, :], total, real & (rows[None, :] < COUNT))
    tl.store(own + COUNT, tl.sum(squares, 1, keep_dims=True) / WIDTH, real & (first == 0))


@triton.jit
def project_by_token(
    parts: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`project_streams` for a few tokens: a program per ROWS of the matrix, stream and token.

    All of its weights are in registers before the previous kernel has ended.
    """
    first, stream = tl.program_id(0) * ROWS, tl.program_id(1)
    rows, k = first + tl.arange(0, ROWS), tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    starts = (tl.minimum(rows, COUNT - 1)[:, None] * STREAMS + stream) * WIDTH
    w = tl.load(matrix + starts + k, k < WIDTH, 0.0)
    await_inputs(PDL)
    line = tl.program_id(2) * STREAMS + stream
    values = tl.load(x + line * WIDTH + k, k < WIDTH, 0.0).to(tl.float32)
    own = parts + line * (COUNT + 1)
    tl.store(own + rows, tl.sum(w.to(tl.float32) * values, 1), rows < COUNT)
    if first == 0:
        tl.store(own + COUNT, tl.sum(values * values) / WIDTH)


@triton.jit
def _mean_of_normed(
    lines: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Some columns of the parts that start at `lines`, with each stream's norm applied."""
    total = tl.zeros((lines.shape[0], columns.shape[1]), tl.float32)
    for stream in tl.static_range(STREAMS):
        own = lines + stream * (COUNT + 1)
        total += tl.load(own + columns, real, 0.0) * tl.rsqrt(tl.load(own + COUNT) + eps)
    return total / STREAMS


@triton.jit
def _read_parts(
    shares: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    real: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    RANK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where each token's parts start, and its gates in their low-rank form.

    The program for the first columns also stores the shares.
    """
    COUNT: tl.constexpr = RANK if shares is None else RANK + STREAMS
    lines = parts + tokens * (STREAMS * (COUNT + 1))
    if shares is not None:  # noqa: SIM102
        if tl.program_id(1) == 0:
            each = tl.arange(0, triton.next_power_of_2(STREAMS))[None, :]
            is_share = real & (each < STREAMS)
            logits = _mean_of_normed(lines, RANK + each, is_share, eps, STREAMS, COUNT)
            tl.store(shares + tokens * STREAMS + each, 2 * tl.sigmoid(logits), is_share)
    ranks = tl.arange(0, padded(RANK))[None, :]
    low = _mean_of_normed(lines, ranks, real & (ranks < RANK), eps, STREAMS, COUNT)
    return lines, low * tl.sigmoid(low)


@triton.jit(do_not_specialize=["num_tokens"])
def gate_streams(
    out: tl.tensor,
    shares: tl.tensor,
    x: tl.tensor,
    parts: tl.tensor,
    gain: tl.tensor,
    up: tl.tensor,
    num_tokens: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per TOKENS tokens and share of the columns. The gates never reach memory."""
    COUNT: tl.constexpr = RANK if shares is None else RANK + STREAMS
    first, ranks = tl.program_id(1) * BLOCK, tl.arange(0, padded(RANK))[None, :]
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    real, tokens = tokens < num_tokens, tl.minimum(tokens, num_tokens - 1).to(tl.int64)
    if PDL and RANK % 8 == 0 and WIDTH % BLOCK == 0:  # noqa: SIM102
        if tl.program_id(0) == 0:
            TILE_BYTES: tl.constexpr = BLOCK * RANK * up.dtype.element_ty.primitive_bitwidth // 8
            for stream in tl.static_range(STREAMS):
                prefetch(up + (stream * WIDTH + first) * RANK, TILE_BYTES)
    await_inputs(PDL)
    lines, low = _read_parts(shares, parts, tokens, real, eps, STREAMS, RANK)
    low = low.to(up.dtype.element_ty)
    for at in range(first, WIDTH, tl.num_programs(1) * BLOCK):
        k = at + tl.arange(0, BLOCK)
        is_column, mixed = k[None, :] < WIDTH, tl.zeros((TOKENS, BLOCK), tl.float32)
        for stream in range(STREAMS):
            own = stream * WIDTH + k
            w = tl.load(
                up + own[:, None] * RANK + ranks, (k[:, None] < WIDTH) & (ranks < RANK), 0.0
            )
            gates = tl.sigmoid(tl.dot(low, tl.trans(w), input_precision="ieee"))
            values = tl.load(x + tokens * (STREAMS * WIDTH) + own[None, :], is_column, 0.0)
            factors = tl.rsqrt(tl.load(lines + stream * (COUNT + 1) + COUNT) + eps)
            mixed += gates * values * factors * tl.load(gain + own[None, :], is_column, 0.0)
        tl.store(out + tokens * WIDTH + k[None, :], mixed / STREAMS, real & is_column)


@triton.jit
def gate_by_token(
    out: tl.tensor,
    shares: tl.tensor,
    x: tl.tensor,
    parts: tl.tensor,
    gain: tl.tensor,
    up: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`gate_streams` for a few tokens: a program per token and BLOCK columns of every stream.

    All of its weights are in registers before the previous kernel has ended.
    """
    COUNT: tl.constexpr = RANK if shares is None else RANK + STREAMS
    token, k = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    each = tl.arange(0, triton.next_power_of_2(STREAMS))[:, None]
    own, real = each * WIDTH + k, (each < STREAMS) & (k < WIDTH)
    ranks = tl.arange(0, padded(RANK))[None, None, :]
    w = tl.load(up + own[:, :, None] * RANK + ranks, real[:, :, None] & (ranks < RANK), 0.0)
    gains = tl.load(gain + own, real, 0.0)
    await_inputs(PDL)
    values = tl.load(x + token * (STREAMS * WIDTH) + own, real, 0.0)
    tokens = tl.full((1, 1), token, tl.int32)
    lines, low = _read_parts(shares, parts, tokens, True, eps, STREAMS, RANK)
    factors = tl.rsqrt(tl.load(lines + each * (COUNT + 1) + COUNT, each < STREAMS, 1.0) + eps)
    gates = tl.sigmoid(tl.sum(w.to(tl.float32) * low[None], 2))
    mixed = tl.sum(gates * values * factors * gains, 0, keep_dims=True)
    tl.store(out + token * WIDTH + k, mixed / STREAMS, k < WIDTH)


@triton.jit
def _logits(
    parts: tl.tensor,
    affine: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Some rows of one token's projection, under the norm of all streams together."""
    total, squares = tl.zeros(rows.shape, tl.float32), 0.0
    for stream in tl.static_range(STREAMS):
        total += tl.load(parts + stream * (COUNT + 1) + rows, real, 0.0)
        squares += tl.load(parts + stream * (COUNT + 1) + COUNT)
    total *= tl.rsqrt(squares / STREAMS + eps) * tl.load(affine + rows, real, 0.0)
    return total + tl.load(affine + COUNT + rows, real, 0.0)


@triton.jit
def weigh_streams(
    out: tl.tensor,
    shares: tl.tensor,
    x: tl.tensor,
    parts: tl.tensor,
    affine: tl.tensor,
    eps: tl.tensor,
    floor: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUNDS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token and BLOCK columns. With `shares`, one more works those out."""
    COUNT: tl.constexpr = STREAMS if shares is None else STREAMS * (STREAMS + 2)
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    each = tl.arange(0, triton.next_power_of_2(STREAMS))
    down, across = each[:, None], each[None, :]
    if parts is not None:
        parts += token * (STREAMS * (COUNT + 1))
    await_inputs(PDL)
    if first < WIDTH:
        k = first + tl.arange(0, BLOCK)[None, :]
        own = x + (token * STREAMS + down) * WIDTH + k
        values = tl.load(own, (down < STREAMS) & (k < WIDTH), 0.0).to(tl.float32)
        if parts is None:
            values /= STREAMS
        else:
            logits = _logits(parts, affine, down, down < STREAMS, eps, STREAMS, COUNT)
            values *= tl.sigmoid(logits) + floor
        tl.store(out + token * WIDTH + k, tl.sum(values, 0, keep_dims=True), k < WIDTH)
    elif shares is not None:
        target = shares + token * (COUNT - STREAMS)
        added = _logits(parts, affine, STREAMS + each, each < STREAMS, eps, STREAMS, COUNT)
        tl.store(target + each, 2 * tl.sigmoid(added), each < STREAMS)
        places, real = (1 + down) * STREAMS + across, (down < STREAMS) & (across < STREAMS)
        crossing = _logits(parts, affine, STREAMS + places, real, eps, STREAMS, COUNT)
        crossing = tl.where(across < STREAMS, crossing, MINUS_INF)
        crossing = tl.exp(crossing - tl.max(crossing, 1, keep_dims=True))
        crossing = tl.where(real, crossing / tl.sum(crossing, 1, keep_dims=True) + floor, 0.0)
        crossing /= tl.sum(crossing, 0, keep_dims=True) + floor
        for _ in range(ROUNDS - 1):
            crossing /= tl.sum(crossing, 1, keep_dims=True) + floor
            crossing /= tl.sum(crossing, 0, keep_dims=True) + floor
        tl.store(target + places, crossing, real)


@triton.jit
def add_to_streams(
    x: tl.tensor,
    y: tl.tensor,
    shares: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_SHARES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per token and BLOCK columns."""
    token, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x += token * (STREAMS * WIDTH) + k
    await_inputs(PDL)
    added = tl.load(y + token * WIDTH + k, k < WIDTH, 0.0).to(tl.float32)
    streams: tl.tuple = ()
    for stream in tl.static_range(STREAMS):
        streams += (tl.load(x + stream * WIDTH, k < WIDTH, 0.0).to(tl.float32),)
    for stream in tl.static_range(STREAMS):
        if shares is None:
            total = added + streams[stream]
        elif NUM_SHARES == STREAMS:
            total = added * tl.load(shares + token * NUM_SHARES + stream) + streams[stream]
        else:
            own = shares + token * NUM_SHARES + stream
            total = added * tl.load(own)
            for source in tl.static_range(STREAMS):
                total += streams[source] * tl.load(own + (1 + source) * STREAMS)
        tl.store(x + stream * WIDTH, total, k < WIDTH)
