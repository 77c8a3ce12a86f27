"""What a source of drafts must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from paceline.platforms.ops import Ops
from paceline.platforms.tensors import BatchShape, LayerCache, RowTables, Tensor

if TYPE_CHECKING:
    from paceline.worker.protocol import StepPlan

# Waits for the drafts, by index in the step. A sequence that is left out has zeros.
PendingDrafts: TypeAlias = Callable[[], dict[int, list[int]]]


class Pass(Protocol):
    def __call__(self, shape: BatchShape, *, is_uniform: bool = False) -> Tensor: ...


@dataclass(frozen=True)
class Context:
    """What a worker lends to speculation."""

    ops: Ops
    tables: RowTables  # the target's
    num_rows: int
    caches: list[LayerCache]  # for the drafter's layers, in block tables that keep every block
    record: Callable[[Callable[[BatchShape], Tensor]], Pass]  # runs a pass from graphs, if it can
    target_caches: list[LayerCache]


class Proposer(ABC):
    """Drafts can be anything: they decide how fast a sequence goes, and never what it says."""

    reads_final_states = False

    def begin_step(self, plan: "StepPlan") -> None:  # noqa: B027
        """Called before the target's forward pass, with the row tables up to date."""

    def take_final_states(self, states: Tensor) -> None:  # noqa: B027
        """Called after it with all of its results, if `reads_final_states`."""

    @abstractmethod
    def propose(self, plan: "StepPlan", last_tokens: Callable[[], Tensor]) -> PendingDrafts:
        """Store `plan.proposals` drafts in each row, after the token at its `computed`.

        `last_tokens` gives int32 [S]: the index in the step of each sequence's last token that
        was not rejected.
        """

    def matches(self) -> dict[int, int]:
        """For the drafts that were last waited for, how well their source matched, if it knows."""
        return {}

    def clear(self) -> None:  # noqa: B027
        """Forget every row, and any step that was left half done."""
