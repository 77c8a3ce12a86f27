"""Suffix drafts: copied from the best match in the sequence, or in an earlier reply.

`engine/excerpts.py` keeps the earlier replies, and sends each row the part that it may need.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from paceline.config.drafter import EXCERPT_TOKENS
from paceline.ops import match_suffix
from paceline.platforms.tensors import Tensor
from paceline.speculation.proposer import Context, PendingDrafts, Proposer

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan

_WIDTH = 1 + EXCERPT_TOKENS


class SuffixProposer(Proposer):
    def __init__(self, context: Context, depth: int, max_length: int) -> None:
        self._ops, self._tables, self._depth = context.ops, context.tables, depth
        self._excerpts = self._ops.zeros((context.num_rows, _WIDTH), np.int32)
        self._found = self._ops.zeros((context.num_rows, 1 + max_length), np.int32)
        self._matches: dict[int, int] = {}

    def begin_step(self, plan: "StepPlan") -> None:
        """A new row must not draft from its last owner's excerpt."""
        empty: dict[int, list[int]] = {new.row: [] for new in plan.new_rows}
        if changes := empty | plan.excerpts:
            indices = [row * _WIDTH + np.arange(1 + len(ids)) for row, ids in changes.items()]
            values = np.concatenate([[len(ids), *ids] for ids in changes.values()], dtype=np.int32)
            self._ops.write(self._excerpts, np.concatenate(indices), values)

    def propose(self, plan: "StepPlan", last_tokens: Callable[[], Tensor]) -> PendingDrafts:
        ops, tables, num_seqs = self._ops, self._tables, len(plan.rows)
        if not any(plan.proposals):
            self._matches = {}
            return dict
        state = tables.schedule, tables.computed, tables.ints, tables.tokens, self._excerpts
        fetch = ops.fetch(
            match_suffix(ops, self._found, *state, num_seqs=num_seqs, depth=self._depth)
        )

        def read() -> dict[int, list[int]]:
            lines = fetch()[0][:num_seqs].tolist()
            self._matches = {seq: line[0] for seq, line in enumerate(lines) if line[0]}
            return {seq: lines[seq][1 : 1 + plan.proposals[seq]] for seq in self._matches}

        return read

    def matches(self) -> dict[int, int]:
        return self._matches
