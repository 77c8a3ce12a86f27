"""The engine's side of speculation: how many drafts each sequence checks, and what came of them."""

import time
from typing import TYPE_CHECKING

from paceline.config.drafter import MAX_STEP_DRAFTS, Speculation
from paceline.engine.sequence import Sequence
from paceline.messages import EngineStats, RequestUpdate
from paceline.speculation.pacing import MatchPacer, Pacer
from paceline.worker.protocol import StepResult

if TYPE_CHECKING:
    from paceline.engine.scheduler import Step


class Drafts:
    def __init__(self, speculation: Speculation, max_tokens: int, counters: EngineStats) -> None:
        self._speculation = speculation
        self._max_tokens = max_tokens
        self._counters = counters
        counters.accepted_by_position = [0] * speculation.max_length
        self._pacer: Pacer | None = None
        self._match_pacer: MatchPacer | None = None
        if speculation.is_adaptive and speculation.suffix:
            self._match_pacer = MatchPacer()
        elif speculation.is_adaptive:
            self._pacer = Pacer(speculation.max_length)
        self._looks_up = speculation.method in ("ngram", "suffix")
        self._last_read = 0.0
        self._length = 0
        self._room = 0  # for more of this step's proposals

    def begin_step(self, step: "Step", running: list[Sequence]) -> None:
        """Settle the draft length. Drafts never take the place of a running sequence."""
        step.start_time, num_running = time.monotonic(), len(running)
        length = self._pacer.length(num_running) if self._pacer else self._speculation.max_length
        self._room = spare = min(self._max_tokens - num_running, MAX_STEP_DRAFTS)
        self._counters.draft_length = self._length = min(length, spare // max(num_running, 1))
        if self._match_pacer:
            matches = [sequence.match for sequence in running if sequence.num_proposed]
            self._counters.draft_length = self._match_pacer.plan(num_running, matches, self._length)

    def to_check(self, sequence: Sequence) -> int:
        """This step's drafts are still on the device, so a lookup is judged by the one before."""
        if self._match_pacer:
            return min(sequence.num_proposed, self._match_pacer.length(sequence.match))
        if self._looks_up and not (sequence.drafts and (sequence.guessed_right or not self._pacer)):
            return 0
        return min(sequence.num_proposed, self._length)

    def to_propose(self, sequence: Sequence) -> int:
        """As many as could be checked, even if all that are on their way hold."""
        end = min(sequence.final_len - 1, self._speculation.max_context)
        count = max(min(self._length, end - sequence.num_computed - 1), 0)
        # A block drafter makes all logits at once, and `_length` did not count new sequences.
        if self._speculation.blocks is not None:
            count = min(count, self._room)
            self._room -= count
        return count

    def settle(self, step: "Step", index: int, result: StepResult, update: RequestUpdate) -> None:
        """Add the tokens that follow accepted drafts to an update, which has the first."""
        sequence = step.sequences[index]
        sequence.guessed_right = sequence.drafts[:1] == update.token_ids
        if step.plan.drafts[index]:
            self._accept(step, index, result, update)
        if self._match_pacer:
            self._match_pacer.note_draws(sequence.earlier_match, sequence.drafts, update.token_ids)
        sequence.drafts = result.drafts.get(index, [])
        sequence.earlier_match, sequence.match = sequence.match, result.matches.get(index, 0)

    def _accept(self, step: "Step", index: int, result: StepResult, update: RequestUpdate) -> None:
        sequence, num_drafts = step.sequences[index], step.plan.drafts[index]
        first, last = step.lines[index], result.last_lines[index]
        sequence.num_in_flight -= num_drafts
        sequence.num_computed -= num_drafts - (last - first)
        for position, line in enumerate(range(first + 1, last + 1)):
            if update.finish_reason is not None:
                break
            sequence.extend(update, result.token_ids[line])
            if update.scores is not None:
                update.scores.append(result.scores[line])
            self._counters.accepted_by_position[position] += 1
        self._counters.num_drafts += 1
        self._counters.num_draft_tokens += num_drafts
        self._counters.num_accepted_tokens += len(update.token_ids) - 1

    def end_step(self, step: "Step", result: StepResult) -> None:
        now, plan = time.monotonic(), step.plan
        seconds, self._last_read = now - max(self._last_read, step.start_time), now
        length, num_seqs = max(plan.drafts), len(plan.rows)
        only_decodes = sum(plan.counts) == num_seqs + sum(plan.drafts)
        if self._match_pacer and only_decodes:
            self._match_pacer.note_time(num_seqs, sum(plan.drafts), seconds)
        if self._pacer is None:
            return
        if length:
            runs = [
                (last - first, num_drafts)
                for first, last, num_drafts, draws in zip(
                    step.lines, result.last_lines, plan.drafts, step.draws, strict=True
                )
                if draws
            ]
            self._pacer.note_drafts(sum(run for run, _ in runs), sum(run < n for run, n in runs))
        # A step's time includes making the next drafts, which only a lookup does for free.
        is_steady = self._looks_up or max(plan.proposals) == length
        if is_steady and only_decodes:
            self._pacer.note_time(num_seqs, length, 1 - plan.drafts.count(0) / num_seqs, seconds)
