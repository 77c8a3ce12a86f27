"""Checks drafts by drawing the target's token at each of their positions, as a plain run would.

A step has a line of logits for each sequence, followed by one for each of its drafts.
"""

from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from paceline.config.drafter import MAX_STEP_DRAFTS
from paceline.platforms.ops import Fetch, Ops
from paceline.platforms.schedule import Schedule, shape_of
from paceline.platforms.tensors import Tensor
from paceline.sampling.sampler import Verification
from paceline.speculation.proposer import Context

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan


class _Lines:
    """How a step's lines are laid out. A steady step has the same ones as the last."""

    def __init__(self, ops: Ops, rows: list[int], counts: list[int], drafts: list[int]) -> None:
        self._ops = ops
        self.key = rows, counts, drafts
        self.sizes = [1 + count for count in drafts]
        self.ends = list(accumulate(self.sizes))
        self.rows: list[int] = np.repeat(rows, self.sizes).tolist()
        self.are_all_tokens = self.sizes == counts
        self._offsets = np.arange(1, 1 + len(self.rows)) - np.repeat(self.ends, self.sizes)
        self._tokens = np.repeat(np.cumsum(counts) - 1, self.sizes) + self._offsets

    @cached_property
    def offsets(self) -> Tensor:
        return self._ops.upload(self._offsets.astype(np.int32))

    @cached_property
    def tokens(self) -> Tensor:
        """The index in the step of the token that each line follows."""
        return self._ops.upload(self._tokens.astype(np.int32))


class Verifier:
    def __init__(self, context: Context) -> None:
        self._ops, self._tables = context.ops, context.tables
        self._by_line = Schedule(self._ops, context.num_rows + MAX_STEP_DRAFTS)
        self._by_sequence = Schedule(self._ops, context.num_rows)
        self._spans = replace(self._tables, schedule=self._by_sequence.table)
        self._layout: _Lines | None = None
        self._last_lines: Tensor = None  # of the latest verification

    def states_to_draw(self, plan: "StepPlan", states: Tensor) -> Tensor:
        """Each line's hidden state, from every token's."""
        lines = self._lines(plan)
        if lines.are_all_tokens:
            return self._ops.first_rows(states, len(lines.rows))
        return self._ops.take(states, lines.tokens)

    def prepare(self, plan: "StepPlan", drafts: list[list[int]]) -> Verification:
        """To be called before the draw, which overwrites the drafts in the token table."""
        ops, lines, spans = self._ops, self._lines(plan), self._spans
        self._by_line.set(lines.rows, [1] * len(lines.rows))
        self._by_sequence.set(plan.rows, lines.sizes)
        drafted = ops.following_tokens(spans, shape_of(lines.sizes))

        def accept(drawn: Tensor) -> Fetch:
            self._last_lines = ops.accept_drafts(drawn, drafted, spans, len(plan.rows))
            return ops.fetch(self._last_lines)

        tables = replace(self._tables, schedule=self._by_line.table, offsets=lines.offsets)
        return Verification(tables, [0, *lines.ends[:-1]], drafts, accept)

    def last_tokens(self, plan: "StepPlan") -> Tensor:
        """The index in the step of each sequence's last accepted token. Call it after sampling."""
        lines, lasts = self._lines(plan), self._last_lines
        if not any(plan.drafts):
            return lines.tokens
        return lasts if lines.are_all_tokens else self._ops.take(lines.tokens, lasts)

    def clear(self) -> None:
        self._layout = None
        self._by_line.clear()
        self._by_sequence.clear()

    def _lines(self, plan: "StepPlan") -> _Lines:
        key = plan.rows, plan.counts, plan.drafts
        if self._layout is None or self._layout.key != key:
            self._layout = _Lines(self._ops, *key)
        return self._layout
