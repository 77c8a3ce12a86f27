"""What ranks do together, on a platform's tensors and in order with its ops."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist

from paceline.config.parallel import ALONE, Place
from paceline.platforms.ops import Ops
from paceline.platforms.split_ops import SplitNorm
from paceline.platforms.tensors import Tensor
from paceline.platforms.wires import Activity, DeviceWire, HostWire, Wire

# Long, since one rank may be downloading. The executor notices a stuck rank, and can name it.
_TIMEOUT = timedelta(days=1)


class Group:
    """Ranks that all make the same calls, with the same shapes. A graph can hold each call."""

    def __init__(self, ops: Ops, wire: Wire) -> None:
        self.ops, self.wire, self.process_group = ops, wire, wire.process_group
        self.rank, self.size = self.process_group.rank(), self.process_group.size()

    def sum(self, x: Tensor) -> Tensor:
        """In place. Every rank gets the same bits."""
        self.in_torch(self.wire.sum, x)
        return x

    def gather_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Side by side, the first `widths[r]` columns of each rank's `x`."""

        def gather(out: torch.Tensor, parts: torch.Tensor, x: torch.Tensor) -> None:
            self.wire.gather(parts, x)
            for columns, part in zip(torch.split(out, list(widths), 1), parts, strict=True):
                columns.copy_(part[:, : columns.shape[1]])

        out = self.ops.empty_like(x, x.shape[0], sum(widths))
        self.in_torch(gather, out, self.ops.empty_like(x, self.size, *x.shape), x)
        return out

    def own_rows(self, x: Tensor) -> Tensor:
        """A copy of this rank's run of rows. Repeats of the last row make all runs equally long."""
        count = -(-x.shape[0] // self.size)

        def copy(out: torch.Tensor, x: torch.Tensor) -> None:
            rows = x[self.rank * count : (self.rank + 1) * count]
            out[: len(rows)].copy_(rows)
            out[len(rows) :].copy_(x[-1:].expand(count - len(rows), -1))

        out = self.ops.empty_like(x, count, x.shape[1])
        self.in_torch(copy, out, x)
        return out

    def gather_rows(self, x: Tensor, count: int) -> Tensor:
        """Undoes `own_rows`, for a matrix of `count` rows."""

        def gather(out: torch.Tensor, x: torch.Tensor) -> None:
            self.wire.gather(out.view(self.size, *x.shape), x)

        out = self.ops.empty_like(x, self.size * x.shape[0], x.shape[1])
        self.in_torch(gather, out, x)
        return self.ops.first_rows(out, count)

    def normalize(self, x: Tensor, norms: Sequence[SplitNorm]) -> Tensor:
        """In place, with one exchange for all the norms."""
        return self.ops.normalize_by(x, norms, self.sum(self.ops.mean_squares(x, norms)))

    def duplicate(self) -> dist.ProcessGroup:
        """Another process group of the same ranks, for a kernel that needs one to itself."""
        ranks = dist.get_process_group_ranks(self.process_group)
        backend = dist.get_backend(self.process_group)
        made: dist.ProcessGroup = dist.new_group(
            ranks, _TIMEOUT, backend, use_local_synchronization=True
        )
        return made

    def in_torch(self, call: Callable[..., object], *tensors: Tensor) -> None:
        """Call with torch's views of the tensors. The call must not make the host wait."""
        if self.wire.is_recordable:
            call(*map(self.ops.view_in_torch, tensors))
        else:
            self.ops.run_in_torch(call, *tensors)


class Ranks:
    """All ranks of one engine. It takes over the default process group, unless launched."""

    def __init__(self, place: Place, backend: str, sums_in_order: bool) -> None:
        self.place, self.activity = place, Activity()
        self.waits_on_host = backend == "gloo"  # a call returns only when the others have made it
        self._ops: Ops | None = None
        self._replicas: Wire | None = None
        self._backend, self._sums_in_order = backend, sums_in_order
        self._shards: Wire | None
        self._stages: Wire | None
        self._everyone: dist.ProcessGroup | None = None  # None is the default group
        if place.is_launched:
            self._join_launched()
            return
        _choose_interface(place.address, backend)
        with self.activity.exchanging(), _starting_batch_threads(backend):
            store, size = _open_store(place), place.num_ranks
            dist.init_process_group(
                "gloo", store=store, rank=place.rank, world_size=size, timeout=_TIMEOUT
            )
            shards, stages = place.num_shards, range(0, size, place.num_shards)
            self._shards = self._join([range(first, first + shards) for first in stages])
            if place.num_replicas > 1:
                self._replicas, self._stages = self._join([range(size)]), None
            else:
                self._stages = self._join([range(first, size, shards) for first in range(shards)])

    def attach(self, ops: Ops, most_tokens: int, hidden_size: int) -> None:
        """Give `ops` what a split model needs. A backend sets up its buffers at first use."""
        self._ops, probe = ops, ops.pack_activations(torch.zeros(1, hidden_size))
        if self._shards is not None:
            ops.shards = Group(ops, self._shards)
            ops.shards.sum(probe)
        if self._replicas is not None:
            ops.replicas = Group(ops, self._replicas)
            ops.replicas.sum(probe)
        if self.place.stage > 0:
            ops.stage_inputs = ops.pack_activations(torch.zeros(most_tokens, hidden_size))
            self.receive(1)
        if not self.place.is_last_stage:
            self.send_on(probe, 1)

    def send_on(self, x: Tensor, count: int) -> None:
        """The first rows go to the next stage. No graph may be recording."""
        assert self._stages is not None and self._ops is not None
        self._stages.send(self._ops.view_in_torch(x)[:count], self.place.stage + 1)

    def receive(self, count: int) -> None:
        """Fill the first rows of `stage_inputs`. No graph may be recording."""
        assert self._stages is not None and self._ops is not None
        rows = self._ops.view_in_torch(self._ops.stage_inputs)[:count]
        self._stages.receive(rows, self.place.stage - 1)

    def least(self, *values: int) -> list[int]:
        """Each value's minimum over all ranks."""
        tensor = torch.tensor(values)
        with self.activity.exchanging():
            dist.all_reduce(tensor, dist.ReduceOp.MIN, self._everyone)
        return tensor.tolist()

    def close(self) -> None:
        """Graphs that hold collectives must have been dropped."""
        if self._ops is not None:
            self._ops.shards = self._ops.replicas = None
        shards, self._ops, self._shards, self._stages = self._shards, None, None, None
        self._replicas = None
        if not self.place.is_launched:
            dist.destroy_process_group()
        elif shards is not None and dist.is_initialized():
            for group in (shards.process_group, self._everyone):
                dist.destroy_process_group(group)

    def _join_launched(self) -> None:
        """The launcher's processes may hold several engines. All of them make every group."""
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        own_group = partial(dist.new_subgroups, self.place.num_ranks, timeout=_TIMEOUT)
        self._everyone, shards = own_group(backend="gloo")[0], own_group(backend=self._backend)[0]
        self._shards, self._stages = self._wire(shards), None

    def _join(self, groups: list[range]) -> Wire | None:
        """Every rank must make every group."""
        if len(groups[0]) == 1:
            return None
        made = [dist.new_group(list(ranks), _TIMEOUT, self._backend) for ranks in groups]
        [own] = [one for one, ranks in zip(made, groups, strict=True) if self.place.rank in ranks]
        return self._wire(own)

    def _wire(self, group: dist.ProcessGroup) -> Wire:
        if self._backend == "gloo":
            return HostWire(group, self.activity)
        return DeviceWire(group, self._sums_in_order)


@contextmanager
def _starting_batch_threads(backend: str) -> Iterator[None]:
    """Threads that start within this get SCHED_BATCH, so that waking them preempts nothing.

    gloo's thread spins on a lock that a sender holds, so it must not preempt the sender.
    """
    is_usual = hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    with ExitStack() as stack:
        if backend == "gloo" and is_usual:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _open_store(place: Place) -> Any:
    if not place.store.startswith("tcp://"):
        store = dist.FileStore(place.store, place.num_ranks)  # type: ignore[attr-defined]
        store.set_timeout(_TIMEOUT)
        return store
    host, _, port = place.store.removeprefix("tcp://").rpartition(":")
    return dist.TCPStore(  # type: ignore[attr-defined]
        host,
        int(port),
        is_master=place.rank == 0,
        timeout=_TIMEOUT,
        master_listen_fd=place.store_descriptor,  # on its own, it listens on every interface
    )


def _choose_interface(address: str, backend: str) -> None:
    """Backends otherwise listen wherever the host's name leads. A cluster's own choice stands."""
    for name, entries in psutil.net_if_addrs().items():
        if any(one.address == address for one in entries):
            for variable in ("GLOO_SOCKET_IFNAME", f"{backend.upper()}_SOCKET_IFNAME"):
                if address == ALONE.address or variable not in os.environ:
                    os.environ[variable] = name
