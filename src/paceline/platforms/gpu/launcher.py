"""The one place that kernels are launched from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Chip:
    """What tile choices depend on."""

    num_processors: int
    shared_memory: int  # bytes that one program may use
    dependent_launch: bool  # programmatic dependent launch and bulk prefetch: Hopper and later


class Launcher:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def run(self, kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
        kernel.run(*args, grid=grid, warmup=False, **settings)

    def chain(self, kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
        """Launch a kernel that calls `await_inputs`, so that it may start before the last ends."""
        if self.chip.dependent_launch:
            self.run(kernel, grid, *args, PDL=True, launch_pdl=True, **settings)
        else:
            self.run(kernel, grid, *args, PDL=False, **settings)
