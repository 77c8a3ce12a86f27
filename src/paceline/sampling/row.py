"""The host's side of one sequence's sampling."""

import math
from functools import lru_cache

import numpy as np

from paceline.messages import SamplingSpec, TokenMask
from paceline.sampling.transcripts import allowed_next


def is_plain(spec: SamplingSpec) -> bool:
    """Whether a temperature and a seed are all there is to it: then the host does nothing."""
    return spec == SamplingSpec(
        seed=spec.seed,
        max_tokens=spec.max_tokens,
        temperature=spec.temperature,
        eos_token_ids=spec.eos_token_ids,
        stop_token_ids=spec.stop_token_ids,
    )


def truncates(spec: SamplingSpec) -> bool:
    return spec.temperature > 0 and (spec.top_k, spec.top_p, spec.min_p) != (0, 1, 0)


class SamplingRow:
    def __init__(
        self,
        spec: SamplingSpec,
        token_ids: list[int],
        prompt_len: int,
        position: int,
        vocab_size: int,
    ) -> None:
        self.spec = spec
        self.prompt = token_ids[:prompt_len]
        self.output = token_ids[prompt_len:]
        self.position = position  # tokens computed once the current step is done, at most
        self.error: str | None = None
        self.scores_prompt = spec.prompt_logprobs is not None and not self.output
        self.scores_output = spec.logprobs is not None or bool(spec.logprob_token_ids)
        self.truncates = truncates(spec)
        penalties = spec.presence_penalty, spec.frequency_penalty, spec.repetition_penalty
        self.penalizes = penalties != (0, 0, 1)
        self.allowed = _bitmask(spec.allowed_token_ids, vocab_size)
        self.transcript = rules = spec.transcript
        self.first_timestamp = rules.first_timestamp if rules and rules.has_timestamps else 0
        self._vocab_size = vocab_size
        self._known_len = len(token_ids)
        self._longest_bad_word = max(map(len, spec.bad_words), default=0)
        self._enders = {*spec.eos_token_ids, *spec.stop_token_ids}
        if spec.allowed_token_ids and self._enders.issuperset(spec.allowed_token_ids):
            self._enders.clear()  # min_tokens gives way when nothing else is allowed

    @property
    def draws(self) -> bool:
        """Whether the current step reaches the last known token."""
        return self.position >= self._known_len

    def transcript_mask(self) -> bytes:
        assert self.transcript is not None
        return allowed_next(self.transcript, self.output, self._vocab_size)

    def replay_mask(self, num_drafts: int) -> bytes:
        """It allows only the given token after the output so far and that many drafts."""
        given = self.spec.replay
        token_id = given[min(len(self.output) + num_drafts, len(given) - 1)]
        return (1 << token_id).to_bytes(-(-self._vocab_size // 32) * 4, "little")

    def biases(self, mask: TokenMask | None, drafts: list[int]) -> dict[int, float]:
        """What to add to the logits of the token after the output so far and `drafts`."""
        if mask is not None and mask.is_forced:
            return {}
        may_end = mask is not None or len(self.output) + len(drafts) >= self.spec.min_tokens
        banned = [] if may_end else list(self._enders)
        if self.spec.bad_words:
            recent = (*self.output[-self._longest_bad_word :], *drafts)
            for word in self.spec.bad_words:
                if len(word) == 1 or recent[1 - len(word) :] == word[:-1]:
                    banned.append(word[-1])
        return (self.spec.logit_bias or {}) | dict.fromkeys(banned, -math.inf)


@lru_cache(1)  # a batch's rows, and a warm-up's, tend to allow the same tokens
def _bitmask(token_ids: tuple[int, ...], vocab_size: int) -> bytes | None:
    if not token_ids:
        return None
    bits = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
    bits[list(token_ids)] = True
    return np.packbits(bits, bitorder="little").tobytes()
