"""Compiles the kernels of a warm-up on all cores.

A sixth of a compilation holds Python's lock, so threads alone cannot fill many cores. A few
compilations run in this process. Each other one runs in a child, which leaves the kernel in
Triton's cache on disk.
"""

import copy
import io
import pickle
import pkgutil
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import torch
import triton

# Triton would import this at its first compilation, where two threads could deadlock.
import triton.experimental.gluon

from paceline.process.child import Child, ProcessContext
from paceline.process.heap import collector_paused
from paceline.process.host import usable_cores

_MOST_AT_ONCE = 16  # a child takes about 220 MiB
_MOST_IN_PROCESS = 2


class Compiler(ExitStack):
    """A context manager. Compilations that are left when it exits are finished first."""

    def __init__(self, most_in_process: int = _MOST_IN_PROCESS) -> None:
        super().__init__()
        self._driver = triton.runtime.driver.active
        self._device = torch.cuda.current_device()
        self._jobs: dict[object, Future[None]] = {}
        self._asked: list[object] = []  # the key of each launch, in order
        self._patterns: set[tuple[object, ...]] = set()  # the keys that each block first asked for
        self._is_repeat: dict[object, bool] = {}  # by block
        self._places_in_process = threading.Semaphore(most_in_process)
        self._idle: list[Child[bool]] = []
        self.callback(self._end_children)
        # Triton's cache of kernels keeps this object for good, and blocks hold weights.
        for held in (self._asked, self._patterns, self._is_repeat):
            self.callback(held.clear)
        self.enter_context(collector_paused())
        self._pool = self.enter_context(ThreadPoolExecutor(min(usable_cores(), _MOST_AT_ONCE)))

    def submit(self, kernel: Any, args: tuple[Any, ...], settings: dict[str, Any]) -> None:
        # No kernel specialises on a run-time number, so types and constants tell variants apart.
        variant = (
            arg if param.is_constexpr else getattr(arg, "dtype", type(arg))
            for param, arg in zip(kernel.params, args, strict=False)
        )
        key = kernel.fn, *variant, *settings.items()
        self._asked.append(key)
        if key not in self._jobs:
            # A copy shares the kernel's compiled variants and its hash, once the kernel has them.
            _ = kernel.device_caches[self._device], kernel.cache_key
            stand_in = copy.copy(kernel)
            stand_in.compile = self._compile_source
            self._jobs[key] = self._pool.submit(self._prepare, stand_in, args, settings)

    def run_block(self, block: Callable[..., torch.Tensor], x: torch.Tensor, step: object) -> Any:
        """A block that first asked for just what another had is left out of later steps."""
        if self._is_repeat.get(block):
            return x
        start, x = len(self._asked), block(x, step)
        if block not in self._is_repeat:
            pattern = tuple(self._asked[start:])
            self._is_repeat[block] = pattern in self._patterns
            self._patterns.add(pattern)
        return x

    def wait(self) -> None:
        for job in self._jobs.values():
            job.result()

    def _prepare(self, kernel: Any, args: tuple[Any, ...], settings: dict[str, Any]) -> None:
        with torch.cuda.device(self._device):
            compiled = kernel.warmup(*args, grid=(1,), **settings)
            self._driver.launcher_cls(compiled.src, compiled.metadata)  # builds its C stub

    def _compile_source(self, source: Any, **options: Any) -> Any:
        """Takes the place of `triton.compile`."""
        if self._places_in_process.acquire(blocking=False):
            try:
                return triton.compile(source, **options)
            finally:
                self._places_in_process.release()
        probe = copy.copy(source)
        probe.make_ir = _refuse  # the first stage, which a cached kernel skips
        with suppress(_NotCached):
            return triton.compile(probe, **options)
        with suppress(OSError):
            self._compile_in_child(source, options)
        return triton.compile(source, **options)  # it compiles whatever the child could not

    def _compile_in_child(self, source: Any, options: dict[str, Any]) -> None:
        job = io.BytesIO()
        _KernelPickler(job).dump((source, source.hash(), options))
        try:
            child = self._idle.pop()
        except IndexError:
            child = Child("paceline.platforms.gpu.compiler_main", bool, ProcessContext.now())
        try:
            child.channel.send(job.getvalue())
            child.channel.receive_all(wait=True)
        finally:
            self._idle.append(child)

    def _end_children(self) -> None:
        for child in self._idle:
            child.hang_up()
        for child in self._idle:
            child.wait_until_gone()
            child.channel.close()


class _NotCached(Exception):
    pass


def _refuse(*_: object) -> None:
    raise _NotCached


class _KernelPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.JITFunction):
            return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__qualname__}",)
        return NotImplemented
