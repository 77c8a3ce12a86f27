"""Follows a sequence into and out of its reasoning, by its text: markers may be cut any way."""

from typing import Literal, NamedTuple

from paceline.grammar.vocabulary import TokenSet, Vocabulary, token_set
from paceline.messages import ReasoningSpec


class Thought(NamedTuple):
    # "before": all text so far could be the beginning of a start marker.
    phase: Literal["before", "inside", "after"]
    tail: bytes = b""  # the end of the phase's text
    num_tokens: int = 0  # since the start marker
    owed: bytes = b""  # of the lead, once the end marker is written; the phase is still "inside"


class Reasoning:
    """The rules for one pair of markers. A sequence's own state is a `Thought`."""

    def __init__(self, vocabulary: Vocabulary, spec: ReasoningSpec) -> None:
        self._vocabulary = vocabulary
        self._start, self._end = spec.start.encode(), spec.end.encode()
        self._forced_end = spec.forced_end.encode()
        self._lead = spec.lead.encode()
        self._tail_size = max(len(self._start), len(self._forced_end))
        self._overshooting: dict[int, TokenSet] = {}

    def advance(self, thought: Thought, token_id: int, may_reopen: bool) -> Thought:
        text = thought.tail + self._vocabulary.pieces[token_id]
        if thought.phase == "inside":
            if thought.owed or self._end in text:
                owed = thought.owed[len(text) :] if thought.owed else self._lead
                return Thought("inside", owed=owed) if owed else Thought("after")
            return Thought("inside", text[-self._tail_size :], thought.num_tokens + 1)
        if may_reopen:
            if self._start in text:
                return Thought("inside", text.partition(self._start)[2])
            return Thought("after", text[-self._tail_size :])
        if thought.phase == "before":
            # The marker may itself begin with whitespace.
            for skipped in range(len(text) - len(text.lstrip()) + 1):
                lead = text[skipped:]
                if lead.startswith(self._start):
                    return Thought("inside", lead.removeprefix(self._start))
                if self._start.startswith(lead):
                    return Thought("before", lead)
        return Thought("after")

    def opening(self, thought: Thought) -> TokenSet:
        """The start marker's next token."""
        return self._first_token(self._start.removeprefix(thought.tail))

    def closing(self, thought: Thought) -> TokenSet:
        """The next token of the forced ending, of which the model may have written a part."""
        rest = self._forced_end[_overlap(thought.tail, self._forced_end) :]
        return self._first_token(thought.owed or rest)

    def overshooting(self, thought: Thought) -> TokenSet:
        """Tokens that would finish the end marker and go on, into text that a grammar governs."""
        written = _overlap(thought.tail, self._end)
        if written not in self._overshooting:
            lead, end = self._end[:written], self._end
            pieces = enumerate(self._vocabulary.pieces)
            self._overshooting[written] = token_set(
                i for i, piece in pieces if end[-1] in piece and end in (lead + piece)[:-1]
            )
        return self._overshooting[written]

    def _first_token(self, text: bytes) -> TokenSet:
        token_id = self._vocabulary.first_token(text)
        return 0 if token_id is None else 1 << token_id


def _overlap(text: bytes, marker: bytes) -> int:
    """The length of the longest proper prefix of `marker` that `text` ends with."""
    return next(n for n in range(len(marker) - 1, -1, -1) if text.endswith(marker[:n]))
