"""The one place that kernels are launched from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from paceline.platforms.gpu.compiler import Compiler

MOST_SPLIT_TILES = 4096
# Triton's default for fusing a multiplication with an addition differs between versions. It builds
# checks for overflow even when it is not debugging, and then throws them away.
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}


@dataclass(frozen=True)
class Chip:
    """What tile choices depend on."""

    num_processors: int
    shared_memory: int  # bytes that one program may use
    dependent_launch: bool  # programmatic dependent launch and bulk prefetch: Hopper and later
    copies_tiles: bool = False  # into shared memory, from a descriptor (TMA): Hopper and later
    has_gluon: bool = False  # whether the pipelined kernels can run: Hopper alone
    multiplies_bytes: bool = False  # for weights that were made for FP8 or int8 activations
    rounds_activations: bool = False  # to FP8 for all FP8 weights, whatever they were made for
    deterministic: bool = False  # a row's results must not depend on the rest of its batch

    @property
    def has_a100_shared_memory(self) -> bool:
        """Or more. Consumer cards and AMD's have 100 KiB or less."""
        return self.shared_memory >= 160 * 1024

    @property
    def has_hopper_shared_memory(self) -> bool:
        """Or more. The largest tiles need it."""
        return self.shared_memory >= 200 * 1024


class Launcher:
    def __init__(self, chip: Chip, device: str = "cpu") -> None:
        self.chip = chip
        # Counters for programs that share a result. Each kernel leaves them at zero.
        self.arrivals = torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)
        self.compiler: Compiler | None = None

    @property
    def is_compiling(self) -> bool:
        return self.compiler is not None

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Within this, kernels are compiled, side by side, instead of run."""
        with Compiler() as compiler:
            self.compiler = compiler
            try:
                yield
            finally:
                self.compiler = None
            compiler.wait()

    def split_scratch(self, splits: int, sums: int) -> tuple[torch.Tensor | None, ...]:
        """`partials` and `arrivals`, for a product whose `sums` are each shared by `splits`."""
        if splits == 1:
            return None, None
        return self.arrivals.new_empty(splits * sums, dtype=torch.float32), self.arrivals

    def run(self, kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
        self._launch(kernel, grid, args, settings | _OPTIONS)

    def chain(self, kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
        """Launch a kernel that calls `await_inputs`, so that it may start before the last ends."""
        if self.chip.dependent_launch:
            self.run(kernel, grid, *args, PDL=True, launch_pdl=True, **settings)
        else:
            self.run(kernel, grid, *args, PDL=False, **settings)

    def _launch(
        self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], settings: dict[str, Any]
    ) -> None:
        if self.compiler is None:
            kernel.run(*args, grid=grid, warmup=False, **settings)
        else:
            self.compiler.submit(kernel, args, settings)
