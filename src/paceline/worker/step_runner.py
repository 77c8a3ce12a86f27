"""What a worker needs of whatever runs its steps."""

from typing import Protocol

from paceline.messages import TokenMask
from paceline.worker.protocol import PendingResult, StepPlan


class StepRunner(Protocol):
    def forward(self, plan: StepPlan) -> None: ...

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult: ...

    def clear(self) -> None: ...
