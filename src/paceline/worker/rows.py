"""Keeps the device's row tables in step with the scheduler's plans."""

import struct
from collections.abc import Sequence

import numpy as np

from paceline.platforms.ops import Ops, Runs
from paceline.platforms.schedule import Schedule
from paceline.platforms.tensors import FloatColumn, IntColumn, RowTables, Tensor
from paceline.worker.prefixes import SharedPrefixes
from paceline.worker.protocol import NewBlocks, NewRow, StateMove, StepPlan


class RowWriter:
    def __init__(
        self,
        ops: Ops,
        num_rows: int,
        max_model_len: int,
        block_size: int,
        table_windows: tuple[int | None, ...] = (None,),
    ) -> None:
        self._ops = ops
        self._token_width = max_model_len + 1
        self._block_width = -(-max_model_len // block_size)
        if len(table_windows) > 1:  # so that each table starts at a multiple of 16 bytes
            self._block_width += -self._block_width % 4
        self._schedule = Schedule(ops, num_rows)
        self.tables = RowTables(
            schedule=self._schedule.table,
            tokens=ops.zeros((num_rows, self._token_width), np.int32),
            blocks=ops.zeros((len(table_windows) * num_rows, self._block_width), np.int32),
            computed=ops.zeros((num_rows,), np.int32),
            ints=ops.zeros((num_rows, len(IntColumn)), np.int32),
            floats=ops.zeros((num_rows, len(FloatColumn)), np.float32),
            block_size=block_size,
            table_windows=table_windows,
        )
        self.num_rows = num_rows
        self._floats: dict[int, list[float]] = {}  # by row, as the device has them
        reads_once = ops.reads_prefixes_once and table_windows[0] is None
        self._prefixes = SharedPrefixes(block_size) if reads_once else None
        self.shares_prefixes = False  # in the last plan; see `BatchShape`

    def apply(self, plan: StepPlan) -> None:
        """A steady step, with the same rows as the last and no new block, writes nothing."""
        writes = self._for_new_rows(plan.new_rows) if plan.new_rows else []
        if plan.new_blocks:
            writes.append(self._for_blocks(plan.new_blocks))
        if writes:
            self._ops.write_runs(writes)
        self._schedule.set(plan.rows, plan.counts)
        if self._prefixes is not None:
            self.shares_prefixes = self._prefixes.are_worth_finding(plan)

    def write_moves(self, table: Tensor, moves: list[StateMove]) -> None:
        """`table` is `StateMemory.blocks`."""
        lines = [(move.source, move.target) for move in moves]
        self._ops.write_runs([_leading(table, 2, [move.row for move in moves], lines)])

    def clear(self) -> None:
        """Make every line of the schedule padding."""
        self._schedule.clear()
        self._floats.clear()  # a write may have been interrupted, or only traced

    def _for_blocks(self, runs: list[NewBlocks]) -> Runs:
        width = self._block_width
        starts = [(run.table * self.num_rows + run.row) * width + run.index for run in runs]
        return _runs(self.tables.blocks, starts, [run.blocks for run in runs], "i")

    def _for_new_rows(self, new_rows: list[NewRow]) -> list[Runs]:
        tables, rows = self.tables, [new.row for new in new_rows]
        writes = [
            _leading(tables.tokens, self._token_width, rows, [new.token_ids for new in new_rows]),
            _leading(tables.computed, 1, rows, [[new.num_computed] for new in new_rows]),
            _leading(tables.ints, len(IntColumn), rows, [_ints(new) for new in new_rows]),
        ]
        # Most requests have the settings of their row's last one, and each write delays the step.
        lines = ((new.row, _floats(new)) for new in new_rows)
        if floats := {row: line for row, line in lines if line != self._floats.get(row)}:
            changed = [*floats], [*floats.values()]
            writes.append(_leading(tables.floats, len(FloatColumn), *changed, "f"))
            self._floats |= floats
        return writes


def _leading(
    table: Tensor, width: int, rows: list[int], lines: Sequence[Sequence[float]], kind: str = "i"
) -> Runs:
    """What sets the leading elements of each row."""
    return _runs(table, [row * width for row in rows], lines, kind)


def _runs(table: Tensor, starts: list[int], lines: Sequence[Sequence[float]], kind: str) -> Runs:
    """`kind` is "i" for int32, or "f" for float32."""
    # For a long prompt, struct is about three times as fast as NumPy.
    data = bytearray().join([struct.pack(f"{len(line)}{kind}", *line) for line in lines])
    return Runs(table, starts, [*map(len, lines)], np.frombuffer(data, kind))


def _ints(new: NewRow) -> list[int]:
    """In the order of `IntColumn`."""
    seed_halves = struct.unpack("<2i", struct.pack("<Q", new.sampling.seed))
    return [new.prompt_len, len(new.token_ids), new.sampling.top_k, *seed_halves]


def _floats(new: NewRow) -> list[float]:
    """In the order of `FloatColumn`."""
    spec = new.sampling
    penalties = spec.presence_penalty, spec.frequency_penalty, spec.repetition_penalty
    return [spec.temperature, spec.top_p, spec.min_p, *penalties]
