"""What many kernels use: table columns as constants, dependent launch, and scalar functions."""

import triton
import triton.language as tl

from paceline.platforms.tensors import FloatColumn, IntColumn, ScheduleColumn

SCHEDULE_WIDTH = tl.constexpr(len(ScheduleColumn))
ROW = tl.constexpr(ScheduleColumn.ROW.value)
START = tl.constexpr(ScheduleColumn.START.value)
COUNT = tl.constexpr(ScheduleColumn.COUNT.value)

INTS_WIDTH = tl.constexpr(len(IntColumn))
PROMPT_LEN = tl.constexpr(IntColumn.PROMPT_LEN.value)
KNOWN_LEN = tl.constexpr(IntColumn.KNOWN_LEN.value)
TOP_K = tl.constexpr(IntColumn.TOP_K.value)
SEED_LOW = tl.constexpr(IntColumn.SEED_LOW.value)
SEED_HIGH = tl.constexpr(IntColumn.SEED_HIGH.value)

FLOATS_WIDTH = tl.constexpr(len(FloatColumn))
TEMPERATURE = tl.constexpr(FloatColumn.TEMPERATURE.value)
TOP_P = tl.constexpr(FloatColumn.TOP_P.value)
MIN_P = tl.constexpr(FloatColumn.MIN_P.value)
PRESENCE_PENALTY = tl.constexpr(FloatColumn.PRESENCE_PENALTY.value)
FREQUENCY_PENALTY = tl.constexpr(FloatColumn.FREQUENCY_PENALTY.value)
REPETITION_PENALTY = tl.constexpr(FloatColumn.REPETITION_PENALTY.value)

MINUS_INF = tl.constexpr(float("-inf"))


@triton.constexpr_function
def padded(size: int) -> int:
    """A power of two, and at least 16: the sizes that the operands of `tl.dot` may have."""
    return max(1 << (size - 1).bit_length(), 16)


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Let the next kernel start, then wait for the previous one to finish.

    With programmatic dependent launch, several kernels are resident at once. Before this call
    a program may only prefetch, and read weights and the step's plan. At least one program must
    make the call, or the kernel could end before its predecessor and break the chain.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def await_previous(PDL: tl.constexpr) -> None:
    if PDL:
        tl.extra.cuda.gdc_wait()


@triton.jit
def await_shared_inputs(PDL: tl.constexpr) -> None:
    """As `await_inputs`, but the next kernel starts only after the wait. See `join_previous`."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def join_previous(PDL: tl.constexpr) -> None:
    """In place of `await_inputs`, to run beside a kernel that calls `await_shared_inputs`.

    All that came before that kernel is complete, and the fence drops older lines from L1. A program
    must call `await_previous` before it reads that kernel's results or overwrites its inputs.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        fence: tl.constexpr = "fence.acq_rel.gpu; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(fence, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def exit_early(PDL: tl.constexpr) -> None:
    """Call it before a program with no work returns.

    The first program still waits for the previous kernel, so that this one cannot end before it.
    The others leave at once, and free their processors for the next kernel.
    """
    if tl.program_id(0) == 0:
        await_inputs(PDL)


@triton.jit
def prefetch(address: tl.tensor, num_bytes: tl.tensor) -> None:
    """Have one thread start copying a range into L2. Both arguments are multiples of 16."""
    tl.inline_asm_elementwise(
        """{
            .reg .pred first;
            mov.u32 $0, %tid.x;
            setp.eq.u32 first, $0, 0;
            @first cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=&r,l,r",
        [address.to(tl.int64), tl.cast(num_bytes, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(addresses: tl.tensor) -> None:
    """Start bringing the 128 bytes around each address into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
        "=r,l",
        [addresses.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def position_of(
    computed: tl.tensor, offsets: tl.tensor, row: tl.tensor, seq: tl.tensor
) -> tl.tensor:
    """Where line `seq` of the schedule draws. `offsets` may be None."""
    position = tl.load(computed + row)
    if offsets is not None:
        position += tl.load(offsets + seq)
    return position


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap)"""
    return cap * (2 * tl.sigmoid(x * (2 / cap)) - 1)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + small, which would spoil a small result."""
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    ratio = tl.log(1 + small) / tl.maximum(rounded, 1e-30)
    return tl.maximum(x, 0.0) + tl.where(rounded == 0, small, small * ratio)


@triton.jit
def ordered_bits(bits: tl.tensor) -> tl.tensor:
    """Maps float32 bit patterns to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
