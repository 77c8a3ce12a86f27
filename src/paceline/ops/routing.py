"""A way to choose experts that `Ops.route` does not have."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from paceline.ops.op import Case, op


def _cases() -> Iterator[Case]:
    logits = (torch.arange(3 * 20).view(3, 20) * 37 % 41 - 20) / 2
    outputs = torch.zeros(3, 3), torch.zeros(3, 3, dtype=torch.int32)
    table, ids = (torch.arange(15).view(5, 3) * 7 % 20).int(), torch.tensor([4, 0, 2]).int()
    for others in ((torch.arange(20) % 3 / 2, None, None), (None, table, ids)):
        yield Case((*outputs, logits, *others), {"scale": 1.5}, in_float32=(0, 2, 3))


@op(cases=_cases)
def route_by_softplus(
    shares: torch.Tensor,
    chosen: torch.Tensor,
    logits: torch.Tensor,
    selection_bias: torch.Tensor | None,
    table: torch.Tensor | None,
    token_ids: torch.Tensor | None,
    *,
    scale: float,
) -> None:
    """Fill `Routed`'s shares and choices. A score is the square root of a float32 logit's softplus.

    A token takes its row of int32 `table`, or else the best by score plus `selection_bias`, the
    lowest index first. Its shares are its scores, made to add up to `scale`.
    """
    scores = functional.softplus(logits).sqrt()
    if table is not None:
        chosen.copy_(table[token_ids])
    else:
        assert selection_bias is not None
        ranked = (scores + selection_bias).argsort(dim=1, descending=True, stable=True)
        chosen.copy_(ranked[:, : chosen.shape[1]])
    own = scores.gather(1, chosen.long())
    shares.copy_(own / (own.sum(1, keepdim=True) + 1e-20) * scale)
