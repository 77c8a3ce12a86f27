"""Earlier replies, indexed so that a sequence's last tokens find the place where they occurred."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from operator import attrgetter, mul
from typing import NamedTuple

import numpy as np

KEY_SIZES = (16, 8, 3)  # lengths of the runs of tokens that are indexed
MAX_REPLY_TOKENS = 2**15  # the rest of a reply is dropped, which bounds the time that it takes

_SLOTS_PER_TOKEN = 4
_FACTORS = [pow(48271, 3 + back, 2**31 - 1) for back in range(KEY_SIZES[0])]


class Reply(NamedTuple):
    start: int  # how many tokens had been stored before it, dropped ones included
    owner: bytes
    token_ids: np.ndarray


class Replies:
    """Keeps the latest replies. Each has an owner, and only that owner's lookups find it.

    The index is a hash table of fixed size, from an owner and a run of tokens to where the run
    last ended. A newer entry overwrites an older one, and entries outlive their replies, so
    whatever is found is checked.
    """

    def __init__(self, max_tokens: int, max_replies: int) -> None:
        self._max_tokens, self._max_replies = max_tokens, max_replies
        self._index = np.zeros(_SLOTS_PER_TOKEN * max_tokens + 1, np.int64)
        self._replies: list[Reply] = []  # the oldest first
        self._counts: Counter[bytes] = Counter()  # by owner
        self._end = 0

    def add(self, owner: bytes, token_ids: list[int]) -> None:
        tokens = np.array(token_ids[: min(self._max_tokens, MAX_REPLY_TOKENS)], np.int64)
        # The last token ends no run, because nothing follows it.
        for size in (size for size in KEY_SIZES if size < len(tokens)):
            sums = np.convolve(tokens[:-1], _FACTORS[:size], "valid")
            ends = np.arange(size - 1, len(tokens) - 1)
            self._index[(sums + _seed(owner)) % len(self._index)] = self._end + ends
        self._replies.append(Reply(self._end, owner, tokens.astype(np.int32)))
        self._counts[owner] += 1
        self._end += len(tokens)
        while self._replies and (
            len(self._replies) > self._max_replies
            or self._end - self._replies[0].start > self._max_tokens
        ):
            dropped = self._replies.pop(0).owner
            self._counts[dropped] -= 1
            if not self._counts[dropped]:
                del self._counts[dropped]

    def find(self, owner: bytes, token_ids: list[int], shortest: int) -> tuple[Reply, int] | None:
        """A reply that has at least the last `shortest` tokens, and their end's index in it."""
        if owner not in self._counts:
            return None
        tail = token_ids[-KEY_SIZES[0] :]
        sums = list(accumulate(map(mul, reversed(tail), _FACTORS), initial=_seed(owner)))
        for size in (size for size in KEY_SIZES if shortest <= size <= len(tail)):
            end = self._index.item(sums[size] % len(self._index))
            number = bisect_right(self._replies, end, key=attrgetter("start")) - 1
            if number >= 0 and (reply := self._replies[number]).owner == owner:
                at = end - reply.start
                if reply.token_ids[max(at + 1 - size, 0) : at + 1].tolist() == tail[-size:]:
                    return reply, at
        return None


def _seed(owner: bytes) -> int:
    """Owners who write the same text use different slots."""
    return int.from_bytes(owner[:7], "little")
