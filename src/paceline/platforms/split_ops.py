"""What a platform adds to `Ops` so that a model can be split over several of its devices."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch

from paceline.config.parallel import ALL_GATHER
from paceline.platforms.tensors import ExpertWeights, Norm, Tensor

if TYPE_CHECKING:
    from paceline.platforms.collectives import Group


class Routed(NamedTuple):
    """Tokens on their way to experts."""

    x: Tensor  # [T, hidden], normalised
    chosen: Tensor  # int32 [T, top_k]: numbered among all of the layer's experts; -1 for none
    shares: Tensor  # float32 [T, top_k]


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


# Gives x + mixture(norm(x)), perhaps in place. `x` and the result are the same on every rank.
ExpertMethod: TypeAlias = Callable[["Group", Tensor, ExpertWeights, Norm, ExpertSpread], Tensor]


class SplitOps:
    """The defaults suit a platform whose tensors are torch's."""

    # Set by `collectives.Ranks.attach`.
    shards: "Group | None" = None  # the ranks that split this stage's layers
    stage_inputs: Tensor = None  # [most tokens, hidden]: where the stage before's results arrive

    def view_in_torch(self, x: Tensor) -> torch.Tensor:
        """The tensor's own memory, for torch calls that take effect in order with the ops."""
        view: torch.Tensor = x
        return view

    def empty_like(self, x: Tensor, *shape: int) -> Tensor:
        """A tensor of `x`'s type, with any contents. It can be made inside `capture`."""
        return x.new_empty(shape)

    def route(self, x: Tensor, experts: ExpertWeights, *, norm: Norm) -> Routed:
        """The first half of `mix_experts`. It leaves `x` as it is."""
        raise NotImplementedError(f"{type(self).__name__} cannot split experts")

    def apply_experts(
        self, routed: Routed, experts: ExpertWeights, held: range, *, residual: Tensor | None
    ) -> Tensor:
        """The second half, perhaps in place of `residual`, for a rank that has only `held`.

        `experts` was packed from the whole router and those experts. Other choices add nothing,
        and a token that chose none of them may hold anything.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot split experts")

    def pick_expert_method(self, step: ExpertStep) -> str:
        """Attention leaves every token on every rank, so this method needs just one exchange."""
        return ALL_GATHER

    def expert_methods(self) -> dict[str, ExpertMethod]:
        """The platform's own, beyond those in `expert_dispatch`."""
        return {}
