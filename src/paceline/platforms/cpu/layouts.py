"""Python's side of the structs that kernels share. Fields are in C's order."""

from enum import IntEnum
from typing import NamedTuple, cast

from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.memory import Array
from paceline.platforms.ggml import GGML_GROUPS
from paceline.platforms.mixture import Routing
from paceline.platforms.tensors import ClampedGate, Norm, RowTables
from paceline.platforms.weights import Kind

NULL = 0

# The sizes of structs in csrc/tables.h.
SPAN_WORDS = 5
CHOICE_WORDS = 3
ROW_RUN_WORDS = 3


class Format(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT16 = 3  # scaled; for the cache
    FLOAT8 = 4
    EXPONENT = 5  # for scales
    INT8 = 6
    INT4 = 7
    FLOAT4 = 8
    BFLOAT16_TWINS = 9  # multiplied by activations in bfloat16
    INT16_TWINS = 10  # see csrc/kernels/shorts.h
    Q4_1 = 11  # from here on, see csrc/kernels/ggml.h
    Q5_0 = 12
    Q5_1 = 13
    IQ4_NL = 14
    Q4_K = 15
    Q5_K = 16
    Q6_K = 17
    IQ4_XS = 18

    @property
    def is_ggml(self) -> bool:
        return self >= Format.Q4_1

    @property
    def bits(self) -> int:
        return (32, 16, 16, 16, 8, 8, 8, 4, 4, 16, 16)[self]

    @property
    def takes_blocks(self) -> bool:
        """Whether it multiplies activations that are rounded to integers."""
        return self.is_ggml or self in (Format.INT8, Format.INT4, Format.FLOAT4)


class Function(IntEnum):
    IDENTITY = 0
    SILU = 1
    GELU_TANH = 2
    GELU = 3
    RELU2 = 4
    CLAMPED_GATE = 5


class Matrix(NamedTuple):
    """See csrc/kernels/matrix.h."""

    address: int
    format: Format
    inputs: int
    outputs: int
    gated: bool
    group_size: int
    scale_format: Format = Format.FLOAT32
    has_zeros: bool = False

    @property
    def row_bytes(self) -> int:
        if self.format.is_ggml:  # in a panel, IQ4_XS has whole bytes for its sub-scales
            stored = GGML_GROUPS[cast(Kind, self.format.name)].bytes
            return self.inputs // self.group_size * (stored + 2 * (self.format is Format.IQ4_XS))
        if self.format is Format.INT16_TWINS:  # the last group is padded
            return -(-self.inputs // self.group_size) * (4 + 2 * self.group_size)
        header_bits = self.scale_format.bits + 16 * self.has_zeros if self.format.bits < 16 else 0
        bits = self.inputs * self.format.bits + self.inputs // self.group_size * header_bits
        return bits // 8 + 4 * (self.format is Format.FLOAT4)  # which has a global scale


class PackedWeight(NamedTuple):
    matrix: Matrix
    panels: int
    bias_address: int  # or NULL
    function: Function
    clamps: ClampedGate | None = None  # for CLAMPED_GATE


class PackedExperts(NamedTuple):
    router: PackedWeight
    ups: PackedWeight  # the first of a stack, as is the next
    downs: PackedWeight
    routing: Routing
    selection_bias: Array | None
    factors: Array | None


class Cache(NamedTuple):
    """See csrc/kernels/cache.h."""

    address: int
    format: Format
    block_size: int
    kv_heads: int
    head_dim: int
    block_bytes: int


def address_of(array: Array | None) -> int:
    return NULL if array is None else array.address


def norm_fields(norm: Norm | None) -> tuple[int, int, int]:
    if norm is None:
        return NULL, NULL, 0
    return norm.weight.address, address_of(norm.bias), double_bits(norm.eps)


def table_fields(table: Array) -> tuple[int, int]:
    """For `Table` and `Logits`."""
    return table.address, table.shape[1]


def workspace_fields(workspace: Array) -> tuple[int, int]:
    return workspace.address, 4 * workspace.shape[1]


def row_tables_fields(tables: RowTables) -> tuple[int, ...]:
    return (
        tables.schedule.address,
        *table_fields(tables.tokens),
        *table_fields(tables.blocks),
        tables.computed.address,
        tables.ints.address,
        tables.floats.address,
    )
