"""Scores tokens on the device, and reads the scores back."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from paceline.messages import TokenScores
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Tensor
from paceline.sampling.row import SamplingRow

# Prompt logits are made this many positions at a time, to bound their memory.
_PROMPT_SLICE = 128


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
        self._wanted = wanted
        self._fetch = ops.fetch(chosen, *scores)

    def read(self) -> Iterator[tuple[int, TokenScores]]:
        columns = (array.tolist() for array in self._fetch())
        for w, chosen, values, ranks, top_ids, top_values in zip(
            self._wanted, *columns, strict=True
        ):
            named = 1 + len(w.extra_ids)
            yield (
                w.seq,
                TokenScores(
                    [chosen, *w.extra_ids, *top_ids[: w.top_n]],
                    values[:named] + top_values[: w.top_n],
                    [*ranks[:named], *range(1, w.top_n + 1)],
                ),
            )


def score_prompts(
    ops: Ops,
    hidden: Tensor,
    to_logits: Callable[[Tensor], Tensor],
    rows: list[tuple[int, SamplingRow]],
    counts: list[int],
    normalize: bool,
) -> list[PendingScores]:
    """Score each prompt token that follows a position of this step; `hidden` has all T."""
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

    return [score(slice(at, at + _PROMPT_SLICE)) for at in range(0, len(places), _PROMPT_SLICE)]
