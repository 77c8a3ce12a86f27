"""Device memory that can be given up while its addresses stay, so that graphs outlive a sleep.

Only matrices and caches lie in it. They are made as usual and then moved here, so PyTorch's
allocator needs no hook, and an engine without `enable_sleep_mode` runs none of this.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from paceline.platforms.gpu.driver import Driver
from paceline.platforms.gpu.memory import GpuLayoutOps
from paceline.platforms.gpu.weights import GpuExperts, GpuWeight
from paceline.platforms.mixture import Mixture
from paceline.platforms.ops import Region
from paceline.platforms.tensors import Activation, AttentionSpec
from paceline.platforms.weights import Weights

_ALIGNMENT = 512  # as PyTorch's allocator has it


class Reservation:
    """A run of addresses, handed out from its start, with memory behind those in use."""

    def __init__(self, driver: Driver, device: torch.device, most_bytes: int) -> None:
        self._driver, self._device, self._index = driver, device, device.index or 0
        self._granule = driver.granularity(self._index)
        self._size = _round_up(most_bytes, self._granule)
        self._start = driver.reserve(self._size, self._granule)
        self._used = 0
        self._mappings: list[int] = []  # their sizes, end to end from the start
        self._pinned: int | None = None  # stays after a wake, since pinning is slow

    @property
    def mapped_bytes(self) -> int:
        return sum(self._mappings)

    def allocate(self, size: int) -> torch.types.Storage:
        """The storage owns nothing, and is valid until `close`."""
        offset = _round_up(self._used, _ALIGNMENT)
        if offset + size > self._size:
            raise torch.OutOfMemoryError(f"{offset + size:,} bytes are more than the device has.")
        self._map_up_to(offset + size)
        self._used = offset + size
        return self._storage(offset, size)

    def release(self, keeps_contents: bool) -> None:
        """The device must be idle."""
        if not keeps_contents:
            self._free_pinned()
        elif self._mappings:
            self._pinned = self._pinned or self._driver.allocate_pinned(self._used)
            self._driver.copy_to_host(self._pinned, self._start, self._used)
        while self._mappings:
            size = self._mappings.pop()
            self._driver.unmap(self._start + self.mapped_bytes, size)

    def restore(self) -> None:
        if self._used and not self._mappings:
            self._map_up_to(self._used)
            if self._pinned is not None:
                self._driver.copy_to_device(self._start, self._pinned, self._used)
            else:  # new memory may hold anything, and state blocks begin as zeros
                whole = torch.empty(0, dtype=torch.uint8, device=self._device)
                whole.set_(self._storage(0, self._used), 0, (self._used,), (1,)).zero_()

    def close(self) -> None:
        self.release(keeps_contents=False)
        self._driver.unreserve(self._start, self._size)

    def _storage(self, offset: int, size: int) -> torch.types.Storage:
        address = self._start + offset
        return torch._C._construct_storage_from_data_pointer(address, self._device, size)

    def _map_up_to(self, end: int) -> None:
        if (size := _round_up(end, self._granule) - self.mapped_bytes) > 0:
            place = self._start + self.mapped_bytes, size, self._index
            try:
                self._driver.map(*place)
            except torch.OutOfMemoryError:  # PyTorch may hold free blocks, a trainer's too
                torch.cuda.empty_cache()
                self._driver.map(*place)
            self._mappings.append(size)

    def _free_pinned(self) -> None:
        pinned, self._pinned = self._pinned, None
        if pinned is not None:
            self._driver.free_pinned(pinned)


class SleepingLayoutOps(GpuLayoutOps):
    """Puts what is made inside `holding` into that region's `Reservation`."""

    can_sleep = True
    _reservations: dict[Region, Reservation]

    def reserve_regions(self, driver: Driver, device_bytes: int) -> None:
        """Call it before anything is packed."""
        self._reservations = {
            region: Reservation(driver, self.load_device, device_bytes) for region in Region
        }

    def pack_linear(
        self,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> GpuWeight:
        return self._moved(super().pack_linear(weight, bias, activation))

    def repack_linear(
        self,
        packed: GpuWeight,
        weight: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        with self.holding(None):  # the new copy is soon dropped
            super().repack_linear(packed, weight, bias, activation)

    def pack_experts(self, mixture: Mixture) -> GpuExperts:
        packed = super().pack_experts(mixture)
        return dataclasses.replace(packed, up=self._moved(packed.up), down=self._moved(packed.down))

    def repack_experts(self, packed: GpuExperts, mixture: Mixture) -> None:
        with self.holding(None):
            super().repack_experts(packed, mixture)

    def new_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> Any:
        return self._in_cache(partial(super().new_cache, spec, num_blocks, block_size))

    def new_overlaid_caches(
        self, bundles: Sequence[Sequence[AttentionSpec]], num_blocks: int, block_size: int
    ) -> Any:
        return self._in_cache(partial(super().new_overlaid_caches, bundles, num_blocks, block_size))

    def zeros(self, shape: tuple[int, ...], dtype: type[np.int32] | type[np.float32]) -> Any:
        table = self._in_cache(partial(super().zeros, shape, dtype))
        return table.zero_() if self.region is Region.CACHE else table

    def release_region(self, region: Region, *, keeps_contents: bool) -> None:
        self.synchronize()
        self._reservations[region].release(keeps_contents)
        torch.cuda.empty_cache()

    def restore_region(self, region: Region) -> None:
        self.synchronize()  # which also gives this thread a context
        self._reservations[region].restore()
        self.synchronize()

    def close_regions(self) -> None:
        self.synchronize()
        while self._reservations:
            self._reservations.popitem()[1].close()

    @property
    def region_bytes(self) -> int:
        return sum(one.mapped_bytes for one in self._reservations.values())

    def _moved(self, packed: GpuWeight) -> GpuWeight:
        if self.region is None:
            return packed
        allocate = self._reservations[self.region].allocate
        tensors: dict[str, Any] = {
            name: old.new_empty(0).set_(allocate(old.nbytes), 0, old.shape, old.stride()).copy_(old)
            for name, old in vars(packed).items()
            if isinstance(old, torch.Tensor)
        }
        return dataclasses.replace(packed, **tensors)

    def _in_cache(self, make: Callable[[], Any]) -> Any:
        """What `make` gives: a tensor, or lists of views of one. There is no room for a second."""
        if self.region is not Region.CACHE:
            return make()
        device, self.load_device = self.load_device, torch.device("meta")
        try:
            first = plan = make()
        finally:
            self.load_device = device
        while isinstance(first, list):
            first = first[0]
        storage = self._reservations[Region.CACHE].allocate(first.untyped_storage().nbytes())

        def placed(part: Any) -> Any:
            if isinstance(part, list):
                return list(map(placed, part))
            view = torch.empty(0, dtype=part.dtype, device=device)
            return view.set_(storage, part.storage_offset(), part.shape, part.stride())

        return placed(plan)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
