"""One sequence's next tokens: its grammar, its reasoning and its other settings, put together."""

from collections.abc import Iterable
from typing import NamedTuple

from paceline.grammar.backends.base import Matcher
from paceline.grammar.errors import GrammarError
from paceline.grammar.protocol import TokenRules
from paceline.grammar.reasoning import Reasoning, Thought
from paceline.grammar.vocabulary import TokenSet, Vocabulary, token_set


class Mask(NamedTuple):
    allowed: TokenSet
    is_forced: bool = False  # by the thinking budget, which outranks every ban


class _State(NamedTuple):
    thought: Thought
    num_matched: int = 0  # tokens that the matcher holds
    is_off_grammar: bool = False  # only within a start marker
    has_ended: bool = False  # with ignore_eos, the sequence is free from then on


class Guide:
    """A function of the output tokens alone, so it can be rolled back, or rebuilt from them."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        matcher: Matcher | None,
        reasoning: Reasoning | None,
        rules: TokenRules,
    ) -> None:
        self._vocabulary = vocabulary
        self._matcher = matcher
        self._reasoning = reasoning
        self._min_tokens = rules.min_tokens
        self._permitted = token_set(rules.allowed_token_ids) or vocabulary.everything
        self._stops = token_set(rules.stop_token_ids)
        self._eos = token_set(vocabulary.eos_token_ids)
        spec = rules.reasoning
        self._budget = spec.budget if spec else None
        # Whether the grammar waits for reasoning to end.
        self._defers = matcher is not None and spec is not None and not spec.is_constrained
        self._may_end_inside = spec is not None and spec.may_hold_calls
        first = Thought(spec.phase, b"", spec.num_tokens) if spec else Thought("after")
        self._states = [_State(first)]
        self._token_ids: list[int] = []

    def extend(self, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            self._states.append(self._next_state(self._states[-1], token_id))
            self._token_ids.append(token_id)

    def rollback(self, count: int) -> None:
        """Forget the last `count` tokens."""
        keep = len(self._token_ids) - count
        held, wanted = self._states[-1].num_matched, self._states[keep].num_matched
        kept = self._token_ids[:keep]
        if self._states[keep].thought.phase == "before":  # a start marker may have emptied it
            keep = wanted = 0
        if self._matcher is not None and held > wanted:
            self._matcher.rollback(held - wanted)
        del self._states[keep + 1 :], self._token_ids[keep:]
        self.extend(kept[keep:])

    def mask(self) -> Mask | None:
        """None if nothing is constrained. Otherwise min_tokens and allowed ids are in it."""
        state, reasoning = self._states[-1], self._reasoning
        thought = state.thought
        closing = 0
        is_spent = self._budget is not None and thought.num_tokens >= self._budget
        if reasoning and thought.phase == "inside" and (is_spent or thought.owed):
            closing = reasoning.closing(thought)
        if self._matcher is None or state.has_ended:
            return Mask(closing, is_forced=True) if closing else None
        if reasoning and self._defers and thought.phase == "inside":
            if closing:
                return Mask(closing, is_forced=True)
            banned = reasoning.overshooting(thought)
            if not (self._may_end_inside and self._matcher.can_end()):
                banned |= self._eos
            return self._narrowed(self._vocabulary.everything & ~banned, 0)
        allowed = endings = 0
        if not state.is_off_grammar:
            allowed = self._matcher.allowed() & self._vocabulary.everything
            endings = self._eos | self._stops if self._matcher.can_end() else 0
        if closing & allowed:
            return Mask(closing, is_forced=True)
        if reasoning and self._defers and thought.phase == "before":
            allowed |= reasoning.opening(thought)
        return self._narrowed(allowed | endings, endings)

    def masks_after(self, drafts: Iterable[int], mask: Mask | None) -> list[Mask | None]:
        """The mask after each draft, for as long as they could be drawn. `mask` is the current one.

        Where the grammar fails, nothing is allowed. The error is raised if the sequence gets there.
        """
        masks: list[Mask | None] = []
        length = len(self._token_ids)
        try:
            for token_id in drafts:
                if self._stops >> token_id & 1 or (mask and not mask.allowed >> token_id & 1):
                    break
                self.extend([token_id])
                masks.append(mask := self.mask())
        except GrammarError:
            masks.append(Mask(0))
        if len(self._token_ids) > length:
            self.rollback(len(self._token_ids) - length)
        return masks

    def _narrowed(self, allowed: TokenSet, endings: TokenSet) -> Mask:
        """A grammar that can only end does so, whatever min_tokens and the allowed ids say."""
        narrowed = allowed & self._permitted
        if len(self._token_ids) < self._min_tokens:
            narrowed = narrowed & ~self._stops or (0 if endings else narrowed)
        if narrowed or endings:
            return Mask(narrowed or endings)
        if allowed:
            raise GrammarError("allowed_token_ids holds no token that the grammar allows next.")
        raise GrammarError("The grammar has reached a point from which no token can go on.")

    def _next_state(self, state: _State, token_id: int) -> _State:
        matcher, before = self._matcher, state.thought
        if self._reasoning is not None:
            may_reopen = not self._defers or state.has_ended
            state = state._replace(thought=self._reasoning.advance(before, token_id, may_reopen))
        if matcher is None or state.has_ended or (self._defers and before.phase == "inside"):
            return state
        if self._defers and state.thought.phase == "inside":
            if state.num_matched:  # those tokens were the start marker's after all
                matcher.rollback(state.num_matched)
            return _State(state.thought)
        if token_id in self._vocabulary.eos_token_ids:
            return state._replace(has_ended=True)
        if not state.is_off_grammar and matcher.accept(token_id):
            return state._replace(num_matched=state.num_matched + 1)
        if self._defers and state.thought.phase == "before":
            return state._replace(is_off_grammar=True)
        raise GrammarError(f"Token {token_id} does not fit the grammar.")
