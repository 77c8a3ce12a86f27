"""Drafts from one of Gemma 4's assistants. It keeps no cache, so at length zero it does no work."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from paceline.models.drafters.assistant import Assistant
from paceline.platforms.tensors import BatchShape, Tensor
from paceline.speculation.chain import ChainProposer
from paceline.speculation.proposer import Context, PendingDrafts

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan


class AssistantProposer(ChainProposer):
    def __init__(
        self, context: Context, head: Assistant, shares_noise: bool, inbox: Tensor
    ) -> None:
        """`inbox` is where the target's states for a step arrive."""
        super().__init__(context, head.attention_specs, shares_noise, lead=0)
        self._head, self._inbox = head, inbox
        ops, specs, tables, num_rows = self._ops, self._specs, self._tables, context.num_rows
        self._states = states = head.new_states(num_rows)
        # `tables` advances with each draft and gives its token. `anchored` stays at the last
        # cached position, from which every draft attends.
        behind = ops.upload(np.full(num_rows, -1, np.int32))
        anchored = replace(tables, computed=ops.zeros((num_rows,), np.int32))
        self._anchor, caches = replace(anchored, offsets=behind), context.target_caches

        # This closes over locals, not `self`: with no cycle, dropping it frees the cache.
        def extend(shape: BatchShape) -> Tensor:
            token_ids = ops.gather_inputs(tables, shape, []).token_ids
            batch = ops.gather_inputs(anchored, shape, specs)
            last = ops.first_rows(states, shape.num_tokens)
            hidden, following = head.forward(token_ids, last, batch, caches)
            ops.copy_columns(states, following)
            return hidden

        self._extend = context.record(extend)

    def begin_step(self, plan: "StepPlan") -> None:
        super().begin_step(plan)
        self.reads_final_states = any(plan.proposals)

    def take_final_states(self, states: Tensor) -> None:
        self._ops.copy_columns(self._inbox, states)

    def propose(self, plan: "StepPlan", last_tokens: Callable[[], Tensor]) -> PendingDrafts:
        if not (seqs := self._line_up(plan)):
            return dict
        ops, places = self._ops, self._places(plan, seqs, last_tokens)
        ops.copy_columns(self._states, self._head.fuse(ops.take(self._inbox, places)))
        ops.seek(self._tables, self._target.computed, len(seqs))
        return self._draft(plan, seqs, self._next_logits(len(seqs)))

    def _next_logits(self, num_seqs: int) -> Tensor:
        self._ops.seek(self._anchor, self._target.computed, num_seqs)
        hidden = self._extend(BatchShape(num_seqs, num_seqs, 0))
        return self._head.logits(self._ops.first_rows(hidden, num_seqs))
