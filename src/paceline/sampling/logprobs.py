"""Scores tokens on the device, and reads the scores back."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from paceline.messages import TokenScores
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Tensor
from paceline.sampling.row import SamplingRow


class Wanted(NamedTuple):
    """What to report for one row of logits."""

    seq: int
    top_n: int
    extra_ids: tuple[int, ...] = ()
    temperature: float = 1.0


class PendingScores:
    def __init__(
        self, ops: Ops, logits: Tensor, chosen: Tensor, wanted: list[Wanted], normalize: bool
    ) -> None:
        extra_ids = np.zeros((len(wanted), max(len(w.extra_ids) for w in wanted)), np.int32)
        for line, w in zip(extra_ids, wanted, strict=True):
            line[: len(w.extra_ids)] = w.extra_ids
        temperatures = np.array([w.temperature for w in wanted], np.float32)
        top_n = max(w.top_n for w in wanted)
        scores = ops.score(
            logits, chosen, extra_ids, temperatures, top_n=top_n, normalize=normalize
        )
        self._wanted, self._extra_ids = wanted, extra_ids
        self._fetch = ops.fetch(chosen, *scores)

    def read(self) -> Iterator[tuple[int, TokenScores]]:
        chosen, values, ranks, top_ids, top_values = self._fetch()
        count = len(self._wanted)
        # Each has a line for each of `wanted`: the chosen token, the extra ids, then the top ones.
        top_ranks = np.broadcast_to(np.arange(1, top_ids.shape[1] + 1), top_ids.shape)
        columns = (
            np.hstack([chosen.reshape(count, 1), self._extra_ids, top_ids], dtype=np.int32),
            np.hstack([values, top_values], dtype=np.float32),
            np.hstack([ranks, top_ranks], dtype=np.int32),
        )
        ids, scores, places = packed = [column.tobytes() for column in columns]
        width, num_named = 4 * columns[0].shape[1], self._extra_ids.shape[1]
        for at, w in zip(range(0, count * width, width), self._wanted, strict=True):
            top_start = at + 4 * (1 + num_named)
            end = top_start + 4 * w.top_n
            if len(w.extra_ids) == num_named:  # as for each of a prompt's many tokens
                yield w.seq, TokenScores(ids[at:end], scores[at:end], places[at:end])
            else:
                named_end = at + 4 * (1 + len(w.extra_ids))
                yield w.seq, TokenScores(*(b[at:named_end] + b[top_start:end] for b in packed))


def score_prompts(
    ops: Ops,
    hidden: Tensor,
    to_logits: Callable[[Tensor], Tensor],
    rows: list[tuple[int, SamplingRow]],
    counts: list[int],
    normalize: bool,
    at_once: int,
) -> list[PendingScores]:
    """Score each prompt token that follows a position of this step; `hidden` has all T.

    Logits are made for `at_once` positions at a time, to bound their memory.
    """
    starts = np.cumsum([0, *counts]).tolist()
    places: list[int] = []
    targets: list[int] = []
    wanted: list[Wanted] = []
    for seq, row in rows:
        following = row.prompt[row.position - counts[seq] + 1 : row.position + 1]
        places += range(starts[seq], starts[seq] + len(following))
        targets += following
        wanted += [Wanted(seq, row.spec.prompt_logprobs or 0)] * len(following)

    def score(part: slice) -> PendingScores:
        logits = to_logits(ops.take(hidden, ops.upload(np.array(places[part], np.int32))))
        chosen = ops.upload(np.array(targets[part], np.int32))
        return PendingScores(ops, logits, chosen, wanted[part], normalize)

    return [score(slice(at, at + at_once)) for at in range(0, len(places), at_once)]
