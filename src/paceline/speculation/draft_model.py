"""Drafts from a smaller model with the same vocabulary.

It runs only for the sequences that are to have drafts, and first catches up with what it has
missed. So at a draft length of zero it costs nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from paceline.models.interface import Model
from paceline.platforms.schedule import Schedule, shape_of
from paceline.platforms.tensors import BatchShape, RowTables, Tensor
from paceline.speculation.chain import ChainProposer
from paceline.speculation.proposer import Context, Pass, PendingDrafts

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan


class _Chunk(NamedTuple):
    row: int
    offset: int  # of its first token, from the target's `computed`
    size: int


class DraftModelProposer(ChainProposer):
    def __init__(self, context: Context, model: Model, shares_noise: bool, max_tokens: int) -> None:
        super().__init__(context, model.attention_specs, shares_noise, lead=0)
        self._model, self._max_tokens = model, max_tokens
        self._chunks = Schedule(context.ops, context.num_rows)
        self._chunk_tables = replace(self._tables, schedule=self._chunks.table)
        self._run_chunks = self._pass_over(self._chunk_tables, context)
        self._run_drafts = self._pass_over(self._tables, context)
        self._behind = [0] * context.num_rows  # at most, of the positions that the target has
        self._opening_blocks: dict[int, tuple[int, ...]] = {}  # of rows yet to catch up once
        self._filled: set[int] = set()  # blocks that this model's cache has whole

    def _pass_over(self, tables: RowTables, context: Context) -> Pass:
        ops, model, caches, specs = self._ops, self._model, self._caches, self._specs

        def run(shape: BatchShape) -> Tensor:
            batch = ops.gather_inputs(tables, shape, specs)
            return model.forward(batch, caches, batch.last_tokens if shape.num_prefills else None)

        return context.record(run) if model.is_recordable else lambda shape, **_: run(shape)

    def begin_step(self, plan: "StepPlan") -> None:
        super().begin_step(plan)
        size = self._tables.block_size
        if plan.transfers is not None:  # these may have been saved before it had caught up
            self._filled.difference_update(plan.transfers.arrived)
        new_rows = {new.row: new for new in plan.new_rows}
        for row, new in new_rows.items():  # a row that only draws again keeps its progress
            self._behind[row] = min(self._behind[row], new.num_computed)
        for run in (run for run in plan.new_blocks if run.table == 0):
            num_cached = 0
            if run.index == 0:  # a sequence starts
                new = new_rows[run.row]
                self._behind[new.row], num_cached = new.num_computed, new.num_computed // size
                self._opening_blocks[new.row] = run.blocks[: (len(new.token_ids) - 1) // size]
            self._filled.difference_update(run.blocks[num_cached:])
        for row, count, num_drafts in zip(plan.rows, plan.counts, plan.drafts, strict=True):
            self._behind[row] += count - num_drafts  # it has run all of its drafts but the last

    def propose(self, plan: "StepPlan", last_tokens: Callable[[], Tensor]) -> PendingDrafts:
        if not (seqs := self._line_up(plan)):
            return dict
        rows = [plan.rows[seq] for seq in seqs]
        for chunks in self._backlog(rows):
            self._compute(chunks)
        hidden = self._compute([_Chunk(row, -1, 2) for row in rows], is_uniform=True)
        return self._draft(plan, seqs, self._logits(hidden, len(rows)))

    def clear(self) -> None:
        super().clear()
        self._chunks.clear()
        self._filled.clear()

    def _backlog(self, rows: list[int]) -> Iterator[list[_Chunk]]:
        """Steps that compute all that is missing before each row's last two tokens."""
        chunks, budget = [], self._max_tokens
        for row in rows:
            offset = self._claim_prefix(row) - self._behind[row]
            self._behind[row] = 0
            while offset < -1:
                # Two at least: only a prefill's blocks may be read by others in the same step.
                count = max(min(-1 - offset, budget), 2)
                chunks.append(_Chunk(row, offset, count))
                offset, budget = offset + count, budget - count
                if budget <= 0:
                    yield chunks
                    chunks, budget = [], self._max_tokens
        if chunks:
            yield chunks

    def _claim_prefix(self, row: int) -> int:
        """How many of a new row's tokens are in the cache already. The rest are about to be."""
        blocks = self._opening_blocks.pop(row, ())
        num_filled = len(list(takewhile(self._filled.__contains__, blocks)))
        self._filled.update(blocks)
        return num_filled * self._tables.block_size

    def _compute(self, chunks: list[_Chunk], is_uniform: bool = False) -> Tensor:
        rows, offsets, counts = map(list, zip(*chunks, strict=True))
        self._chunks.set(rows, counts)
        starts = replace(self._chunk_tables, offsets=self._ops.upload(np.array(offsets, np.int32)))
        self._ops.seek(starts, self._target.computed, len(rows))
        return self._run_chunks(shape_of(counts), is_uniform=is_uniform)

    def _next_logits(self, num_seqs: int) -> Tensor:
        return self._logits(self._run_drafts(BatchShape(num_seqs, num_seqs, 0)), num_seqs)

    def _logits(self, hidden: Tensor, num_seqs: int) -> Tensor:
        return self._model.logits(self._ops.first_rows(hidden, num_seqs))
