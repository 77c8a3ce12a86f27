"""Prompt lookup: drafts are copied from earlier in the same sequence."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from paceline.config.drafter import Speculation
from paceline.platforms.tensors import Tensor
from paceline.speculation.proposer import Context, PendingDrafts, Proposer

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan


class NgramProposer(Proposer):
    def __init__(self, context: Context, speculation: Speculation) -> None:
        self._ops, self._tables = context.ops, context.tables
        self._settings = *speculation.lookup, speculation.max_length

    def propose(self, plan: "StepPlan", last_tokens: Callable[[], Tensor]) -> PendingDrafts:
        if not any(plan.proposals):
            return dict
        fetch = self._ops.fetch(self._ops.look_up(self._tables, len(plan.rows), *self._settings))

        def read() -> dict[int, list[int]]:
            [found] = fetch()
            matched = found[:, 0].nonzero()[0].tolist()
            return {seq: found[seq, 1 : 1 + plan.proposals[seq]].tolist() for seq in matched}

        return read
