"""One XLA device: compiles each signature once, and launches it over cells."""

import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from paceline.platforms.tpu.cells import Cell, Program, Signature, array_of
from paceline.process.host import HostMemory, MemoryUsage

logger = logging.getLogger(__name__)

_MAX_COMPILER_THREADS = 8  # a large model's step takes gigabytes to compile


class Executable:
    def __init__(self, signature: Signature, sharding: Any) -> None:
        self.signature = signature
        leaves = [jax.ShapeDtypeStruct(*kind, sharding=sharding) for kind in signature.types]
        self._traced = signature.program.jitted.trace(
            *signature.structure.unflatten(leaves), **dict(signature.settings)
        )
        self.results = [jax.ShapeDtypeStruct(r.shape, r.dtype) for r in self._traced.out_info]
        self.compiled: Any = None

    def compile(self) -> None:
        if self.compiled is None:
            self.compiled = self._traced.lower().compile()


@dataclass
class DryRun:
    """What a stretch of calls would launch, and the most that their results would hold."""

    executables: set[Executable] = field(default_factory=set)
    live_bytes: int = 0
    peak_bytes: int = 0

    def hold(self, cell: Cell) -> None:
        size = cell.array.size * cell.array.dtype.itemsize
        self._count(size)
        weakref.finalize(cell, self._count, -size)

    def _count(self, change: int) -> None:
        self.live_bytes += change
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


class Device:
    def __init__(self, target: Any) -> None:
        self.target = target
        self.is_tpu: bool = target.platform == "tpu"
        self.dry_run: DryRun | None = None
        # While a graph is recorded, this takes the place of every launch.
        self.recorder: Callable[[Executable, Sequence[Any]], list[Cell]] | None = None
        self.is_warm = False  # whether every shape should have been compiled by now
        self._sharding = jax.sharding.SingleDeviceSharding(target)
        self._executables: dict[Signature, Executable] = {}
        self._latest: Any = None
        self._host = HostMemory()
        self._is_host: bool = target.platform == "cpu"
        self._used_at_start = 0 if self._is_host else self._chip_memory()[1]

    def put(self, values: np.ndarray) -> Cell:
        """`values` must never change: the transfer may be late, or share their memory."""
        with _memory_errors():
            return Cell(jax.device_put(values, self._sharding))

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Cell:
        with _memory_errors():
            return Cell(jnp.zeros(shape, dtype, device=self._sharding))

    def run(self, program: Program, *arguments: Any, **settings: Any) -> list[Cell]:
        """Returns the results that replace no argument."""
        return self.launch(*self.bind(program, *arguments, **settings))

    def bind(
        self, program: Program, *arguments: Any, **settings: Any
    ) -> tuple[Executable, list[Any]]:
        """The executable for a call, perhaps not compiled yet, and the leaves to launch it on."""
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((array.shape, array.dtype) for array in map(array_of, leaves))
        signature = Signature(program, structure, types, tuple(settings.items()))
        if (executable := self._executables.get(signature)) is None:
            executable = self._executables[signature] = Executable(signature, self._sharding)
        return executable, leaves

    def launch(self, executable: Executable, leaves: Sequence[Any]) -> list[Cell]:
        if self.recorder is not None:
            return self.recorder(executable, leaves)
        if self.dry_run is None:
            return self.execute(executable, leaves)
        self.dry_run.executables.add(executable)
        cells = list(map(Cell, executable.results[executable.signature.program.updates :]))
        for cell in cells:
            self.dry_run.hold(cell)
        return cells

    def execute(self, executable: Executable, leaves: Sequence[Any]) -> list[Cell]:
        """Launch, even in a dry run."""
        program, structure, *_ = executable.signature
        if executable.compiled is None and self.is_warm:
            logger.warning("A step waits while XLA compiles %s for a new shape.", program.name)
        updated, results = leaves[: program.updates], ()
        try:
            with _memory_errors():
                executable.compile()
                results = executable.compiled(*structure.unflatten(map(array_of, leaves)))
            self._refill(updated, results)
        except BaseException:
            self._refill(updated, results)
            raise
        cells = list(map(Cell, results[program.updates :]))
        self._latest = [*updated, *cells][0]
        return cells

    def run_dry(self, steps: Callable[[], object]) -> DryRun:
        """Compile what `steps` would launch, several programs at a time."""
        self.dry_run = dry_run = DryRun()
        try:
            steps()
        finally:
            self.dry_run = None
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILER_THREADS))
        try:
            with _memory_errors():
                list(pool.map(Executable.compile, dry_run.executables))
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C waits for no more of them
        return dry_run

    def memory_usage(self) -> MemoryUsage:
        if self._is_host:
            return self._host.usage()
        total, used = self._chip_memory()
        return MemoryUsage(total, total - used, max(used - self._used_at_start, 0))

    def synchronize(self) -> None:
        if self._latest is not None and not self._latest.array.is_deleted():
            self._latest.array.block_until_ready()

    def close(self) -> None:
        self._executables.clear()
        self._latest = None

    def _refill(self, cells: Sequence[Cell], results: Sequence[Any]) -> None:
        """Ctrl-C can lose a launch's results once its arguments are donated.

        Zeros then take their place: after an interrupted step, the engine forgets every request.
        """
        for index, cell in enumerate(cells):
            if results:
                cell.array = results[index]
            elif cell.array.is_deleted():
                cell.array = self.zeros(cell.array.shape, cell.array.dtype).array

    def _chip_memory(self) -> tuple[int, int]:
        stats = self.target.memory_stats()
        return stats["bytes_limit"], stats["bytes_in_use"]


@contextmanager
def _memory_errors() -> Iterator[None]:
    """Gives a full device the error that the worker knows from every other platform."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if str(error).startswith("RESOURCE_EXHAUSTED"):
            raise torch.OutOfMemoryError(str(error).splitlines()[0]) from error
        raise
