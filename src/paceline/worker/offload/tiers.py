"""Sizes a rank's host memory, and carries out the engine's transfers."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from paceline.config import EngineArgs
from paceline.console.units import format_bytes
from paceline.exceptions import ConfigError
from paceline.platforms.collectives import Ranks
from paceline.platforms.copier import Copy, Copying, host_blocks, host_stride
from paceline.platforms.ops import Ops
from paceline.process.host import HostMemory
from paceline.process.lanes import Lanes
from paceline.worker.memory import CachePlanner
from paceline.worker.offload.store import Store, entry_bytes
from paceline.worker.protocol import Blocks, Entry, Outcomes, StoreJob, Transfers

_GIB = 2**30
_BUFFER_BYTES = _GIB  # of host memory, for a store with no host tier before it
_LEAST_ENTRIES = 4  # of the largest, in host memory: half of it may be waiting for the disk
_DEFAULT_STORE_GIB = 32
_DISK_THREADS = 4  # for reading, and as many for writing
_CLOSING_S = 1.0  # for the writes that are under way


class Tiers:
    """Make it before the profile run, so that its buffer on the device is counted.

    There is a pool of KV blocks, and with recurrent layers a second one of state blocks.
    """

    def __init__(
        self, args: EngineArgs, ops: Ops, cache: CachePlanner, ranks: Ranks | None
    ) -> None:
        self._args, self._ops = args, ops
        self._block_bytes = cache.pool_block_bytes
        widths = max(group.num_tables for group in cache.groups), 1
        self._widths = widths[: len(self._block_bytes)]
        self.host_blocks = self._count_host_blocks(ranks)
        self._store_limit = int((args.kv_store_size or _DEFAULT_STORE_GIB) * _GIB)
        largest = max(size * n for size, n in zip(self._block_bytes, self._widths, strict=True))
        if args.kv_store is not None and self._store_limit < entry_bytes(largest):
            raise ConfigError(
                f"kv_store_size is {format_bytes(self._store_limit)}, but one entry of this "
                f"model takes {format_bytes(entry_bytes(largest))}. Raise it."
            )
        self.copier = ops.new_copier(self._block_bytes)
        self._store: Store | None = None
        self._lanes: dict[str, Lanes] = {}  # by a job's verb
        self._saves: deque[tuple[int, Copying]] = deque()  # by number, until they are done
        self._jobs: dict[int, Copying | Future[list[bool]]] = {}

    def attach(self, memory: Sequence[tuple[Any, int]]) -> list[list[int]]:
        """Takes each pool's tensors and number of blocks. Returns the sizes of a block's parts."""
        self._memory = memory = memory[: len(self._block_bytes)]  # spans are only addresses
        spans = [self._ops.block_spans(tensors, count) for tensors, count in memory]
        layout = [[span.stride for span in own] for own in spans]
        if [*map(sum, layout)] != self._block_bytes:
            raise ConfigError(
                f"The cache of {self._args.model} is not laid out in whole blocks, so it cannot "
                "be offloaded. Leave out kv_offloading_size and kv_store."
            )
        self._hosts: list[np.ndarray] = [*map(host_blocks, self.host_blocks, self._block_bytes)]
        self.copier.attach(spans, self._hosts)
        return layout

    def open_store(self, identity: bytes) -> None:
        assert self._args.kv_store is not None
        self._store = Store(self._args.kv_store, self._store_limit, identity)
        writers = Lanes("paceline-store", _DISK_THREADS)
        self._lanes = {
            "find": Lanes("paceline-store"),  # a request waits for it, so it queues behind nothing
            "read": Lanes("paceline-store", _DISK_THREADS),
            "write": writers,
            "touch": writers,
        }

    def start(self, transfers: Transfers) -> None:
        """Call it before the forward pass of the step that it came with, if any."""
        if transfers.number == 0:  # the engine has forgotten who holds which block
            self.synchronize()
            self._saves.clear()
        saves = self._saves
        while saves and saves[0][1].done():
            saves.popleft()[1].result()
        if transfers.saves:
            saves.append((transfers.number, self._copy(transfers.saves, to_host=True)))
        for number, saving in saves:
            if number == transfers.awaited:
                self.copier.hold_device(saving)
        for job_id, blocks in transfers.loads.items():
            self._jobs[job_id] = self._copy(blocks, to_host=False)
        for job_id, job in transfers.store_jobs.items():
            last_save = saves[-1][1] if saves else None
            self._jobs[job_id] = self._lanes[job.verb].submit(self._use_store, job, last_save)

    def take_outcomes(self) -> Outcomes:
        done = [job_id for job_id, job in self._jobs.items() if job.done()]
        return {job_id: self._jobs.pop(job_id).result() or [] for job_id in done}

    def synchronize(self) -> None:
        self.copier.synchronize()
        wait(self._disk_work())

    def close(self) -> None:
        wait(self._disk_work(), _CLOSING_S)
        for job in self._jobs.values():
            if isinstance(job, Future):
                job.cancel()
        for lanes in self._lanes.values():
            lanes.close()
        self.copier.close()
        self._memory = ()

    def describe(self) -> str:
        sizes = zip(self.host_blocks, self._block_bytes, strict=True)
        text = f"{format_bytes(sum(n * host_stride(size) for n, size in sizes))} of host memory"
        if self._args.tensor_parallel_size * self._args.pipeline_parallel_size > 1:
            text += " a rank"
        if self._args.kv_store is not None:
            text += f", and up to {format_bytes(self._store_limit)} in {self._args.kv_store}"
        return text

    def _copy(self, blocks: list[Blocks], to_host: bool) -> Copying:
        return self.copier.copy([Copy(*one) for one in blocks], to_host=to_host)

    def _disk_work(self) -> list[Future[None]]:
        return [future for lanes in self._lanes.values() for future in lanes.catch_up()]

    def _use_store(self, job: StoreJob, last_save: Copying | None) -> list[bool]:
        store, entries = self._store, job.entries
        assert store is not None
        keys = [bytes([entry.pool]) + entry.key for entry in entries]
        if job.verb in ("find", "touch"):
            return store.touch(keys, [entry.is_required for entry in entries])
        if last_save is not None:  # it fills these host blocks, or did for their last owner
            last_save.result()
        if job.verb == "read":
            for entry in entries:
                self.copier.wait_until_writable(entry.pool, entry.on_host)
        use = store.read if job.verb == "read" else store.write
        return [use(key, self._parts(entry)) for key, entry in zip(keys, entries, strict=True)]

    def _parts(self, entry: Entry) -> list[memoryview]:
        host, size = self._hosts[entry.pool], self._block_bytes[entry.pool]
        return [host[block, :size].data for block in entry.on_host]

    def _count_host_blocks(self, ranks: Ranks | None) -> tuple[int, ...]:
        """Each rank has an equal share of the memory, and each pool an equal share of that."""
        args, strides = self._args, [*map(host_stride, self._block_bytes)]
        num_ranks = ranks.place.num_ranks if ranks else 1
        num_shares = num_ranks * len(strides)
        largest = max(stride * width for stride, width in zip(strides, self._widths, strict=True))
        least = _LEAST_ENTRIES * largest * num_shares
        size = int((args.kv_offloading_size or 0) * _GIB) or max(_BUFFER_BYTES, least)
        if size < least:
            raise ConfigError(
                f"kv_offloading_size is {format_bytes(size)}, but this model needs at least "
                f"{format_bytes(least)}. Raise it."
            )
        here = size // num_ranks if args.distributed_executor_backend == "ray" else size
        usage = HostMemory().usage()
        if here > usage.free or here * args.data_parallel_size > usage.total:
            each = " for each replica" * (args.data_parallel_size > 1)
            raise ConfigError(
                f"kv_offloading_size asks for {format_bytes(here)} of host memory{each}, but "
                f"{format_bytes(usage.free)} is free. Lower it."
            )
        counts = [size // num_shares // stride for stride in strides]
        return tuple(ranks.least(*counts) if ranks else counts)
