"""Decides what each step computes, under one token budget and a fixed cache.

Sequences are served by priority, and within one priority running ones before waiting ones, each
in order of arrival. A prompt that would fill the step leaves up to half of it to much shorter
work behind it, so neither a long prompt nor a short one waits for the other to finish.

Step N+1 is scheduled before step N's tokens are read, so a sequence that ends may already be
in the next step. That is safe: the device runs steps in order, so whoever gets its row and
blocks writes them later, and its extra token is dropped in `record`.

With speculation, a sequence is scheduled as if all of its drafts in flight will hold, and
`record` takes back the ones that did not.

A sequence starts only when there is room for its whole prompt, so prefills do not preempt each
other. None overtakes one that waits for a row or for blocks, so large ones do not starve. A
preempted sequence is recomputed, which the prefix cache often makes cheap, so there is no swap
pool.
"""

import copy
import itertools
import math
import time
from bisect import bisect_left, insort
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Literal

from msgspec.structs import replace

from paceline.config.drafter import Speculation
from paceline.engine.adapter_slots import AdapterSlots
from paceline.engine.cache.manager import CacheManager, Prefix
from paceline.engine.cache.offload import Offload
from paceline.engine.drafts import Drafts
from paceline.engine.encoders import Encoders
from paceline.engine.excerpts import Excerpts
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

_order = attrgetter("order")

_SHORTER_BY = 4  # a prompt may share steps with one that has this many times its tokens left
_MAX_PASSED = 64  # long prompts in the queue that a step looks past, in search of short ones
# Cached tokens take the host's time and none of the device's. So an idle device gets a step once
# so many are admitted, and the host admits the rest while that runs.
_HEAD_START = 32_768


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


@dataclass(slots=True)
class _Round:
    """What `schedule` keeps track of while it fills a step."""

    step: Step
    budget: int  # tokens that are neither given out nor set aside
    cached_budget: float  # prefix hits, in tokens, after which no more sequences start
    # Prompts that do not fit, each with the tokens set aside for it. They join the step last.
    long_prompts: list[tuple[Sequence, int]] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    is_admitting: bool = True  # until a waiting sequence does not fit
    queue_index: int = 0  # of the next waiting sequence to look at
    num_passed: int = 0
    last_with_adapter: float = math.inf  # the latest arrival that may still take a LoRA slot

    def lets_in(self, sequence: Sequence, num_owed: int) -> bool:
        """Whether a prefill may take tokens that the long prompts before it could use."""
        if not self.long_prompts:
            return True
        long, _ = self.long_prompts[-1]
        is_short = num_owed <= max(self.budget, long.num_owed // _SHORTER_BY)
        return sequence.priority == long.priority and (is_short or sequence.row is not None)


class Scheduler:
    def __init__(
        self,
        info: EngineInfo,
        *,
        prefix_caching: bool,
        by_priority: bool,
        fill_slot: Callable[[int, AdapterSpec], None] = lambda *_: None,
        speculation: Speculation | None = None,
        offload: Offload | None = None,
    ) -> None:
        self._fill_slot = fill_slot
        self._new_cache = partial(CacheManager, info, prefix_caching, offload)
        self._info = info
        self._block_size = info.block_size
        self._by_priority = by_priority
        self._arrivals = itertools.count()
        self._counters = EngineStats()
        budget = info.max_num_batched_tokens
        self._drafts = speculation and Drafts(speculation, budget, self._counters)
        self._lookahead = int(speculation is not None and speculation.reads_ahead)
        self._excerpts: Excerpts | None = None
        if speculation and speculation.suffix and speculation.suffix.keeps_replies:
            self._excerpts = Excerpts(speculation.suffix, speculation.max_length)
        self.clear()

    def clear(self) -> None:
        self._forget_finished()
        self._slots = AdapterSlots(self._info.num_adapter_slots, self._fill_slot)
        self.failures: list[RequestUpdate] = []  # of sequences that could not start; to be taken
        self._open: dict[str, Sequence] = {}
        self._waiting: list[Sequence] = []  # both lists are sorted by `Sequence.order`
        self._running: list[Sequence] = []
        self._prefilling: list[Sequence] = []  # to settle, as they had a chunk in the last step
        self._free_rows = list(range(self._info.max_num_seqs - 1, -1, -1))

    def add(self, request: EngineRequest) -> None:
        order = request.priority if self._by_priority else 0, next(self._arrivals)
        self._open[request.request_id] = sequence = Sequence(request, order, self._lookahead)
        insort(self._waiting, sequence, key=_order)

    def abort(self, request_id: str) -> None:
        if request_id in self._open:
            self._close(self._open[request_id])

    def abort_all(self) -> None:
        for sequence in list(self._open.values()):
            self._close(sequence)

    @property
    def open_ids(self) -> Collection[str]:
        return self._open.keys()

    def has_requests(self) -> bool:
        return bool(self._open)

    def stats(self) -> EngineStats:
        stats = copy.copy(self._counters)
        stats.accepted_by_position = stats.accepted_by_position.copy()
        stats.num_running, stats.num_waiting = len(self._running), len(self._waiting)
        stats.num_used_blocks = self._cache.num_used_blocks
        return stats

    def reset_prefix_cache(self) -> bool:
        if self._running:
            return False
        self._forget_finished()
        return True

    def _forget_finished(self) -> None:
        self._cache = self._new_cache()
        media = self._info.media
        self._encoders = media and Encoders(media, self._info.max_num_batched_tokens)
        if self._excerpts:
            self._excerpts.forget()

    def schedule(self) -> Step | None:
        self._cache.begin_step()
        if self._encoders:
            self._encoders.begin_step()
        for sequence in self._prefilling:
            if sequence.row is not None:
                self._cache.settle(sequence)
        self._prefilling.clear()
        step, total = Step(), self._info.max_num_batched_tokens
        now = _Round(step, total, math.inf if self._running else _HEAD_START)
        waiting = self._waiting
        if self._drafts:
            self._drafts.begin_step(step, self._running)
        # Victims of preemption come later in this order, so none is in the step already.
        for sequence in self._running.copy():
            if waiting and waiting[0].priority < sequence.priority:
                self._start_waiting(now, better_than=sequence.priority)
            if now.budget == 0:
                break
            if sequence.row is not None:
                self._advance(now, sequence)
        if waiting:
            self._start_waiting(now, better_than=math.inf)
        for sequence, set_aside in reversed(now.long_prompts):
            now.budget += set_aside
            self._advance(now, sequence, now.budget)
        self._counters.num_step_tokens = total - now.budget
        if self._excerpts and step.sequences:
            self._excerpts.send(step.plan, step.sequences)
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
                has_filled_block = num_cached % self._block_size < len(update.token_ids)
                if has_filled_block and sequence.row is not None:
                    self._cache.settle(sequence)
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

    def _advance(self, now: _Round, sequence: Sequence, count: int = 0) -> None:
        """Put as many of a running sequence's owed tokens in the step as fit, or else `count`."""
        length = len(sequence.token_ids) + sequence.num_in_flight
        if sequence.is_held or length == sequence.final_len:  # its last token may be on its way
            return
        owed = length - sequence.num_computed
        if owed == 1 and length <= sequence.capacity and not sequence.num_unreached:
            count = 1
        elif not (count := count or self._find_room(now, sequence, owed)):
            return
        step, plan = now.step, now.step.plan
        assert sequence.row is not None
        if sequence.is_withdrawn:
            sequence.is_withdrawn = False
            plan.new_rows.append(_new_row(sequence))
        if sequence.num_computed >= sequence.next_stop:
            self._cache.go_on(sequence, plan)
        sequence.num_computed += count
        draws = count == owed
        sequence.num_in_flight += draws
        if sequence.is_constrained and draws:
            step.constrained.append(len(step.sequences))
        step.sequences.append(sequence)
        step.draws.append(draws)
        plan.rows.append(sequence.row)
        if count > 1:  # `Ops.attention` lets others read a prefill's blocks in the same step
            self._cache.publish(sequence, sequence.num_computed)
        if self._drafts:
            count += self._speculate(self._drafts, step, sequence, now.budget - count)
        plan.counts.append(count)
        now.budget -= count

    def _find_room(self, now: _Round, sequence: Sequence, owed: int) -> int:
        """Find blocks and budget, and return for how many tokens. A long prompt gets 0 for now."""
        if owed > 1 and not now.lets_in(sequence, owed):
            return 0
        start, chunk = sequence.num_computed, self._cache.longest_chunk(sequence, owed)
        encoders = self._encoders if sequence.num_unreached else None
        if encoders and not (chunk := encoders.longest_chunk(sequence, start, chunk, now.budget)):
            return 0
        end = start + min(chunk, now.budget)
        least = encoders.first_end(sequence, start) if encoders else start + 1
        if end > sequence.capacity and not self._grow(now, sequence, end, least):
            return 0
        stop = min(end, sequence.capacity)
        if encoders:
            stop = encoders.take(sequence, stop, now.step.plan)
        if owed > 1 and self._cache.frees_blocks:
            self._prefilling.append(sequence)
        if chunk <= now.budget or end > sequence.capacity:
            return stop - start
        now.long_prompts.append((sequence, now.budget - now.budget // 2))
        now.budget //= 2
        return 0

    def _speculate(self, drafts: Drafts, step: Step, sequence: Sequence, budget: int) -> int:
        """Add a sequence's drafts to the step, and make room for its next. Returns how many."""
        plan, count = step.plan, min(drafts.to_check(sequence), budget)
        sequence.num_computed += count
        sequence.num_in_flight += count
        wanted = drafts.to_propose(sequence) if step.draws[-1] else 0
        first_draft = sequence.num_computed + 1
        if wanted and first_draft + wanted > sequence.capacity:
            self._cache.extend(sequence, first_draft + wanted, plan)  # drafts preempt nobody
        sequence.num_proposed = max(min(wanted, sequence.capacity - first_draft), 0)
        step.lines.append(step.lines[-1] + 1 + plan.drafts[-1] if step.lines else 0)
        plan.drafts.append(count)
        plan.proposals.append(sequence.num_proposed)
        return count

    def _grow(self, now: _Round, sequence: Sequence, length: int, least: int) -> bool:
        """Find room for `length` tokens, or at least for `least`. Returns whether it still runs.

        If there is none, it preempts the last in order, which in the end is the sequence itself.
        """
        while sequence.row is not None:
            has_grown = self._cache.extend(sequence, length, now.step.plan)
            if sequence.capacity >= least:
                return True
            if not has_grown:
                self._preempt(now, self._running[-1])
        return False

    def _preempt(self, now: _Round, victim: Sequence) -> None:
        self._stop_running(victim)
        insort(self._waiting, victim, key=_order)
        now.preempted.append(victim)
        self._counters.num_preemptions += 1

    def _start_waiting(self, now: _Round, better_than: float) -> None:
        """Go on through the queue, starting sequences until one does not fit."""
        while now.is_admitting and now.budget and now.queue_index < len(self._waiting):
            sequence = self._waiting[now.queue_index]
            if sequence.priority >= better_than:
                break
            outcome = self._try_to_start(now, sequence)
            now.queue_index += outcome == "passed"
            now.is_admitting = outcome != "blocked" and now.cached_budget > 0

    def _try_to_start(
        self, now: _Round, sequence: Sequence
    ) -> Literal["left", "passed", "blocked"]:
        """It leaves the queue, or those behind it may pass it, or they must wait with it."""
        if sequence in now.preempted:  # what its last step drew has to be read first
            return "blocked"
        if self._info.whole_prompts and len(sequence.token_ids) > now.budget:
            return "blocked"
        if not self._free_rows and self._running[-1].priority <= sequence.priority:
            return "blocked"
        if not self._may_take_slot(now, sequence):
            return "passed"
        prefix = self._cache.find_prefix(sequence)
        owed = len(sequence.token_ids) - prefix.num_tokens
        encoders = self._encoders if sequence.num_unreached else None
        # An image that cannot be cut may need most of a step, which later arrivals would use up.
        if encoders and not now.long_prompts:
            least = encoders.first_end(sequence, prefix.num_tokens) - prefix.num_tokens
            if least > now.budget:
                return "blocked"
        if (
            prefix.is_growing
            or not now.lets_in(sequence, owed)
            or (encoders and not encoders.lets_start(sequence, prefix.num_tokens, now.budget))
        ):
            now.num_passed += 1
            return "passed" if now.num_passed < _MAX_PASSED else "blocked"
        if not self._make_room(now, sequence, prefix):
            return "blocked"
        if self._cache.fetch(sequence, prefix):  # its room is kept for it meanwhile
            return "passed"
        if (adapter := sequence.request.adapter) is not None:
            try:
                sequence.adapter_slot = self._slots.place(adapter)
            except ModelLoadError as error:
                self.failures.append(self.fail(sequence, str(error)))
                return "left"
            self._slots.hold(sequence.adapter_slot)
        self._admit(now.step.plan, sequence, prefix)
        self._advance(now, sequence)
        now.cached_budget -= prefix.num_tokens
        return "left"

    def _may_take_slot(self, now: _Round, sequence: Sequence) -> bool:
        """Others pass a sequence that lacks only a LoRA slot, so that batches stay full.

        Those with adapters may do so only if they had arrived when it was first passed. So the
        slots drain, and it cannot starve.
        """
        if (adapter := sequence.request.adapter) is None:
            return True
        if sequence.order[1] <= now.last_with_adapter and (
            self._slots.has_room_for(adapter) or self._slot_users_to_displace(sequence)
        ):
            return True
        sequence.overtaken_until = sequence.overtaken_until or next(self._arrivals)
        now.last_with_adapter = min(now.last_with_adapter, sequence.overtaken_until)
        return False

    def _make_room(self, now: _Round, sequence: Sequence, prefix: Prefix) -> bool:
        """Find a LoRA slot, a row and blocks, taking them from worse priorities if that will do."""
        adapter = sequence.request.adapter
        while True:
            has_slot = adapter is None or self._slots.has_room_for(adapter)
            if has_slot and self._free_rows and self._cache.has_room(sequence, prefix):
                return True
            victims = self._displaceable(sequence)
            if not victims or not self._cache.has_room(sequence, prefix, without=victims):
                return False
            for victim in victims[-1:] if has_slot else self._slot_users_to_displace(sequence):
                victim.protected_until = len(victim.token_ids) + victim.num_in_flight
                self._preempt(now, victim)

    def _displaceable(self, sequence: Sequence) -> list[Sequence]:
        """The running sequences whose place this one may take, the worst last.

        One that was displaced before is spared until it has drawn a new token. Otherwise a steady
        trickle of urgent requests could make it compute its prompt again for ever.
        """
        first = bisect_left(self._running, (sequence.priority + 1,), key=_order)
        return [one for one in self._running[first:] if len(one.token_ids) > one.protected_until]

    def _slot_users_to_displace(self, sequence: Sequence) -> list[Sequence]:
        """All users of one LoRA slot, if this sequence may displace every one of them."""
        victims = self._displaceable(sequence)
        for slot in dict.fromkeys(victim.adapter_slot for victim in reversed(victims)):
            users = [victim for victim in victims if victim.adapter_slot == slot]
            if slot != NO_ADAPTER and len(users) == self._slots.num_users[slot]:
                return users
        return []

    def _admit(self, plan: StepPlan, sequence: Sequence, prefix: Prefix) -> None:
        _remove(self._waiting, sequence)
        insort(self._running, sequence, key=_order)
        sequence.row, sequence.num_computed = self._free_rows.pop(), prefix.num_tokens
        self._cache.admit(sequence, prefix, plan)
        if not sequence.has_output:
            self._note_start(sequence)
        plan.new_rows.append(_new_row(sequence))

    def _note_start(self, sequence: Sequence) -> None:
        if sequence.first is None:
            sequence.first = FirstTokenInfo(sequence.num_computed, time.monotonic(), None)
            if self._cache.prefix_caching:
                self._counters.prefix_cache_queries += len(sequence.token_ids)
                self._counters.prefix_cache_hits += sequence.num_computed
        if sequence.needs_prompt_scores:  # from the start again, if it was preempted part-way
            sequence.first.prompt_scores = []

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.row is not None
        _remove(self._running, sequence)
        self._cache.release(sequence)
        if self._encoders:
            self._encoders.release(sequence)
        self._free_rows.append(sequence.row)
        if sequence.adapter_slot != NO_ADAPTER:
            self._slots.release(sequence.adapter_slot)
        sequence.row, sequence.num_proposed = None, 0
        sequence.is_withdrawn = sequence.is_held = False

    def _close(self, sequence: Sequence) -> None:
        if sequence.row is None:
            _remove(self._waiting, sequence)
        else:
            self._stop_running(sequence)
        sequence.closed = True
        if self._excerpts:
            self._excerpts.keep(sequence)
        del self._open[sequence.request.request_id]


def _new_row(sequence: Sequence) -> NewRow:
    assert sequence.row is not None
    sequence.excerpt = range(0)
    return NewRow(
        row=sequence.row,
        token_ids=sequence.token_ids.copy(),
        prompt_len=len(sequence.request.prompt_token_ids),
        num_computed=sequence.num_computed,
        sampling=sequence.request.sampling,
        adapter_slot=sequence.adapter_slot,
        pooling=sequence.request.pooling,
        media=tuple(replace(item, data=b"") for item in sequence.request.media),
    )


def _remove(ordered: list[Sequence], sequence: Sequence) -> None:
    del ordered[bisect_left(ordered, sequence.order, key=_order)]
