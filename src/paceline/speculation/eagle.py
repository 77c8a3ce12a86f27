"""Drafts from an EAGLE, EAGLE-3 or MTP head, which reads the target's states.

Its entry at position i pairs the target's state there with token i + 1. States last for one
step, so every step stores their keys and values, even with no draft to make.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from paceline.models.drafters.base import ChainHead
from paceline.platforms.schedule import shape_of
from paceline.platforms.tensors import BatchShape, Tensor
from paceline.speculation.chain import ChainProposer
from paceline.speculation.proposer import Context, PendingDrafts

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan


class EagleProposer(ChainProposer):
    def __init__(
        self, context: Context, head: ChainHead, shares_noise: bool, inbox: Tensor
    ) -> None:
        """`inbox` is where the target's states for a step arrive."""
        super().__init__(context, head.attention_specs, shares_noise, lead=1)
        self._head, self._inbox = head, inbox
        self.reads_final_states = not head.tapped_layers
        ops, caches, specs, tables = self._ops, self._caches, self._specs, self._tables
        self._states = states = head.new_states(context.num_rows)  # of the last drafts
        self._following = following = replace(tables, schedule=context.tables.schedule)

        # These close over locals, not `self`: with no cycle, dropping this frees the cache.
        def follow_target(shape: BatchShape) -> tuple[Tensor, Tensor]:
            batch = ops.gather_inputs(following, shape, specs)
            fused = head.fuse(ops.first_rows(inbox, shape.num_tokens))
            return head.attend(ops.following_tokens(following, shape), fused, batch, caches)

        def extend(shape: BatchShape) -> Tensor:
            batch, last = ops.gather_inputs(tables, shape, specs), ops.first_rows(states, shape[0])
            attention = head.attend(ops.following_tokens(tables, shape), last, batch, caches)
            ops.copy_columns(states, head.finish(*attention))
            return states

        self._follow_target, self._extend = context.record(follow_target), context.record(extend)

    def begin_step(self, plan: "StepPlan") -> None:
        super().begin_step(plan)
        self._ops.seek(self._following, self._target.computed, len(plan.rows))

    def take_final_states(self, states: Tensor) -> None:
        self._ops.copy_columns(self._inbox, states)

    def propose(self, plan: "StepPlan", last_tokens: Callable[[], Tensor]) -> PendingDrafts:
        ops = self._ops
        attention = self._follow_target(shape_of(plan.counts), is_uniform=plan.is_uniform)
        if not (seqs := self._line_up(plan)):
            return dict
        places = self._places(plan, seqs, last_tokens)
        state = self._head.finish(*(ops.take(part, places) for part in attention))
        ops.copy_columns(self._states, state)
        ops.seek(self._tables, self._target.computed, len(seqs))
        return self._draft(plan, seqs, self._head.logits(state))

    def _next_logits(self, num_seqs: int) -> Tensor:
        self._extend(BatchShape(num_seqs, num_seqs, 0))
        return self._head.logits(self._ops.first_rows(self._states, num_seqs))
