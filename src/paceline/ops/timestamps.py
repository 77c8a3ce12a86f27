"""The one rule of Whisper's timestamps that depends on the logits."""

import math
from collections.abc import Iterator

import torch

from paceline.ops.op import Case, op


def _cases() -> Iterator[Case]:
    for first, width in ((70, 111), (5000, 6501)):
        logits = (torch.arange(7 * width).reshape(7, width) * 37 % 65 - 32) / 4
        logits[1, 3], logits[2, first - 1] = 9, 40  # above every timestamp, and above their sum
        logits[3, :first] = logits[4, first:] = logits[5] = -math.inf
        seqs = torch.tensor([5, 0, 1, 2, 3, 4], dtype=torch.int32)
        yield Case((logits, seqs), {"first": first}, in_float32=(0,))


@op(cases=_cases)
def prefer_timestamps(logits: torch.Tensor, seqs: torch.Tensor, *, first: int) -> None:
    """In the rows `seqs`, allow only timestamps if together they are likelier than any other token.

    `logits` is float32, and the timestamps are the ids from `first` on.
    """
    rows = seqs.long()
    wins = logits[rows, first:].logsumexp(1) > logits[rows, :first].amax(1)
    logits[rows[wins], :first] = -math.inf
