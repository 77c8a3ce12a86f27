"""Guesses whether a step's sequences share enough of a prefix for attention to read it once."""

from collections import defaultdict

from paceline.platforms.tensors import SHORTEST_SHARED_PREFIX
from paceline.worker.protocol import StepPlan

# Reading once takes two more kernels in each layer, which must spare this many positions to pay.
_LEAST_SPARED = 32_768


class SharedPrefixes:
    """The device finds what is really shared, so a wrong guess costs only time."""

    def __init__(self, block_size: int) -> None:
        self._index = SHORTEST_SHARED_PREFIX // block_size - 1
        self._blocks: dict[int, int] = {}  # by row: its block at that index, in table 0
        self._hits: dict[int, int] = {}  # by row: the tokens that it found in the prefix cache
        self._asked: tuple[list[int], list[int]] | None = None
        self._answer = False

    def are_worth_finding(self, plan: StepPlan) -> bool:
        """Every plan must pass through here."""
        for new in plan.new_rows:
            self._blocks.pop(new.row, None)
            self._hits[new.row], self._asked = new.num_computed, None
        for run in plan.new_blocks:
            if run.table == 0 and 0 <= self._index - run.index < len(run.blocks):
                self._blocks[run.row], self._asked = run.blocks[self._index - run.index], None
        if (plan.rows, plan.counts) != self._asked:
            self._answer = self._spared(plan) >= _LEAST_SPARED
            self._asked = plan.rows, plan.counts
        return self._answer

    def _spared(self, plan: StepPlan) -> int:
        """At most. Of the sequences with one prefix, one has to read it."""
        hits = defaultdict(list)
        for row, count in zip(plan.rows, plan.counts, strict=True):
            if count == 1 and row in self._blocks:
                hits[self._blocks[row]].append(self._hits.get(row, 0))
        return sum(sum(group) - min(group) for group in hits.values())
