"""`Schedule`: a table of `ScheduleColumn` lines on the device, written only when it changes."""

import numpy as np

from paceline.platforms.ops import Ops
from paceline.platforms.tensors import BatchShape, ScheduleColumn


def shape_of(counts: list[int]) -> BatchShape:
    """Of a step whose sequences have these numbers of tokens."""
    decodes = counts.count(1)
    return BatchShape(sum(counts), len(counts), len(counts) - decodes, lacks_decodes=not decodes)


class Schedule:
    def __init__(self, ops: Ops, num_lines: int) -> None:
        self._ops = ops
        self._num_lines = num_lines
        self.table = ops.zeros((num_lines, len(ScheduleColumn)), np.int32)
        self._written: tuple[list[int], list[int]] = [], []

    def set(self, rows: list[int], counts: list[int]) -> None:
        if (rows, counts) != self._written:
            self._write(rows, counts, max(len(rows), len(self._written[0])))

    def clear(self) -> None:
        """Make every line padding, whatever an interrupted `set` left."""
        self._write([], [], self._num_lines)

    def _write(self, rows: list[int], counts: list[int], num_lines: int) -> None:
        lines = np.zeros((num_lines, len(ScheduleColumn)), np.int32)
        used = lines[: len(rows)]
        used[:, ScheduleColumn.ROW] = rows
        used[:, ScheduleColumn.COUNT] = counts
        used[1:, ScheduleColumn.START] = used[:-1, ScheduleColumn.COUNT].cumsum()
        self._ops.write(self.table, np.arange(lines.size), lines.reshape(-1))
        self._written = rows, counts
