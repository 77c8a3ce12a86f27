"""Python's side of the structs that kernels share. Fields are in C's order."""

from enum import IntEnum
from typing import NamedTuple

from paceline.platforms.cpu.kernels import double_bits
from paceline.platforms.cpu.memory import Array
from paceline.platforms.tensors import Norm, RowTables

NULL = 0


class Format(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT16 = 3  # scaled; for the cache

    @property
    def element_size(self) -> int:
        return 4 if self is Format.FLOAT32 else 2


class Matrix(NamedTuple):
    """See csrc/kernels/matrix.h."""

    address: int
    format: Format
    inputs: int
    outputs: int
    gated: bool


class PackedWeight(NamedTuple):
    matrix: Matrix
    panels: int
    bias_address: int  # or NULL


class Cache(NamedTuple):
    """See csrc/kernels/cache.h."""

    address: int
    format: Format
    block_size: int
    kv_heads: int
    head_dim: int


def norm_fields(norm: Norm | None) -> tuple[int, int]:
    return (NULL, 0) if norm is None else (norm.weight.address, double_bits(norm.eps))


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
