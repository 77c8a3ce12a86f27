"""The state plan, and the inputs that recurrent layers keep. `ops/recurrent.py` defines both.

No kernel writes a state block that another layer or sequence of the pass reads. So a kernel may use
`states` and `recent` before `await_inputs`, as it may use weights.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels import common
from paceline.state_plan import StateColumn

LINE_WIDTH = tl.constexpr(len(StateColumn))
START = tl.constexpr(StateColumn.START.value)
COUNT = tl.constexpr(StateColumn.COUNT.value)
POSITION = tl.constexpr(StateColumn.POSITION.value)
COMMITTED = tl.constexpr(StateColumn.COMMITTED.value)
COMMIT = tl.constexpr(StateColumn.COMMIT.value)
SOURCE = tl.constexpr(StateColumn.SOURCE.value)
TARGET = tl.constexpr(StateColumn.TARGET.value)


class Inputs(NamedTuple):
    """The layout of a layer's inputs, which kernels take as the constant IN."""

    x_width: int
    slots: int
    columns: int  # of `recent`. They are the last of `x`.
    channels: int  # the leading columns, which are convolved
    conv_width: int
    are_products: bool  # whether the last columns of `x` are first multiplied by its first


@triton.jit(do_not_specialize=["num_seqs", "tail"])
def plan_states(
    plan: tl.tensor,
    schedule: tl.tensor,
    computed: tl.tensor,
    blocks: tl.tensor,
    committed: tl.tensor,
    num_seqs: tl.tensor,
    tail: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    seqs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    listed, line = seqs < num_seqs, schedule + seqs * common.SCHEDULE_WIDTH
    count = tl.load(line + common.COUNT, listed, 0)
    real = count > 0
    row, start = tl.load(line + common.ROW, real, 0), tl.load(line + common.START, real, 0)
    source, target = tl.load(blocks + 2 * row, real, 0), tl.load(blocks + 2 * row + 1, real, 0)
    position = tl.load(computed + row, real, 0) - count
    old = tl.maximum(tl.load(committed + source, real, 0), tl.maximum(position - tail, 0))
    commit = position + tl.maximum(count - tail, 0)
    values = start, count, position, tl.minimum(old, position), commit, source, target
    tl.debug_barrier()  # every warp has read `blocks` and `committed`
    for column in tl.static_range(LINE_WIDTH):
        tl.store(plan + seqs * LINE_WIDTH + column, values[column], listed)
    tl.store(blocks + 2 * row, target, real)
    tl.store(committed + target, commit, real)


@triton.jit
def load_line(plan: tl.tensor, seq: tl.tensor) -> tl.tuple:
    line: tl.tuple = ()
    for column in tl.static_range(LINE_WIDTH):
        line += (tl.load(plan + seq * LINE_WIDTH + column),)
    return line


@triton.jit
def token_at(line: tl.tuple, positions: tl.tensor) -> tl.tensor:
    """Where in the step a position's token is, if the step has it."""
    return (line[START] - line[POSITION] + positions).to(tl.int64)


@triton.jit
def _recent_rows(
    recent: tl.tensor, block: tl.tensor, positions: tl.tensor, IN: tl.constexpr
) -> tl.tensor:
    return recent + block.to(tl.int64) * (IN.slots * IN.columns) + positions % IN.slots * IN.columns


@triton.jit
def load_inputs(
    x: tl.tensor,
    recent: tl.tensor,
    line: tl.tuple,
    positions: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    IN: tl.constexpr,
) -> tl.tensor:
    """In float32. Those before the step come from SOURCE, or are zeros if `recent` is None."""
    is_new = positions >= line[POSITION]
    first = x + token_at(line, positions) * IN.x_width + columns
    inputs = tl.load(first + (IN.x_width - IN.columns), real & is_new, 0.0).to(tl.float32)
    if IN.are_products:
        inputs *= tl.load(first, real & is_new, 0.0).to(tl.float32)
    if recent is not None:
        kept = _recent_rows(recent, line[SOURCE], positions, IN) + columns
        is_kept = (positions >= 0) & (positions < line[POSITION])
        inputs = tl.where(is_new, inputs, tl.load(kept, real & is_kept, 0.0))
    return inputs


@triton.jit
def load_taps(conv: tl.tensor, columns: tl.tensor, real: tl.tensor, IN: tl.constexpr) -> tl.tuple:
    """Followed by the bias."""
    WIDTH: tl.constexpr = IN.conv_width
    taps: tl.tuple = ()
    for tap in tl.static_range(WIDTH + 1):
        taps += (tl.load(conv + tap * IN.channels + columns, real, 0.0),)
    return taps


@triton.jit
def convolve(
    x: tl.tensor,
    recent: tl.tensor,
    line: tl.tuple,
    taps: tl.tuple,
    positions: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    IN: tl.constexpr,
) -> tl.tensor:
    WIDTH: tl.constexpr = IN.conv_width
    total = taps[WIDTH]
    for tap in tl.static_range(WIDTH):
        earlier = positions - (WIDTH - 1 - tap)
        total = tl.fma(taps[tap], load_inputs(x, recent, line, earlier, columns, real, IN), total)
    return total


@triton.jit
def keep_inputs(
    x: tl.tensor,
    recent: tl.tensor,
    line: tl.tuple,
    columns: tl.tensor,
    real: tl.tensor,
    IN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Write to TARGET what it lacks of the inputs that the next step may read. `columns` is a row.

    For a sequence with more than `tail` tokens, this overwrites inputs that the step reads, so it
    must come after every read of these columns. It never overwrites what it reads itself.
    """
    floor = tl.where(line[SOURCE] == line[TARGET], line[POSITION], 0)
    end = line[POSITION] + line[COUNT]
    for first in range(tl.maximum(line[COMMIT] - (IN.conv_width - 1), floor), end, ROWS):
        positions = first + tl.arange(0, ROWS)[:, None]
        wanted = real & (positions < end)
        inputs = load_inputs(x, recent, line, positions, columns, wanted, IN)
        tl.store(_recent_rows(recent, line[TARGET], positions, IN) + columns, inputs, wanted)
