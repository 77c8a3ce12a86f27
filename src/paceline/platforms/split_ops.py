"""What a platform adds to `Ops` so that a model can be split over several of its devices."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch

from paceline.config.parallel import ALL_GATHER
from paceline.platforms.mixture import Routed
from paceline.platforms.tensors import ExpertWeights, Norm, Tensor

if TYPE_CHECKING:
    from paceline.platforms.collectives import Group


class SplitNorm(NamedTuple):
    """An RMS norm of a run of columns, of which each rank holds a part.

    Ops take one or two with the same `eps`. Their runs are side by side, from the first column.
    """

    norm: Norm  # with this rank's gains
    divisor: int  # the run's mean square is the sum over ranks of their squares / divisor


class ExpertSpread(NamedTuple):
    """Where one layer's experts are."""

    num_experts: int
    top_k: int
    held: tuple[range, ...]  # by rank


class ExpertStep(NamedTuple):
    """All that the choice of a method may depend on. It is the same on every rank."""

    num_tokens: int
    num_ranks: int
    num_experts: int
    top_k: int
    hidden_size: int
    has_adapters: bool


# `Ops.apply_experts` over all ranks. Its last two arguments are the residual, which is the same on
# every rank, as the tokens and the result are, and this rank's term of the shared expert's result.
ExpertMethod: TypeAlias = Callable[
    ["Group", Routed, ExpertWeights, ExpertSpread, Tensor | None, Tensor | None], Tensor
]


class SplitOps:
    """The defaults suit a platform whose tensors are torch's."""

    # Set by `collectives.Ranks.attach`.
    shards: "Group | None" = None  # the ranks that split this stage's layers
    replicas: "Group | None" = None  # all ranks of the replicas that share their experts
    stage_inputs: Tensor = None  # [most tokens, hidden]: where the stage before's results arrive

    def view_in_torch(self, x: Tensor) -> torch.Tensor:
        """The tensor's own memory, for torch calls that take effect in order with the ops."""
        view: torch.Tensor = x
        return view

    def empty_like(self, x: Tensor, *shape: int) -> Tensor:
        """A tensor of `x`'s type, with any contents. It can be made inside `capture`."""
        return x.new_empty(shape)

    def empty_indices(self, x: Tensor, *shape: int) -> Tensor:
        """As `empty_like`, but of int32."""
        return x.new_empty(shape, dtype=torch.int32)

    def reshaped(self, x: Tensor, *shape: int) -> Tensor:
        """A view of the same elements."""
        return x.view(shape)

    def mean_squares(self, x: Tensor, norms: Sequence[SplitNorm]) -> Tensor:
        """float32 [T, runs]: this rank's term of each run's mean square."""
        # In double, the order of additions, which varies with the batch, is lost in rounding.
        runs = _runs(x, norms)
        return torch.stack([(run.double().square().sum(1) / n).float() for run, _, n in runs], 1)

    def normalize_by(self, x: Tensor, norms: Sequence[SplitNorm], means: Tensor) -> Tensor:
        """Normalise the runs in place, given the sum of all ranks' `mean_squares`."""
        for (run, norm, _), mean in zip(_runs(x, norms), means.T, strict=True):
            run.copy_(run * (mean[:, None] + norm.eps).rsqrt() * norm.weight)
        return x

    def pick_expert_method(self, step: ExpertStep) -> str:
        """Attention leaves every token on every rank, so this method needs just one exchange."""
        return ALL_GATHER

    def expert_methods(self) -> dict[str, ExpertMethod]:
        """The platform's own, beyond those in `expert_dispatch`."""
        return {}


def _runs(x: torch.Tensor, norms: Sequence[SplitNorm]) -> Iterator[tuple[torch.Tensor, Norm, int]]:
    for norm, divisor in norms:
        yield x[:, : len(norm.weight)], norm, divisor
        x = x[:, len(norm.weight) :]
