"""Returns to the system the memory that the C allocator has kept."""

import ctypes


def trim_heap() -> None:
    """glibc holds on to freed buffers of up to 32 MiB, and loading weights makes many."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
