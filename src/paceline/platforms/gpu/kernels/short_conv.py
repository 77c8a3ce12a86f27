"""The op `short_conv`. Only a sequence's first few tokens look back beyond the step."""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs, exit_early
from paceline.platforms.gpu.kernels.states import (
    COUNT,
    POSITION,
    convolve,
    keep_inputs,
    load_line,
    load_taps,
    token_at,
)


@triton.jit
def _store_results(
    out: tl.tensor,
    x: tl.tensor,
    recent: tl.tensor,
    line: tl.tuple,
    taps: tl.tuple,
    positions: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    IN: tl.constexpr,
) -> None:
    tokens = token_at(line, positions)
    gate = tl.load(x + tokens * IN.x_width + IN.channels + columns, real, 0.0).to(tl.float32)
    mixed = convolve(x, recent, line, taps, positions, columns, real, IN)
    tl.store(out + tokens * IN.channels + columns, gate * mixed, real)


@triton.jit(do_not_specialize=["num_tokens"])
def convolve_step(
    out: tl.tensor,
    x: tl.tensor,
    conv: tl.tensor,
    num_tokens: tl.tensor,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """As if the whole step were one sequence. `convolve_starts` then redoes each one's start."""
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    taps = load_taps(conv, columns, columns < IN.channels, IN)
    await_inputs(PDL)
    zero = num_tokens * 0
    real = (tokens < num_tokens) & (columns < IN.channels)
    _store_results(out, x, None, (zero, num_tokens, zero), taps, tokens, columns, real, IN)


@triton.jit(do_not_specialize=["limit"])
def convolve_starts(
    out: tl.tensor,
    x: tl.tensor,
    conv: tl.tensor,
    recent: tl.tensor,
    plan: tl.tensor,
    limit: tl.tensor,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program per sequence and BLOCK columns, for up to `limit` tokens. It writes `recent`."""
    line = load_line(plan, tl.program_id(0))
    if line[COUNT] == 0:
        exit_early(PDL)
        return

    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    real, end = columns < IN.channels, line[POSITION] + tl.minimum(line[COUNT], limit)
    taps = load_taps(conv, columns, real, IN)
    await_inputs(PDL)
    for first in range(line[POSITION], end, ROWS):
        positions = first + tl.arange(0, ROWS)[:, None]
        _store_results(out, x, recent, line, taps, positions, columns, real & (positions < end), IN)
    tl.debug_barrier()  # every warp has read these columns of `recent`, and no other program does
    keep_inputs(x, recent, line, columns, real, IN, ROWS)
