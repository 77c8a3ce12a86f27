"""The halves of RMS norms whose columns are spread over ranks: see `SplitNorm`.

Each has a program per token and run. The runs are FIRST and SECOND columns, in rows of WIDTH.
With a single run, the second's arguments repeat the first's, and no program reads them.
"""

import triton
import triton.language as tl

from paceline.platforms.gpu.kernels.common import await_inputs


@triton.jit
def mean_squares(
    x: tl.tensor,
    means: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    FIRST_DIVISOR: tl.constexpr,
    SECOND_DIVISOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    k = tl.arange(0, triton.next_power_of_2(max(FIRST, SECOND)))
    inside = k < tl.where(run == 0, FIRST, SECOND)
    await_inputs(PDL)
    v = tl.load(x + token * WIDTH + run * FIRST + k, inside, 0.0).to(tl.float32)
    divisor = tl.where(run == 0, FIRST_DIVISOR, SECOND_DIVISOR)
    tl.store(means + token * tl.num_programs(1) + run, tl.sum(v * v) / divisor)


@triton.jit
def normalize_by(
    x: tl.tensor,
    means: tl.tensor,
    first_gains: tl.tensor,
    second_gains: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    k = tl.arange(0, triton.next_power_of_2(max(FIRST, SECOND)))
    in_first, in_second = (run == 0) & (k < FIRST), (run == 1) & (k < SECOND)
    gain = tl.load(first_gains + k, in_first, 0.0).to(tl.float32)
    gain += tl.load(second_gains + k, in_second, 0.0).to(tl.float32)
    addresses, inside = x + token * WIDTH + run * FIRST + k, in_first | in_second
    await_inputs(PDL)
    scale = tl.rsqrt(tl.load(means + token * tl.num_programs(1) + run) + eps)
    tl.store(addresses, tl.load(addresses, inside).to(tl.float32) * scale * gain, inside)
