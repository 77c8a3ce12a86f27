"""Moves torch tensors between the ranks of a process group, in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
import torch.distributed as dist


class PeerLost(RuntimeError):
    """An exchange failed, most likely because of what happened to another rank."""


class Activity:
    """Shows another thread whether this rank is getting on, and whether it waits for others."""

    num_exchanges = 0
    is_waiting = False

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        self.is_waiting = True
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
        finally:
            self.is_waiting = False
            self.num_exchanges += 1


class Wire(Protocol):
    """Tensors are contiguous, and peers are numbered within the group."""

    process_group: dist.ProcessGroup
    is_recordable: bool  # whether a device's graph can hold these calls

    def sum(self, x: torch.Tensor) -> None: ...

    def sum_scattered(self, into: torch.Tensor, x: torch.Tensor) -> None:
        """Reduce-scatter: rank r gets the sum of all ranks' r-th runs of rows."""

    def gather(self, parts: torch.Tensor, x: torch.Tensor) -> None:
        """Fill `parts[r]` with rank r's `x`."""

    def swap(
        self, into: torch.Tensor, x: torch.Tensor, incoming: list[int], outgoing: list[int]
    ) -> None:
        """All-to-all: the lists count the consecutive rows from, and for, each rank."""

    def send(self, x: torch.Tensor, peer: int) -> None: ...

    def receive(self, into: torch.Tensor, peer: int) -> None: ...


class DeviceWire:
    """For a backend that works on the device's own queue: NCCL, RCCL or HCCL."""

    is_recordable = True

    def __init__(self, process_group: dist.ProcessGroup, sums_in_order: bool) -> None:
        self.process_group = process_group
        self._sums_in_order = sums_in_order and process_group.size() > 2

    def sum(self, x: torch.Tensor) -> None:
        if self._sums_in_order:
            _sum_in_order(self, x)
        else:
            dist.all_reduce(x, group=self.process_group)

    def sum_scattered(self, into: torch.Tensor, x: torch.Tensor) -> None:
        if self._sums_in_order:
            _scatter_in_order(self, into, x)
        else:
            dist.reduce_scatter_tensor(into, x, group=self.process_group)

    def gather(self, parts: torch.Tensor, x: torch.Tensor) -> None:
        dist.all_gather_into_tensor(parts.view(-1), x.view(-1), group=self.process_group)

    def swap(
        self, into: torch.Tensor, x: torch.Tensor, incoming: list[int], outgoing: list[int]
    ) -> None:
        dist.all_to_all_single(into, x, incoming, outgoing, group=self.process_group)

    def send(self, x: torch.Tensor, peer: int) -> None:
        dist.send(x, group=self.process_group, group_dst=peer)

    def receive(self, into: torch.Tensor, peer: int) -> None:
        dist.recv(into, group=self.process_group, group_src=peer)


class HostWire:
    """For gloo. It uses only sends and receives, which skip gloo's hand-over between threads."""

    is_recordable = False

    def __init__(self, process_group: dist.ProcessGroup, activity: Activity) -> None:
        self.process_group = process_group
        self._activity = activity
        self._rank, self._size = process_group.rank(), process_group.size()

    def sum(self, x: torch.Tensor) -> None:
        _sum_in_order(self, x)

    def sum_scattered(self, into: torch.Tensor, x: torch.Tensor) -> None:
        _scatter_in_order(self, into, x)

    def gather(self, parts: torch.Tensor, x: torch.Tensor) -> None:
        self._trade(parts.unbind(), [x.cpu()] * self._size)

    def swap(
        self, into: torch.Tensor, x: torch.Tensor, incoming: list[int], outgoing: list[int]
    ) -> None:
        self._trade(torch.split(into, incoming), torch.split(x.cpu(), outgoing))

    def send(self, x: torch.Tensor, peer: int) -> None:
        self._exchange({}, {peer: x.cpu()})

    def receive(self, into: torch.Tensor, peer: int) -> None:
        self._exchange({peer: into}, {})

    def _trade(self, into: Sequence[torch.Tensor], parts: Sequence[torch.Tensor]) -> None:
        into[self._rank].copy_(parts[self._rank])
        peers = [peer for peer in range(self._size) if peer != self._rank]
        self._exchange({peer: into[peer] for peer in peers}, {peer: parts[peer] for peer in peers})

    def _exchange(self, into: dict[int, torch.Tensor], parts: dict[int, torch.Tensor]) -> None:
        group = self.process_group
        staged = {
            peer: x if x.is_cpu else torch.empty(x.shape, dtype=x.dtype) for peer, x in into.items()
        }
        with self._activity.exchanging():
            works = [group.recv([x], peer, 0) for peer, x in staged.items() if x.numel()]
            works += [group.send([x], peer, 0) for peer, x in parts.items() if x.numel()]
            for work in works:
                work.wait()
        for peer, x in into.items():
            if x is not staged[peer]:
                x.copy_(staged[peer])


def _sum_in_order(wire: Wire, x: torch.Tensor) -> None:
    """A ring adds in an order that depends on a row's place, and so on the rest of its batch."""
    parts = x.new_empty((wire.process_group.size(), *x.shape))
    wire.gather(parts, x)
    _add_in_order(x, parts)


def _scatter_in_order(wire: Wire, into: torch.Tensor, x: torch.Tensor) -> None:
    parts, counts = torch.empty_like(x), [len(into)] * wire.process_group.size()
    wire.swap(parts, x, counts, counts)
    _add_in_order(into, parts.view(-1, *into.shape))


def _add_in_order(into: torch.Tensor, parts: torch.Tensor) -> None:
    first, *middle, last = parts.unbind()
    total = first.float() if middle else first
    for part in middle:
        total += part
    torch.add(total, last, out=into)
