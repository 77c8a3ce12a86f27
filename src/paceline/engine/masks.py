"""Gets each constrained sequence its mask, between a step's forward pass and its draw.

A mask that is late holds up nobody else: that sequence's draw is withdrawn, and the sequence
sits out until the mask has come.
"""

import time
from dataclasses import dataclass

from paceline.engine.joint import JointScheduler
from paceline.engine.scheduler import Scheduler, Step
from paceline.engine.sequence import Sequence
from paceline.grammar.protocol import TokenRules
from paceline.grammar.service import GrammarService, MaskStream
from paceline.messages import RequestUpdate, TokenMask
from paceline.speculation import padded

# A step waits for its masks this long, plus a share of the time that steps are taking.
_BASE_WAIT_S = 0.002
_WAIT_PER_MASK_S = 0.0002
_WAIT_SHARE = 0.5
_MAX_WAIT_S = 0.05


@dataclass(slots=True)
class _Cursor:
    stream: MaskStream
    num_told: int  # of the sequence's tokens, prompt included
    has_asked: bool = False


class Masks:
    def __init__(self, grammars: GrammarService, scheduler: Scheduler | JointScheduler) -> None:
        self._grammars = grammars
        self._scheduler = scheduler
        self.cursors: dict[Sequence, _Cursor] = {}  # of running sequences
        self._last_collected = time.monotonic()

    def refresh(self) -> None:
        """Let go of sequences that have stopped running, and resume those whose mask has come."""
        for sequence in [sequence for sequence in self.cursors if sequence.row is None]:
            self._grammars.release(self.cursors.pop(sequence).stream)
        self._grammars.pump()
        for sequence, cursor in self.cursors.items():
            if sequence.is_held and cursor.stream.answer is not None:
                sequence.is_held = False

    def collect(self, step: Step, updates: list[RequestUpdate]) -> dict[int, TokenMask]:
        """The masks by line of logits. A sequence whose grammar fails is added to `updates`."""
        if not self.cursors:
            self._grammars.pump()  # a cached host may have been killed
        sequences = {index: step.sequences[index] for index in step.constrained}
        drafts = step.plan.drafts or [0] * len(step.sequences)
        streams = {i: self._ask(seq, drafts[i]) for i, seq in sequences.items() if not seq.closed}
        num_masks = sum(1 + drafts[index] for index in streams)
        self._wait_for(list(streams.values()), num_masks, sum(step.draws) > len(sequences))
        masks = {}
        for index, stream in streams.items():
            if (answer := stream.answer) is None:
                self._scheduler.withdraw(step, index)
            elif answer.error is not None:
                updates.append(self._scheduler.fail(sequences[index], answer.error))
            else:
                found = [(answer.bitmask, answer.is_forced), *answer.after_drafts[: drafts[index]]]
                for line, (bitmask, is_forced) in enumerate(found, step.line_of(index)):
                    if bitmask is not None:
                        masks[line] = TokenMask(bitmask, is_forced)
        return masks

    def _ask(self, sequence: Sequence, num_drafts: int) -> MaskStream:
        cursor = self.cursors.get(sequence) or self._open(sequence)
        if not cursor.has_asked or cursor.num_told < len(sequence.token_ids):
            drafts = padded(sequence.drafts, num_drafts)
            self._grammars.ask(cursor.stream, sequence.token_ids[cursor.num_told :], drafts)
            cursor.num_told, cursor.has_asked = len(sequence.token_ids), True
        return cursor.stream

    def _open(self, sequence: Sequence) -> _Cursor:
        """After a preemption, the first ask holds all of the output so far."""
        request, sampling = sequence.request, sequence.request.sampling
        rules = TokenRules(
            request.reasoning,
            sampling.min_tokens,
            sampling.eos_token_ids + sampling.stop_token_ids,
            sampling.allowed_token_ids,
        )
        stream = self._grammars.open(request.grammar, rules)
        self.cursors[sequence] = cursor = _Cursor(stream, len(request.prompt_token_ids))
        return cursor

    def _wait_for(self, streams: list[MaskStream], num_masks: int, has_others: bool) -> None:
        """A host that is known to be slow is waited for only if nobody else could go on."""
        started = time.monotonic()
        step_share = min(_WAIT_SHARE * (started - self._last_collected), _MAX_WAIT_S)
        patience = _BASE_WAIT_S + _WAIT_PER_MASK_S * num_masks + step_share
        self._grammars.pump()
        while late := [stream.host for stream in streams if stream.answer is None]:
            limit = patience if has_others or len(late) < len(streams) else _MAX_WAIT_S
            left = started + max(limit, patience) - time.monotonic()
            if left <= 0 or not any(
                host.is_ready and host.num_unanswered <= 1 and host.mask_seconds < limit
                for host in late
            ):
                break
            self._grammars.pump(left)
        self._last_collected = time.monotonic()
