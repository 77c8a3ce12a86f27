"""The ops of speculative decoding, as calls to csrc/speculation.c."""

import numpy as np

from paceline.ops import match_suffix
from paceline.platforms.cpu.device import Device
from paceline.platforms.cpu.layouts import address_of, row_tables_fields, table_fields
from paceline.platforms.cpu.memory import Array
from paceline.platforms.speculation_ops import SpeculationOps
from paceline.platforms.tensors import BatchShape, RowTables


class CpuSpeculationOps(SpeculationOps):
    _device: Device

    def following_tokens(self, tables: RowTables, shape: BatchShape) -> Array:
        out = self._device.empty(shape.num_tokens, dtype=np.int32)
        sizes = shape.num_tokens, shape.num_seqs
        self._device.launch("following_tokens", 1, out.address, *row_tables_fields(tables), *sizes)
        return out

    def copy_columns(self, buffer: Array, x: Array, start: int = 0) -> None:
        assert x.shape[0] <= buffer.shape[0]
        args = *table_fields(buffer), *table_fields(x), start
        self._device.launch("copy_columns", x.shape[0], *args)

    def spread_logits(self, logits: Array, sources: Array) -> Array:
        out = self._device.empty(logits.shape[0], sources.shape[0])
        args = *table_fields(out), *table_fields(logits), sources.address
        self._device.launch("spread_logits", logits.shape[0], *args)
        return out

    def seek(self, tables: RowTables, computed: Array, num_seqs: int) -> None:
        args = *row_tables_fields(tables), computed.address, address_of(tables.offsets)
        self._device.launch("seek", num_seqs, *args)

    def accept_drafts(
        self, drawn: Array, drafted: Array, tables: RowTables, num_seqs: int
    ) -> Array:
        out = self._device.empty(num_seqs, dtype=np.int32)
        args = out.address, drawn.address, drafted.address, *row_tables_fields(tables)
        self._device.launch("accept_drafts", num_seqs, *args)
        return out

    def look_up(
        self, tables: RowTables, num_seqs: int, shortest: int, longest: int, length: int
    ) -> Array:
        out = self._device.empty(num_seqs, 1 + length, dtype=np.int32)
        args = *table_fields(out), *row_tables_fields(tables), shortest, longest
        self._device.launch("look_up", num_seqs, *args)
        return out


@match_suffix.on(CpuSpeculationOps)
def _(ops: CpuSpeculationOps, out: Array, *tables: Array, num_seqs: int, depth: int) -> Array:
    *columns, tokens, excerpts = tables
    args = *(one.address for one in columns), *table_fields(tokens), *table_fields(excerpts)
    ops._device.launch("match_suffix", num_seqs, *table_fields(out), *args, depth)
    return out
