"""Token scores, as outputs report them."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, overload

from paceline.messages import TokenScores


@dataclass(slots=True)
class Logprob:
    logprob: float  # a logit in the "logits" modes; minus infinity for a masked token
    rank: int | None = None  # 1 for the likeliest token
    decoded_token: str | None = None


Position = dict[int, Logprob]  # by token id; the token that stands at the position comes first
SampleLogprobs = Sequence[Position]
PromptLogprobs = Sequence[Position | None]  # the first token has no score


class FlatLogprobs(Sequence[Any]):
    """Reads like a list of positions, but holds 12 bytes for a score and makes each dict on demand.

    Every position has the same number of scores, which lie one after another in the three arrays.
    """

    def __init__(self, pieces: Mapping[int, bytes] | None, *, is_prompt: bool = False) -> None:
        """`pieces` has each token's bytes. Without it, `decoded_token` is None."""
        self.token_ids, self.logprobs, self.ranks = array("i"), array("f"), array("i")
        self._pieces = pieces
        self._num_unscored = int(is_prompt)  # leading positions that read as None
        self._width = 1

    def add(self, scores: TokenScores) -> None:
        self._width = len(scores.token_ids) // self.token_ids.itemsize
        self.token_ids.frombytes(scores.token_ids)
        self.logprobs.frombytes(scores.values)
        self.ranks.frombytes(scores.ranks)

    def extend(self, other: "FlatLogprobs") -> None:
        if other.token_ids:
            self._width, self._pieces = other._width, other._pieces
            self.token_ids += other.token_ids
            self.logprobs += other.logprobs
            self.ranks += other.ranks

    def copy(self) -> "FlatLogprobs":
        copied = FlatLogprobs(self._pieces, is_prompt=bool(self._num_unscored))
        copied.extend(self)
        return copied

    def chosen(self, index: int) -> Logprob | None:
        """The score of the token that stands at a position, without the others."""
        entries = self._entries(index)
        return self._logprob(entries[0]) if entries else None

    @property
    def start_indices(self) -> list[int]:
        """Where each position begins in the arrays."""
        return [self._entries(index).start for index in range(len(self))]

    @property
    def end_indices(self) -> list[int]:
        return [self._entries(index).stop for index in range(len(self))]

    @property
    def decoded_tokens(self) -> list[str | None]:
        return list(map(self._text, self.token_ids))

    def __len__(self) -> int:
        return self._num_unscored + len(self.token_ids) // self._width

    @overload
    def __getitem__(self, index: int) -> Any: ...

    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        return {self.token_ids[at]: self._logprob(at) for at in self._entries(index)} or None

    def __iter__(self) -> Iterator[Any]:
        yield from repeat(None, self._num_unscored)
        scores = map(Logprob, self.logprobs, self.ranks, map(self._text, self.token_ids))
        entries = zip(self.token_ids, scores, strict=True)
        yield from map(dict, zip(*[entries] * self._width, strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | FlatLogprobs) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled as a plain list, since `pieces` would take the whole tokenizer along."""
        return list, (list(self),)

    def _entries(self, index: int) -> range:
        scored = range(len(self))[index] - self._num_unscored
        return range(scored * self._width, (scored + 1) * self._width) if scored >= 0 else range(0)

    def _logprob(self, at: int) -> Logprob:
        return Logprob(self.logprobs[at], self.ranks[at], self._text(self.token_ids[at]))

    def _text(self, token_id: int) -> str | None:
        return None if self._pieces is None else self._pieces[token_id].decode(errors="replace")


class UnreadLogprobs(FlatLogprobs):
    """An output shows these as a list, which it makes when they are first read."""

    @cached_property
    def listed(self) -> list[Any]:
        """Made once, since each output of a cumulative stream has the same prompt's."""
        return list(self)


def list_when_read(output: type, field: str) -> None:
    """Makes a field of a dataclass with slots turn `UnreadLogprobs` into a list."""
    slot = getattr(output, field)

    def read(self: object) -> object:
        if type(value := slot.__get__(self)) is UnreadLogprobs:
            slot.__set__(self, value := value.listed)
        return value

    setattr(output, field, property(read, slot.__set__))
