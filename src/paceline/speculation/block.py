"""Drafts from a DFlash or DSpark head, which makes all of a sequence's in one pass.

The head's cache entry at a position depends only on the target's states there. They last for one
step, so every step stores those entries, even with no draft to make.

A block starts at the row's `computed` and is only as long as its drafts need. So its keys and
values go where the target will check those drafts: in room that the scheduler has granted, past
all that is published. The entries of the tokens that hold are then written over them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from paceline.config.drafter import MAX_STEP_DRAFTS
from paceline.models.drafters.dflash import BlockHead
from paceline.platforms.ops import Ops
from paceline.platforms.schedule import Schedule, shape_of
from paceline.platforms.tensors import BatchShape, Tensor
from paceline.speculation.chain import ChainProposer
from paceline.speculation.proposer import Context, PendingDrafts

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan


class _Lines:
    """A line of logits for each draft: all first drafts, then all second ones, and so on."""

    def __init__(self, ops: Ops, lengths: list[int], lead: int) -> None:
        """`lengths` descend, and a block has `lead` places before that of its first draft."""
        self.lengths, self.sizes = lengths, [lead + length for length in lengths]
        self.starts = np.cumsum(self.sizes) - self.sizes  # of the blocks, within their pass
        depths, self.seqs = np.nonzero(np.arange(lengths[0])[:, None] < lengths)
        self.places = ops.upload((self.starts[self.seqs] + lead + depths).astype(np.int32))
        self.offsets = ops.upload((1 + depths).astype(np.int32))
        self._ops, self._depths = ops, depths

    @cached_property
    def by_depth(self) -> list[Tensor]:
        groups = (np.flatnonzero(self._depths == depth) for depth in range(self.lengths[0]))
        return [self._ops.upload(lines.astype(np.int32)) for lines in groups]


class BlockProposer(ChainProposer):
    """Without a Markov head, no draft depends on another, and one draw makes them all."""

    def __init__(
        self, context: Context, head: BlockHead, shares_noise: bool, inbox: Tensor
    ) -> None:
        """`inbox` is where the target's states for a step arrive."""
        super().__init__(context, head.attention_specs, shares_noise, lead=0)
        ops, caches, specs, num_rows = self._ops, self._caches, self._specs, context.num_rows
        self._head, self._inbox, self._num_rows = head, inbox, num_rows
        self.reads_final_states = head.reads_final_states
        self._lines: _Lines | None = None
        self._blocks = Schedule(ops, num_rows)
        self._by_line = Schedule(ops, num_rows + MAX_STEP_DRAFTS)
        self._following = following = replace(self._tables, schedule=self._target.schedule)
        blocks = replace(self._tables, schedule=self._blocks.table)
        anchors = replace(self._target, schedule=self._schedule.table)

        # A block's inputs are rows of `embedded`: each sequence's anchor, and last the mask.
        embedded = head.new_states(num_rows + 1)
        masks = np.full(num_rows + 1, head.settings.mask_token, np.int32)
        ops.copy_columns(embedded, head.embed(ops.upload(masks)))
        most_tokens = max(2 * num_rows + MAX_STEP_DRAFTS, inbox.shape[0])  # with padding
        self._sources = sources = ops.zeros((most_tokens,), np.int32)

        # These close over locals, not `self`: with no cycle, dropping this frees the cache.
        def follow_target(shape: BatchShape) -> Tensor:
            fused = head.fuse(ops.first_rows(inbox, shape.num_tokens))
            head.store_context(fused, ops.gather_inputs(following, shape, ()), caches)
            return fused

        def run_blocks(shape: BatchShape) -> Tensor:
            batch, count = ops.gather_inputs(blocks, shape, specs), shape.num_seqs
            token_ids = ops.following_tokens(anchors, BatchShape(count, count, 0))
            ops.copy_columns(embedded, head.embed(token_ids))
            x = ops.take(embedded, ops.first_rows(sources, shape.num_tokens))
            return head.forward(x, batch, caches)

        self._follow_target, self._run_blocks = map(context.record, (follow_target, run_blocks))

    def begin_step(self, plan: "StepPlan") -> None:
        super().begin_step(plan)
        self._ops.seek(self._following, self._target.computed, len(plan.rows))

    def take_final_states(self, states: Tensor) -> None:
        tapped = self._head.tapped_layers
        for index in np.flatnonzero(np.equal(tapped, max(tapped))).tolist():
            self._ops.copy_columns(self._inbox, states, index * self._head.target_width)

    def propose(self, plan: "StepPlan", last_tokens: Callable[[], Tensor]) -> PendingDrafts:
        ops, head = self._ops, self._head
        self._follow_target(shape_of(plan.counts), is_uniform=plan.is_uniform)
        if not (seqs := self._line_up(plan)):
            return dict
        rows = [plan.rows[seq] for seq in seqs]
        lines = self._lay_out([plan.proposals[seq] for seq in seqs])
        self._blocks.set(rows, lines.sizes)
        ops.seek(self._tables, self._target.computed, len(seqs))
        is_uniform = lines.sizes[0] == lines.sizes[-1]
        states = self._run_blocks(shape_of(lines.sizes), is_uniform=is_uniform)
        states = ops.take(states, lines.places)
        if not head.settings.markov_rank:
            return self._draw_all(seqs, rows, lines, head.logits(states))
        self._own_logits, self._depths = head.own_logits(states), iter(lines.by_depth)
        ops.seek(self._tables, self._target.computed, len(seqs))
        drafts = self._draft(plan, seqs, self._next_logits(len(seqs)))
        self._own_logits = None
        return drafts

    def clear(self) -> None:
        super().clear()
        self._blocks.clear()
        self._by_line.clear()
        self._lines = self._own_logits = None

    def _lay_out(self, lengths: list[int]) -> _Lines:
        """A steady step has the same lines as the last, and uploads nothing."""
        if self._lines is None or self._lines.lengths != lengths:
            self._lines = None  # in case the write is interrupted
            lines = _Lines(self._ops, lengths, lead=int(not self._head.settings.anchor_drafts))
            sources = np.full(sum(lines.sizes), self._num_rows, np.int32)
            sources[lines.starts] = np.arange(len(lengths))
            self._ops.write(self._sources, np.arange(len(sources)), sources)
            self._lines = lines
        return self._lines

    def _draw_all(
        self, seqs: list[int], rows: list[int], lines: _Lines, logits: Tensor
    ) -> PendingDrafts:
        ops, computed = self._ops, self._target.computed
        self._by_line.set(np.take(rows, lines.seqs).tolist(), [1] * len(lines.seqs))
        tables = replace(
            self._drawing, schedule=self._by_line.table, computed=computed, offsets=lines.offsets
        )
        if any(self._row_truncates[row] for row in rows):
            logits = ops.truncate(logits, tables)
        fetch = ops.fetch(ops.draw(logits, tables))

        def read() -> dict[int, list[int]]:
            drafts: dict[int, list[int]] = {seq: [] for seq in seqs}
            tokens = fetch()[0].clip(min=0).tolist()  # as they were stored
            for index, token in zip(lines.seqs.tolist(), tokens, strict=True):
                drafts[seqs[index]].append(token)
            return drafts

        return read

    def _next_logits(self, num_seqs: int) -> Tensor:
        """Only the Markov head runs, on the token before each draft."""
        ops = self._ops
        previous = ops.gather_inputs(self._tables, BatchShape(num_seqs, num_seqs, 0), ()).token_ids
        return self._head.follow(ops.take(self._own_logits, next(self._depths)), previous)
