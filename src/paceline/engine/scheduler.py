"""Decides what each step computes, under one token budget and a fixed pool of blocks.

Step N+1 is scheduled before step N's tokens are read, so a sequence that ends may already be
in the next step. That is safe: the device runs steps in order, so whoever gets its row and
blocks writes them later, and its extra token is dropped in `record`.

With speculation, a sequence is scheduled as if all of its drafts in flight will hold, and
`record` takes back the ones that did not.
"""

import copy
import itertools
import math
import time
from bisect import bisect_left, insort
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from paceline.config.drafter import Speculation
from paceline.engine.adapter_slots import AdapterSlots
from paceline.engine.block_pool import BlockPool
from paceline.engine.drafts import Drafts
from paceline.engine.sequence import Sequence
from paceline.exceptions import ModelLoadError
from paceline.messages import (
    AdapterSpec,
    EngineInfo,
    EngineRequest,
    EngineStats,
    FirstTokenInfo,
    RequestUpdate,
)
from paceline.worker.protocol import NO_ADAPTER, NewRow, StepPlan, StepResult

_rank = attrgetter("rank")


@dataclass
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)
    draws: list[bool] = field(default_factory=list)  # False for a chunk that is not the last
    constrained: list[int] = field(default_factory=list)  # indices of draws that need a mask
    # Only with speculation.
    lines: list[int] = field(default_factory=list)  # each sequence's first line of logits
    start_time: float = 0.0

    def line_of(self, index: int) -> int:
        return self.lines[index] if self.lines else index


class Scheduler:
    def __init__(
        self,
        info: EngineInfo,
        *,
        prefix_caching: bool,
        by_priority: bool,
        fill_slot: Callable[[int, AdapterSpec], None] = lambda *_: None,
        speculation: Speculation | None = None,
    ) -> None:
        self._fill_slot = fill_slot
        self._info = info
        self._block_size = info.block_size
        self._prefix_caching = prefix_caching and not info.whole_prompts
        self._by_priority = by_priority
        self._arrivals = itertools.count()
        self._counters = EngineStats()
        budget = info.max_num_batched_tokens
        self._drafts = speculation and Drafts(speculation, budget, self._counters)
        self._lookahead = int(speculation is not None and speculation.reads_ahead)
        self.clear()

    def clear(self) -> None:
        self._pool = BlockPool(self._info.num_blocks)
        self._slots = AdapterSlots(self._info.num_adapter_slots, self._fill_slot)
        self.failures: list[RequestUpdate] = []  # of sequences that could not start; to be taken
        self._open: dict[str, Sequence] = {}
        self._waiting: list[Sequence] = []  # both lists are sorted by rank
        self._running: list[Sequence] = []
        self._free_rows = list(range(self._info.max_num_seqs - 1, -1, -1))

    def add(self, request: EngineRequest) -> None:
        rank = request.priority if self._by_priority else 0, next(self._arrivals)
        self._open[request.request_id] = sequence = Sequence(request, rank, self._lookahead)
        insort(self._waiting, sequence, key=_rank)

    def abort(self, request_id: str) -> None:
        if request_id in self._open:
            self._close(self._open[request_id])

    def has_requests(self) -> bool:
        return bool(self._open)

    def stats(self) -> EngineStats:
        stats = copy.copy(self._counters)
        stats.accepted_by_position = stats.accepted_by_position.copy()
        stats.num_running, stats.num_waiting = len(self._running), len(self._waiting)
        stats.num_used_blocks = self._pool.num_blocks - self._pool.num_free
        return stats

    def reset_prefix_cache(self) -> bool:
        if self._running:
            return False
        self._pool = BlockPool(self._info.num_blocks)
        return True

    def schedule(self) -> Step | None:
        step, budget = Step(), self._info.max_num_batched_tokens
        preemptions = self._counters.num_preemptions
        if self._drafts:
            self._drafts.begin_step(step, len(self._running))
        for sequence in self._running:  # preemption shortens the list from its far end
            budget -= self._advance(step, sequence, budget)
            if budget == 0:
                break
        # A step that preempts admits nobody, so a victim's token in flight is read first.
        if self._counters.num_preemptions == preemptions and self._waiting:
            budget = self._start_waiting(step, budget)
        self._counters.num_step_tokens = self._info.max_num_batched_tokens - budget
        return step if step.sequences else None

    def record(self, step: Step, result: StepResult) -> list[RequestUpdate]:
        for index, scores in result.prompt_scores.items():
            first = step.sequences[index].first
            assert first is not None and first.prompt_scores is not None
            first.prompt_scores += scores
        updates, lines = [], step.lines
        for index, sequence in enumerate(step.sequences):
            if sequence.closed:
                continue
            line = lines[index] if lines else index
            if line in result.errors:
                request_id = sequence.request.request_id
                update = RequestUpdate(request_id, [], "error", result.errors[line])
            elif step.draws[index]:
                sequence.num_in_flight -= 1
                update = sequence.append(result.token_ids[line])
                if line in result.scores:
                    update.scores = [result.scores[line]]
                if self._drafts:
                    self._drafts.settle(step, index, result, update)
                num_cached = len(sequence.token_ids) - 1  # all but the last token are computed
                if num_cached % self._block_size < len(update.token_ids):
                    self._publish(sequence, num_cached)
            else:
                continue
            updates.append(update)
            if update.finish_reason is not None:
                update.pooled = result.pooled.get(index)
                self._close(sequence)
        if self._drafts:
            self._drafts.end_step(step, result)
        return updates

    def withdraw(self, step: Step, index: int) -> None:
        """Disown a draw that is about to be launched. The sequence is held, and then redraws."""
        sequence = step.sequences[index]
        step.draws[index] = False
        count = 1 + (step.plan.drafts[index] if self._drafts else 0)
        sequence.num_in_flight -= count
        sequence.num_computed -= count
        sequence.num_proposed = 0
        sequence.is_withdrawn = sequence.is_held = True

    def fail(self, sequence: Sequence, reason: str) -> RequestUpdate:
        self._close(sequence)
        return RequestUpdate(sequence.request.request_id, [], "error", reason)

    def _advance(self, step: Step, sequence: Sequence, budget: int) -> int:
        """Put as many of a running sequence's owed tokens in the step as fit; return how many."""
        if sequence.is_withdrawn:
            if sequence.is_held:
                return 0
            sequence.is_withdrawn = False
            step.plan.new_rows.append(_new_row(sequence))
        length = len(sequence.token_ids) + sequence.num_in_flight
        if length == sequence.final_len:  # its last token may be on its way
            return 0
        if length > len(sequence.blocks) * self._block_size and not self._grow(step, sequence):
            return 0
        assert sequence.row is not None
        count = min(length - sequence.num_computed, budget)
        sequence.num_computed += count
        draws = sequence.num_computed == length
        sequence.num_in_flight += draws
        if sequence.is_constrained and draws:
            step.constrained.append(len(step.sequences))
        step.sequences.append(sequence)
        step.draws.append(draws)
        step.plan.rows.append(sequence.row)
        if count > 1:  # `Ops.attention` lets others read a prefill's blocks in the same step
            self._publish(sequence, sequence.num_computed)
        if self._drafts:
            count += self._speculate(self._drafts, step, sequence, budget - count)
        step.plan.counts.append(count)
        return count

    def _speculate(self, drafts: Drafts, step: Step, sequence: Sequence, budget: int) -> int:
        """Add a sequence's drafts to the step, and make room for its next. Returns how many."""
        plan, count = step.plan, min(drafts.to_check(sequence), budget)
        sequence.num_computed += count
        sequence.num_in_flight += count
        wanted = drafts.to_propose(sequence) if step.draws[-1] else 0
        while (room := len(sequence.blocks) * self._block_size - sequence.num_computed) <= wanted:
            if not wanted or not self._add_block(step, sequence):  # drafts preempt nobody
                break
        sequence.num_proposed = max(min(wanted, room - 1), 0)
        step.lines.append(step.lines[-1] + 1 + plan.drafts[-1] if step.lines else 0)
        plan.drafts.append(count)
        plan.proposals.append(sequence.num_proposed)
        return count

    def _grow(self, step: Step, sequence: Sequence) -> bool:
        """Find one more block, preempting from the worst rank up, at last the sequence itself."""
        while not self._add_block(step, sequence):
            victim = self._running[-1]
            self._stop_running(victim)
            insort(self._waiting, victim, key=_rank)
            self._counters.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _add_block(self, step: Step, sequence: Sequence) -> bool:
        if (blocks := self._pool.acquire(1)) is None:
            return False
        assert sequence.row is not None
        step.plan.new_blocks.append((sequence.row, len(sequence.blocks), blocks[0]))
        sequence.blocks += blocks
        return True

    def _start_waiting(self, step: Step, budget: int) -> int:
        """Start sequences in order until one does not fit; return the budget that is left.

        One that lacks only an adapter slot is passed, so that batches stay full. Of those with
        adapters, only the ones that had arrived when it was first passed may do so: slots drain.
        """
        index, cutoff = 0, math.inf
        while budget and self._free_rows and index < len(self._waiting):
            sequence = self._waiting[index]
            if self._info.whole_prompts and len(sequence.token_ids) > budget:
                break
            if (adapter := sequence.request.adapter) is not None:
                if sequence.rank[1] > cutoff or not self._slots.has_room_for(adapter):
                    sequence.yields_until = sequence.yields_until or next(self._arrivals)
                    index, cutoff = index + 1, min(cutoff, sequence.yields_until)
                    continue
                try:
                    sequence.adapter_slot = self._slots.place(adapter)
                except ModelLoadError as error:
                    self.failures.append(self.fail(sequence, str(error)))
                    continue
            if not self._admit(step, sequence):
                break
            budget -= self._advance(step, sequence, budget)
        return budget

    def _admit(self, step: Step, sequence: Sequence) -> bool:
        """Start a sequence if all of its tokens fit, so that prefills never thrash."""
        length = len(sequence.token_ids)
        cached = self._cached_prefix(sequence)
        blocks = self._pool.acquire(-(-length // self._block_size) - len(cached), cached)
        if blocks is None:
            return False
        _remove(self._waiting, sequence)
        insort(self._running, sequence, key=_rank)
        if sequence.adapter_slot != NO_ADAPTER:
            self._slots.hold(sequence.adapter_slot)
        sequence.row, sequence.blocks = self._free_rows.pop(), blocks
        sequence.num_published = len(cached)
        sequence.num_computed = len(cached) * self._block_size
        if not sequence.has_output:
            self._note_start(sequence)
        step.plan.new_rows.append(_new_row(sequence))
        return True

    def _note_start(self, sequence: Sequence) -> None:
        if sequence.first is None:
            sequence.first = FirstTokenInfo(sequence.num_computed, time.monotonic(), None)
            if self._prefix_caching:
                self._counters.prefix_cache_queries += len(sequence.token_ids)
                self._counters.prefix_cache_hits += sequence.num_computed
        if sequence.needs_prompt_scores:  # from the start again, if it was preempted part-way
            sequence.first.prompt_scores = []

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        if not self._prefix_caching or sequence.needs_prompt_scores:
            return []
        # The last token is always computed: its logits are not cached.
        count = (len(sequence.token_ids) - 1) // self._block_size
        hashes = sequence.hashes(count, self._block_size)
        return self._pool.cached_prefix(itertools.islice(hashes, count))

    def _publish(self, sequence: Sequence, num_tokens: int) -> None:
        count = sequence.num_named_blocks(num_tokens, self._block_size)
        if self._prefix_caching and count > sequence.num_published and sequence.row is not None:
            hashes = sequence.hashes(count, self._block_size)
            for index in range(sequence.num_published, count):
                self._pool.publish(sequence.blocks[index], hashes[index])
            sequence.num_published = count

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        _remove(self._running, sequence)
        self._pool.release(sequence.blocks)
        self._free_rows.append(sequence.row)
        if sequence.adapter_slot != NO_ADAPTER:
            self._slots.release(sequence.adapter_slot)
        sequence.row, sequence.blocks, sequence.num_proposed = None, [], 0
        sequence.is_withdrawn = sequence.is_held = False

    def _close(self, sequence: Sequence) -> None:
        if sequence.row is None:
            _remove(self._waiting, sequence)
        else:
            self._stop_running(sequence)
        sequence.closed = True
        del self._open[sequence.request.request_id]


def _new_row(sequence: Sequence) -> NewRow:
    assert sequence.row is not None
    return NewRow(
        row=sequence.row,
        token_ids=sequence.token_ids.copy(),
        prompt_len=len(sequence.request.prompt_token_ids),
        num_computed=sequence.num_computed,
        blocks=sequence.blocks.copy(),
        sampling=sequence.request.sampling,
        adapter_slot=sequence.adapter_slot,
        pooling=sequence.request.pooling,
    )


def _remove(ranked: list[Sequence], sequence: Sequence) -> None:
    del ranked[bisect_left(ranked, sequence.rank, key=_rank)]
