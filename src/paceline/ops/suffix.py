"""Drafts by copying what followed the place that looks most like a sequence's end."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from paceline.ops.op import Case, op


def _cases() -> Iterator[Case]:
    """Random text of a few ids, in which some rows end as their excerpt or their own start does."""
    generator = torch.Generator().manual_seed(0)
    for depth, length, width in ((24, 16, 4500), (3, 5, 60)):
        tokens, excerpts = (
            torch.randint(1, 6, (8, size), generator=generator, dtype=torch.int32)
            for size in (width, 40)
        )
        computed = torch.tensor([width - 3, 50, 0, 30, 40, 45, 2, 9], dtype=torch.int32)
        excerpts[:, 0] = torch.tensor([39, 30, 0, 0, 39, 1, 39, 39])
        tokens[1, 26:51] = excerpts[1, 3:28]  # with three tokens of the excerpt to go
        tokens[3, 10:31] = 7  # a copy that runs into itself
        tokens[4, 40] = 9  # no match
        tokens[5, 40:46] = tokens[5, :6]
        known = torch.tensor([1, 51, 0, 30, 1, 1, 1, 1], dtype=torch.int32)
        ints = functional.pad(known[:, None], (1, 3))
        schedule = functional.pad(torch.tensor([[6], [0], [3], [1], [5], [2], [4], [7]]), (0, 2))
        out = torch.full((8, 1 + length), -1, dtype=torch.int32)
        tensors = out, schedule.int(), computed, ints, tokens, excerpts
        yield Case(tensors, {"num_seqs": 7, "depth": depth})


@op(cases=_cases)
def match_suffix(
    out: torch.Tensor,
    schedule: torch.Tensor,
    computed: torch.Tensor,
    ints: torch.Tensor,
    tokens: torch.Tensor,
    excerpts: torch.Tensor,
    *,
    num_seqs: int,
    depth: int,
) -> None:
    """Sets a line of int32 `out` for each sequence: the best match's score, and then the drafts.

    The next four are those of `RowTables`. A row of `excerpts` is a length, and that many tokens.
    A match is a place, in the row before `computed` or in its excerpt, that has the row's last
    token and another after it. Of the row's last `depth` tokens, each that is the same there
    scores 1, and 1 more if all later ones are too. So a match survives a changed word. In a tie
    the excerpt wins, and then the latest place.

    A copy that reaches the row's end repeats itself. Past an excerpt's end, and with no match,
    drafts are zeros. They are stored in the row as `Ops.look_up` stores them.
    """
    length = out.shape[1] - 1
    for line, row in zip(out, schedule[:num_seqs, 0].tolist(), strict=False):
        position = int(computed[row])
        history, excerpt = tokens[row, : position + 1], excerpts[row, 1 : 1 + excerpts[row, 0]]
        own_score, own_end = _best_match(history, history[-depth:])
        score, end = _best_match(excerpt, history[-depth:])
        if own_score > score:
            drafts = history[own_end + 1 :][:length].repeat(length)[:length]
        else:
            drafts = excerpt[end + 1 :][: length if score else 0]
        line[0], line[1:] = max(score, own_score), functional.pad(drafts, (0, length - len(drafts)))
        _, known_len, *_ = ints[row].tolist()
        if position >= known_len:
            room = tokens[row, position + 1 :][:length]
            room[:] = line[1 : 1 + len(room)]


def _best_match(text: torch.Tensor, tail: torch.Tensor) -> tuple[int, int]:
    """Its score, which is 0 if there is none, and its last token's index."""
    if len(text) < 2:
        return 0, 0
    windows = functional.pad(text[:-1], (len(tail) - 1, 0), value=-1).unfold(0, len(tail), 1)
    same = (windows == tail).flip(1).int()
    scores = same[:, 0] * (same + same.cumprod(1)).sum(1)
    return int(scores.max()), int((scores == scores.max()).nonzero()[-1])
