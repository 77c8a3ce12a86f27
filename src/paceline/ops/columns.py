"""Ops that edit each token's activations in place."""

from collections.abc import Iterator

import torch

from paceline.ops.op import Case, op


def _activations(rows: int, columns: int) -> torch.Tensor:
    """Multiples of 1/4 from -8 to 8, which every type holds exactly."""
    return (torch.arange(rows * columns).reshape(rows, columns) * 37 % 65 - 32) / 4


def _clamp_cases() -> Iterator[Case]:
    yield Case((_activations(5, 70),), {"limit": 2.5})


@op(cases=_clamp_cases)
def clamp(x: torch.Tensor, *, limit: float) -> None:
    """Keep each element of `x` within plus and minus `limit`."""
    x.clamp_(-limit, limit)


def _keep_columns_cases() -> Iterator[Case]:
    choices = torch.tensor([4, -1, 0, 2, 1], dtype=torch.int32)
    yield Case((_activations(4, 50), choices), {"width": 10})


@op(cases=_keep_columns_cases)
def keep_columns(x: torch.Tensor, choices: torch.Tensor, *, width: int) -> None:
    """Zero all of row t but its `choices[t]`-th run of `width` columns.

    `choices` is int32, and may be longer than `x`; -1 keeps nothing.
    """
    runs = torch.arange(x.shape[1], device=x.device) // width
    x.masked_fill_(runs != choices[: len(x), None], 0)
