"""Where workers run. The engine sees one `Executor`, however many devices stand behind it."""

from typing import Protocol

from paceline.config import EngineArgs
from paceline.messages import AdapterSpec, EngineInfo, TokenMask
from paceline.worker.protocol import PendingResult, StepPlan


class Executor(Protocol):
    info: EngineInfo

    def forward(self, plan: StepPlan) -> None:
        """Launch a step's forward pass, without waiting for it."""

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        """Launch the draw for the last forward pass. The step before it has been read.

        `masks` are by index in the plan's rows.
        """

    def load_adapter(self, slot: int | None, adapter: AdapterSpec) -> None:
        """Read an adapter, and put it in `slot`, if any, for the steps not yet launched.

        A bad adapter raises ModelLoadError, and changes nothing.
        """

    def clear(self) -> None:
        """Forget every row, and any step that was left half done."""

    def shutdown(self) -> None:
        """Give back all memory and threads. Calling it again does nothing."""


def create_executor(args: EngineArgs, replica: int = 0) -> Executor:
    """One device needs no go-between: its worker runs in this process."""
    from paceline.worker.worker import Worker

    return Worker(args)
