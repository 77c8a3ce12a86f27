"""Ends a layer whose results are normed before they join the residual stream, as in Gemma 4."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from paceline.ops.op import Case, op


def _cases() -> Iterator[Case]:
    """Multiples of 1/8, which every type holds exactly. All are positive, so nothing cancels."""

    def values(*shape: int, step: int) -> torch.Tensor:
        return (torch.arange(torch.Size(shape).numel()).reshape(shape) * step % 23 + 1) / 8

    for width, run, count in ((1100, 1100, 1), (1100, 1100, 2), (66, 22, 1)):
        x, *branches = (values(3, width, step=step) for step in (5, 7, 11)[: 1 + count])
        factors = values((2 * count - 1) * run + 1, step=3)
        yield Case((x, factors, *branches), {"run": run, "eps": 0.5}, in_float32=[1])


@op(cases=_cases)
def add_branches(
    x: torch.Tensor, factors: torch.Tensor, *branches: torch.Tensor, run: int, eps: float
) -> None:
    """x = (x + norm(y)) * scalar, where y is the one branch, or the sum of two normed ones.

    The norms are RMS, over each `run` of columns. The vector `factors` has the gain of the norm of
    y, then those of two branches, and then the scalar.
    """
    size = (2 * len(branches) - 1) * run
    gains, scalar = factors[:size].float().view(-1, run), factors[size].float()

    def norm(y: torch.Tensor, index: int) -> torch.Tensor:
        return functional.rms_norm(y.float().reshape(-1, run), (run,), gains[index], eps)

    y = branches[0] if len(branches) == 1 else norm(branches[0], 1) + norm(branches[1], 2)
    x.copy_((x + norm(y, 0).view(x.shape)) * scalar)
