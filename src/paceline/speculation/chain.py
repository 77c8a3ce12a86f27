"""What the proposers with a model share: a cache, and a token at a time after the first."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from paceline.platforms.schedule import Schedule
from paceline.platforms.tensors import AttentionSpec, FloatColumn, Tensor
from paceline.sampling.row import truncates
from paceline.speculation.proposer import Context, PendingDrafts, Proposer

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan


class ChainProposer(Proposer):
    """A draft is drawn with the noise that the target will use at its position.

    So the two agree nearly as often as their distributions allow, at any temperature.
    """

    def __init__(
        self, context: Context, specs: list[AttentionSpec], shares_noise: bool, lead: int
    ) -> None:
        """`lead` is how far a drawn token stands past the drafter's `computed`."""
        self._ops = ops = context.ops
        self._target, num_rows = context.tables, context.num_rows
        self._caches = context.caches
        self._specs = list(dict.fromkeys(specs))
        self._schedule = Schedule(ops, num_rows)  # a token for each sequence that is drafting
        computed = ops.zeros((num_rows,), np.int32)
        self._tables = replace(self._target, schedule=self._schedule.table, computed=computed)
        self._drawing = replace(self._tables, offsets=ops.upload(np.full(num_rows, lead, np.int32)))
        if not shares_noise:  # every temperature is 0
            floats = ops.zeros((num_rows, len(FloatColumn)), np.float32)
            self._drawing = replace(self._drawing, floats=floats)
        self._row_truncates = [False] * num_rows

    def begin_step(self, plan: "StepPlan") -> None:
        for new in plan.new_rows:
            self._row_truncates[new.row] = truncates(new.sampling)

    def clear(self) -> None:
        self._schedule.clear()

    @abstractmethod
    def _next_logits(self, num_seqs: int) -> Tensor:
        """Run the last drafts of the leading sequences."""

    def _line_up(self, plan: "StepPlan") -> list[int]:
        """Schedule the sequences that draft, longest draft first, and return their indices."""
        seqs = [seq for seq, count in enumerate(plan.proposals) if count]
        seqs.sort(key=plan.proposals.__getitem__, reverse=True)
        if seqs:
            self._schedule.set([plan.rows[seq] for seq in seqs], [1] * len(seqs))
        return seqs

    def _places(
        self, plan: "StepPlan", seqs: list[int], last_tokens: Callable[[], Tensor]
    ) -> Tensor:
        """For each of `seqs`, the index in the step of its last accepted token."""
        if seqs == list(range(len(plan.rows))):
            return last_tokens()
        return self._ops.take(last_tokens(), self._ops.upload(np.array(seqs, np.int32)))

    def _draft(self, plan: "StepPlan", seqs: list[int], logits: Tensor) -> PendingDrafts:
        """From the logits of the first drafts."""
        ops, rows = self._ops, [plan.rows[seq] for seq in seqs]
        is_truncated = any(self._row_truncates[row] for row in rows)
        drawn = []
        for depth in range(plan.proposals[seqs[0]]):
            if depth:
                while plan.proposals[seqs[len(rows) - 1]] <= depth:
                    rows = rows[:-1]
                self._schedule.set(rows, [1] * len(rows))
                logits = self._next_logits(len(rows))
            if is_truncated:
                logits = ops.truncate(logits, self._drawing)
            drawn.append(ops.draw(logits, self._drawing))
        fetch = ops.fetch(*drawn)

        def read() -> dict[int, list[int]]:
            columns = [column.clip(min=0).tolist() for column in fetch()]  # as they were stored
            return {
                seq: [column[line] for column in columns[: plan.proposals[seq]]]
                for line, seq in enumerate(seqs)
            }

        return read
