"""The process's own memory, around a start and an end."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def collector_paused() -> Iterator[None]:
    """For loading a large library, which makes no garbage but sets off full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # what the program itself froze must stay so
            # This ages the new objects. Left young, they would all be walked at once, twice.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def import_torch() -> None:
    """The import has a thread of its own, because it leaves a frame in a reference cycle.

    That frame would keep every caller's variables alive, so that `del` could not free an `LLM`.
    """
    if "torch" not in sys.modules:
        with collector_paused(), ThreadPoolExecutor(1) as pool:
            pool.submit(import_module, "torch").result()


def trim_heap() -> None:
    """glibc holds on to freed buffers of up to 32 MiB, and loading weights makes many."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
