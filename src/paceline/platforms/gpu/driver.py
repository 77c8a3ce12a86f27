"""The calls of CUDA's driver that PyTorch does not offer. cuda.h has their contracts.

Each needs a current context, which any of PyTorch's CUDA calls on the same thread leaves.
"""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch

_OUT_OF_MEMORY = 2
_ALLOCATION_PINNED = _LOCATION_DEVICE = 1
_READ_WRITE = 3
_GRANULARITY_RECOMMENDED = 1


class _Properties(ctypes.Structure):  # CUmemAllocationProp
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):  # CUmemAccessDesc
    _fields_ = (("location_type", c_int), ("location_id", c_int), ("flags", c_int))


_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuMemGetAllocationGranularity": (POINTER(c_size_t), POINTER(_Properties), c_int),
    "cuMemAddressReserve": (POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemAddressFree": (c_uint64, c_size_t),
    "cuMemCreate": (POINTER(c_uint64), c_size_t, POINTER(_Properties), c_uint64),
    "cuMemRelease": (c_uint64,),
    "cuMemMap": (c_uint64, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemSetAccess": (c_uint64, c_size_t, POINTER(_Access), c_size_t),
    "cuMemUnmap": (c_uint64, c_size_t),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
}


class Driver:
    """A failure raises torch.OutOfMemoryError or RuntimeError. Addresses are integers."""

    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        for name, arguments in _ARGUMENTS.items():
            getattr(self._library, name).argtypes = arguments

    def granularity(self, device: int) -> int:
        """What the addresses and sizes of mappings must be multiples of."""
        size, what = c_size_t(), byref(_memory_on(device))
        self._call("cuMemGetAllocationGranularity", byref(size), what, _GRANULARITY_RECOMMENDED)
        return size.value

    def reserve(self, size: int, alignment: int) -> int:
        """Addresses with no memory behind them."""
        address = c_uint64()
        self._call("cuMemAddressReserve", byref(address), size, alignment, 0, 0)
        return address.value

    def unreserve(self, address: int, size: int) -> None:
        self._call("cuMemAddressFree", address, size)

    def map(self, address: int, size: int, device: int) -> None:
        """Put new memory behind reserved addresses. It lasts until they are unmapped."""
        handle = c_uint64()
        self._call("cuMemCreate", byref(handle), size, byref(_memory_on(device)), 0)
        try:
            self._call("cuMemMap", address, size, 0, handle, 0)
        finally:
            self._call("cuMemRelease", handle)
        try:
            access = _Access(_LOCATION_DEVICE, device, _READ_WRITE)
            self._call("cuMemSetAccess", address, size, byref(access), 1)
        except BaseException:
            self.unmap(address, size)
            raise

    def unmap(self, address: int, size: int) -> None:
        """Exactly what one `map` covered. The device must be idle."""
        self._call("cuMemUnmap", address, size)

    def allocate_pinned(self, size: int) -> int:
        address = c_void_p()
        self._call("cuMemHostAlloc", byref(address), size, 0)
        return address.value or 0

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def pin(self, address: int, size: int) -> None:
        self._call("cuMemHostRegister_v2", address, size, 0)

    def unpin(self, address: int) -> None:
        self._call("cuMemHostUnregister", address)

    def copy_to_host(self, target: int, source: int, size: int) -> None:
        """With pinned memory, this and the next return when the copy is complete."""
        self._call("cuMemcpyDtoH_v2", target, source, size)

    def copy_to_device(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyHtoD_v2", target, source, size)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"CUDA's {name} failed: {(text.value or b'unknown error').decode()}.")


@functools.cache
def cuda_driver() -> Driver:
    return Driver("libcuda.so.1")


def _memory_on(device: int) -> _Properties:
    return _Properties(_ALLOCATION_PINNED, 0, _LOCATION_DEVICE, device)
