"""`FixedShapeOps`: ops that run compiled programs, one for each padded shape."""

from abc import abstractmethod
from collections.abc import Callable

from paceline.platforms.ops import Ops


class FixedShapeOps(Ops):
    """A worker shows them a step of every shape at start-up, so that no request waits."""

    @abstractmethod
    def padded_rows(self, count: int) -> int:
        """The bucket that so many tokens or sequences are padded to."""

    @abstractmethod
    def compile_ahead(self, steps: Callable[[], object]) -> None:
        """Compile what `steps` would launch. Only `write` takes effect, and nothing can be read."""
