"""Moves cached stripes and snapshots between the device, host memory and the store on disk.

A restore brings a waiting sequence's prefix back into the device's prefix cache. When it ends, the
sequence starts from an ordinary hit, on whatever has arrived: so a failed read is only a miss.

All ranks make the same transfers, each of its own part of a block. A job is done when every rank
has done it, and the blocks that it fills, or that the store reads from, are held until then.
"""

import itertools
import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from paceline.engine.cache.pool import Stripe
from paceline.engine.cache.tiered_pool import TieredPool
from paceline.engine.sequence import Sequence
from paceline.messages import TRANSFER_KINDS, EngineInfo
from paceline.worker.protocol import (
    KV_POOL,
    Blocks,
    Entry,
    Outcomes,
    StoreJob,
    StoreVerb,
    Transfers,
)

logger = logging.getLogger(__name__)

_JOB_ENTRIES = 8  # so that a long prefix is spread over the threads that read and write
_RECENT_WRITES = 2**16
# If the store answers nothing for this long, and this many steps, requests go on without it.
_PATIENCE_S = 10.0
_PATIENCE_STEPS = 8

_Found: TypeAlias = set[tuple[int, bytes]]  # pools and keys


class Need(NamedTuple):
    """A stripe or snapshot without which a prefix is no hit."""

    pool: int
    key: bytes
    width: int


@dataclass(eq=False, slots=True)
class _Part:
    """A stripe or snapshot that is being restored."""

    pool: TieredPool
    key: bytes
    on_device: Stripe
    on_host: Stripe = ()


@dataclass(eq=False)
class _Restore:
    sequence: Sequence
    num_tokens: int  # beyond the device's own hit; 0 once a part has failed
    num_reserved: int  # blocks that its sequence will need beside the prefix
    held: list[tuple[TieredPool, Stripe]] = field(default_factory=list)
    # A part goes through these in order, and may begin in any but `reading`.
    unread: deque[_Part] = field(default_factory=deque)
    reading: set[_Part] = field(default_factory=set)
    on_host: list[_Part] = field(default_factory=list)
    num_loads: int = 0  # jobs under way


class Offload:
    """The engine calls `begin_step` before it schedules, and `take_transfers` after."""

    def __init__(self, info: EngineInfo, writes_store: bool = True) -> None:
        self._info, self._has_store = info, info.has_store
        self._writes_store = info.has_store and writes_store
        self._job_ids = itertools.count()
        self.num_restored_tokens = 0
        self.counts = dict.fromkeys(TRANSFER_KINDS, 0)
        self.new_pools()

    def new_pools(self) -> list[TieredPool]:
        """Forget all but the store. The workers finish what they have begun, to no effect."""
        info = self._info
        tables = sum(group.num_tables for group in info.cache_groups)
        sizes = zip(
            (info.num_blocks * tables, info.num_state_blocks), info.host_blocks, strict=False
        )
        self.pools = [TieredPool(at, *pair, self._writes_store) for at, pair in enumerate(sizes)]
        self.restores: dict[Sequence, _Restore] = {}
        self._next = Transfers(number=0)
        self._endings: dict[int, Callable[[list[bool]], None]] = {}  # by job
        self._found: WeakKeyDictionary[Sequence, _Found | None] = WeakKeyDictionary()
        # A sequence asks the store once, and may then wait while others write what it needs.
        self._written: OrderedDict[tuple[int, bytes], None] = OrderedDict()
        self._arrived: list[int] = []
        self._awaited: set[int] = set()  # jobs of the store that a request waits for
        self._silent_since, self._silent_steps = 0.0, 0
        return self.pools

    def leave_store(self) -> None:
        """Neither read nor write it again, for the weights are no longer those of its keys."""
        if self._has_store:
            logger.info("The weights may have changed, so this engine stops using kv_store.")
        self._has_store = self._writes_store = False
        for pool in self.pools:
            pool.has_store = False

    @property
    def is_busy(self) -> bool:
        return bool(self._endings or self.restores or any(p.to_save or p.used for p in self.pools))

    @property
    def has_jobs(self) -> bool:
        return bool(self._endings)

    @property
    def num_reserved(self) -> int:
        return sum(restore.num_reserved for restore in self.restores.values())

    def reach(
        self, sequence: Sequence, entries: Callable[[], list[Entry]]
    ) -> Callable[[int, bytes], bool] | None:
        """A test of whether any tier has a pool's key. None until the store has answered."""
        if not self._can_read:
            return self.is_in_memory
        if sequence not in self._found:
            self._found[sequence], asked = None, entries()
            self._ask_store("find", asked, partial(self._end_find, sequence, asked))
        if (found := self._found[sequence]) is None:
            return None
        return lambda *name: self.is_in_memory(*name) or name in found or name in self._written

    def is_in_memory(self, pool: int, key: bytes) -> bool:
        return key in self.pools[pool] or key in self.pools[pool].host

    def is_loading(self, needs: Iterable[Need]) -> bool:
        return any(need.key in self.pools[need.pool].loading for need in needs)

    def note_start(self, sequence: Sequence) -> None:
        """Forget the store's answer, so that the sequence asks again if it is preempted."""
        self._found.pop(sequence, None)

    def restore(
        self, sequence: Sequence, needs: list[Need], num_tokens: int, num_reserved: int
    ) -> None:
        """The device must have room, and none of `needs` may be loading."""
        self.restores[sequence] = restore = _Restore(sequence, num_tokens, num_reserved)
        cached = [self.pools[need.pool].cached_run([need.key]) for need in needs]
        for need, stripes in zip(needs, cached, strict=True):
            self.pools[need.pool].hold(stripes)  # before anything is evicted
        for (number, key, width), stripes in zip(needs, cached, strict=True):
            pool = self.pools[number]
            [stripe] = stripes or pool.allocate_for_loading(1, width)
            restore.held.append((pool, stripe))
            if stripes:
                continue
            pool.loading.add(key)
            if copy := pool.host.cached_run([key]):
                pool.host.hold(copy)
                restore.on_host.append(_Part(pool, key, stripe, *copy))
            else:
                restore.unread.append(_Part(pool, key, stripe))

    def begin_step(self, outcomes: Outcomes) -> None:
        for pool in self.pools:
            pool.uncomputed.clear()
        self._silent_steps += 1
        for job_id, results in outcomes.items():
            if job_id in self._awaited:
                self._awaited.remove(job_id)
                self._silent_since, self._silent_steps = time.monotonic(), 0
            if ending := self._endings.pop(job_id, None):
                ending(results)
        for restore in [*self.restores.values()]:
            if restore.sequence.closed or not self._can_read:
                for part in (*restore.unread, *restore.reading):
                    self._give_up(restore, part)
                restore.unread, restore.reading = deque(), set()
            if not (restore.unread or restore.reading or restore.on_host or restore.num_loads):
                self._end_restore(restore)

    def take_transfers(self, *, before_step: bool) -> Transfers | None:
        """What to start before the step that was just scheduled, or else after all that were."""
        transfers = self._next
        for restore in self.restores.values():  # first, so that it finds room in host memory
            self._plan_reads(restore)
            self._plan_load(restore)
        for pool in self.pools:
            if not before_step:
                pool.uncomputed.clear()
            self._plan_touch(pool)
            self._plan_saves(pool)
        if before_step:
            transfers.arrived, self._arrived = self._arrived, []
        if transfers.number and transfers == Transfers(transfers.number):
            return None
        self._next = Transfers(transfers.number + 1)
        return transfers

    @property
    def _can_read(self) -> bool:
        is_silent = self._awaited and self._silent_steps > _PATIENCE_STEPS
        is_stuck = is_silent and time.monotonic() - self._silent_since > _PATIENCE_S
        return self._has_store and not is_stuck

    def _plan_saves(self, pool: TieredPool) -> None:
        host, blocks = pool.host, Blocks(pool.number, [], [])
        saved: dict[bytes, Stripe] = {}
        to_write: list[Entry] = []
        pool.look_ahead()
        for key, stripe in pool.to_save.items():
            if key in pool.uncomputed:
                continue
            writes = self._writes_store and key not in pool.writing
            if writes and pool.num_writing + len(stripe) > host.num_blocks // 2:
                if not pool.is_ample:  # the stripe can wait on the device until the disk catches up
                    break
                writes = False  # a slow disk must not starve the host tier
            if copy := host.cached_run([key]):
                host.hold(copy)
            elif host.num_free >= len(stripe):
                copy = host.allocate(1, len(stripe))
                host.publish(copy, [key])
                blocks.on_device.extend(stripe)
                blocks.on_host.extend(copy[0])
                self.counts["save"] += 1
            else:
                break
            [saved[key]] = copy
            if writes:
                host.hold(copy)
                pool.writing[key] = saved[key]
                pool.num_writing += len(stripe)
                to_write.append(Entry(pool.number, key, saved[key]))
        host.release(saved.values())  # only now, or a block could be the target twice
        for key in saved:
            del pool.to_save[key]
        transfers = self._next
        if blocks.on_device:
            transfers.saves.append(blocks)
        awaited = pool.note_saves(blocks.on_device, transfers.number)
        transfers.awaited = max(transfers.awaited, awaited)
        for at in range(0, len(to_write), _JOB_ENTRIES):
            entries = to_write[at : at + _JOB_ENTRIES]
            self._ask_store("write", entries, partial(self._end_write, pool, entries))

    def _end_write(self, pool: TieredPool, entries: list[Entry], results: list[bool]) -> None:
        for entry, is_written in zip(entries, results, strict=True):
            pool.host.release([pool.writing.pop(entry.key)])
            pool.num_writing -= len(entry.on_host)
            self.counts["write" if is_written else "failed_write"] += 1
            if is_written:
                self._written[entry.pool, entry.key] = None
        while len(self._written) > _RECENT_WRITES:
            self._written.popitem(last=False)

    def _plan_touch(self, pool: TieredPool) -> None:
        """Mark the store's entries as recently used, and write again those that it has lost."""
        keys = [key for key in pool.used if key not in pool.writing and key not in pool.to_save]
        pool.used = []

        def offer_missing(results: list[bool]) -> None:
            missing = [key for key, is_there in zip(keys, results, strict=True) if not is_there]
            pool.offer(reversed(missing))

        if keys and self._writes_store:
            self._ask_store("touch", [Entry(pool.number, key) for key in keys], offer_missing)

    def _end_find(self, sequence: Sequence, entries: list[Entry], results: list[bool]) -> None:
        found = {(entry.pool, entry.key) for entry in itertools.compress(entries, results)}
        if sequence in self._found:
            self._found[sequence] = found

    def _plan_reads(self, restore: _Restore) -> None:
        """Read as many parts as host memory has room for now. A longer prefix takes turns."""
        parts, unread = [], restore.unread
        while (
            unread and self._has_store and unread[0].pool.host.num_free >= len(unread[0].on_device)
        ):
            part = unread.popleft()
            [part.on_host] = part.pool.host.allocate(1, len(part.on_device))
            parts.append(part)
        restore.reading.update(parts)
        for at in range(0, len(parts), _JOB_ENTRIES):
            some = parts[at : at + _JOB_ENTRIES]
            entries = [Entry(part.pool.number, part.key, part.on_host) for part in some]
            self._ask_store("read", entries, partial(self._end_read, restore, some))

    def _end_read(self, restore: _Restore, parts: list[_Part], results: list[bool]) -> None:
        for part, is_read in zip(parts, results, strict=True):
            self.counts["read" if is_read else "failed_read"] += 1
            is_wanted = part in restore.reading
            restore.reading.discard(part)
            if is_read:
                part.pool.host.publish([part.on_host], [part.key])
            if is_read and is_wanted:
                restore.on_host.append(part)
                continue
            part.pool.host.release([part.on_host])
            if is_wanted:
                self._give_up(restore, part)

    def _give_up(self, restore: _Restore, part: _Part) -> None:
        part.pool.loading.remove(part.key)
        restore.num_tokens = 0
        self._written.pop((part.pool.number, part.key), None)
        if found := self._found.get(restore.sequence):
            found.discard((part.pool.number, part.key))

    def _plan_load(self, restore: _Restore) -> None:
        if not restore.on_host:
            return
        parts, restore.on_host = restore.on_host, []
        blocks = [Blocks(pool.number, [], []) for pool in self.pools]
        for part in parts:
            blocks[part.pool.number].on_device.extend(part.on_device)
            blocks[part.pool.number].on_host.extend(part.on_host)
        restore.num_loads += 1
        job_id = self._new_job(partial(self._end_load, restore, parts))
        self._next.loads[job_id] = [one for one in blocks if one.on_device]

    def _end_load(self, restore: _Restore, parts: list[_Part], _: list[bool]) -> None:
        restore.num_loads -= 1
        self.counts["load"] += len(parts)
        for part in reversed(parts):
            part.pool.publish([part.on_device], [part.key])
            part.pool.loading.remove(part.key)
            part.pool.host.release([part.on_host])
            if part.pool.number == KV_POOL:
                self._arrived += part.on_device

    def _end_restore(self, restore: _Restore) -> None:
        del self.restores[restore.sequence]
        self.num_restored_tokens += restore.num_tokens
        for pool, stripe in reversed(restore.held):  # a prefix outlives its tail
            pool.release([stripe])

    def _ask_store(
        self, verb: StoreVerb, entries: list[Entry], ending: Callable[[list[bool]], None]
    ) -> None:
        job_id = self._new_job(ending)
        self._next.store_jobs[job_id] = StoreJob(verb, entries)
        if verb in ("find", "read"):
            if not self._awaited:
                self._silent_since, self._silent_steps = time.monotonic(), 0
            self._awaited.add(job_id)

    def _new_job(self, ending: Callable[[list[bool]], None]) -> int:
        self._endings[job_id := next(self._job_ids)] = ending
        return job_id
