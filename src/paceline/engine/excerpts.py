"""Sends each sequence the part of an earlier reply that it seems to be repeating.

The host is two steps behind the device, so it cannot draft. It sends a long excerpt, in which the
device finds its own place.
"""

from itertools import count

from paceline.config.drafter import EXCERPT_TOKENS, SuffixSettings
from paceline.engine.sequence import Sequence
from paceline.speculation.replies import KEY_SIZES, MAX_REPLY_TOKENS, Replies
from paceline.worker.protocol import StepPlan

_STEP_LOOKUPS = 16  # in a larger batch, sequences take turns


class Excerpts:
    def __init__(self, settings: SuffixSettings, max_length: int) -> None:
        self._settings = settings
        self._lead = 3 * (1 + max_length)  # the tokens of two steps, and then the drafts
        self._turns = count()
        self.forget()

    def forget(self) -> None:
        self._replies = Replies(self._settings.corpus_tokens, self._settings.max_replies)

    def keep(self, sequence: Sequence) -> None:
        """The end of the prompt is kept with a reply, so that its very start can be found."""
        if sequence.has_output:
            start = max(len(sequence.request.prompt_token_ids) - self._settings.depth, 0)
            self._replies.add(sequence.owner, sequence.token_ids[start : start + MAX_REPLY_TOKENS])

    def send(self, plan: StepPlan, sequences: list[Sequence]) -> None:
        num_turns = -(-len(sequences) // _STEP_LOOKUPS)
        for seq in range(next(self._turns) % num_turns, len(sequences), num_turns):
            if plan.proposals[seq] and (excerpt := self._next_excerpt(sequences[seq])):
                plan.excerpts[plan.rows[seq]] = excerpt

    def _next_excerpt(self, sequence: Sequence) -> list[int] | None:
        """None if the row already has the right excerpt, or has a better match than this one."""
        shortest = min(sequence.match // 2, KEY_SIZES[0])  # a token of a run scores 2
        if not (found := self._replies.find(sequence.owner, sequence.token_ids, shortest)):
            return None
        reply, at = found
        if reply.start + at in sequence.excerpt:
            return None
        start = max(at + 1 - self._settings.depth, 0)
        end = min(start + EXCERPT_TOKENS, len(reply.token_ids))
        lead = self._lead if end < len(reply.token_ids) else 0
        sequence.excerpt = range(reply.start + start, reply.start + end - lead)
        excerpt: list[int] = reply.token_ids[start:end].tolist()
        return excerpt
