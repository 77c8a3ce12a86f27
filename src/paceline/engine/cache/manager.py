"""Gives sequences their blocks in every cache group, so that the scheduler counts only tokens.

Blocks are taken, hashed and evicted a stripe at a time, so the host's work hardly grows with the
number of tables. A prefix hit ends at the last block boundary where every group has the blocks that
it needs. A windowed prefill starts with room for two windows, so a full cache shortens its chunks
instead of preempting others.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, takewhile, zip_longest
from typing import NamedTuple, TypeVar

from paceline.engine.cache.offload import Need, Offload
from paceline.engine.cache.pool import BlockPool, Stripe
from paceline.engine.cache.states import StateBlocks
from paceline.engine.sequence import Sequence
from paceline.messages import CacheGroup, EngineInfo
from paceline.worker.protocol import KV_POOL, STATE_POOL, Entry, NewBlocks, StepPlan

_Cached = TypeVar("_Cached")  # a stripe on the device, or else only its key


class _Offloaded(NamedTuple):
    needs: list[Need]
    num_gained: int  # tokens, over the hit on the device alone


class Prefix(NamedTuple):
    """A hit in the prefix cache. It is valid until blocks are next allocated or published."""

    num_tokens: int
    stripes: list[list[Stripe]]  # for each group, those that it needs to go on from there
    num_shared: int = 0  # tokens that attention has cached. Recurrent state may be further back.
    is_growing: bool = False  # more of it is about to be computed, or is sought in another tier
    offloaded: _Offloaded | None = None  # parts to restore first, which `stripes` then lacks


@dataclass(slots=True)
class _Holding:
    """The stripes that a running sequence holds in one group, for consecutive block indices."""

    group: CacheGroup
    first_table: int
    start: int  # the block index of the first
    stripes: list[Stripe]

    @property
    def stop(self) -> int:
        return self.start + len(self.stripes)


class CacheManager:
    """Holds no tensors. New blocks reach the device's block tables through a step's plan.

    A freed block stays in those tables: no attention op depends on what lies before its window.
    """

    def __init__(self, info: EngineInfo, prefix_caching: bool, offload: Offload | None) -> None:
        self.prefix_caching = prefix_caching and not info.whole_prompts
        self._groups = info.cache_groups
        self._block_size = info.block_size
        self._step_tokens = info.max_num_batched_tokens
        *self._first_tables, self._num_tables = accumulate(
            (group.num_tables for group in self._groups), initial=0
        )
        self.frees_blocks = any(group.window for group in self._groups)  # before the end
        self._offload, self._num_rows = offload, info.max_num_seqs
        tiered = dict(enumerate(offload.new_pools() if offload else ()))
        self._tiered = tiered.get(KV_POOL)
        self._pool = self._tiered or BlockPool(info.num_blocks * self._num_tables)
        self._holdings: dict[Sequence, list[_Holding]] = {}
        self._states: StateBlocks | None = None
        if info.num_state_blocks:
            self._states = StateBlocks(info, self.prefix_caching, tiered.get(STATE_POOL))

    @property
    def num_used_blocks(self) -> int:
        """In the unit of `EngineInfo.num_blocks`."""
        return -(-(self._pool.num_blocks - self._pool.num_free) // self._num_tables)

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """The last block boundary at which every group has what it needs to go on."""
        if not self.prefix_caching or sequence.needs_every_state:
            return Prefix(0, [[] for _ in self._groups])
        size = self._block_size
        stop = (len(sequence.token_ids) - 1) // size  # the last token's logits are not cached
        hashes = sequence.hashes(stop, size)
        states, offload = self._states, self._offload
        if offload is not None and sequence in offload.restores:
            return Prefix(0, [], is_growing=True)
        end, shared, stripes = self._find(
            hashes, stop, self._pool.cached_run, states.has_snapshot if states else None
        )
        is_growing = states is not None and states.is_promised(sequence, hashes[end:stop])
        prefix = Prefix(end * size, stripes, shared * size, is_growing)
        if offload is None or is_growing or end == stop:
            return prefix
        return self._find_offloaded(offload, sequence, hashes[:stop], prefix)

    def _find_offloaded(
        self, offload: Offload, sequence: Sequence, hashes: list[bytes], on_device: Prefix
    ) -> Prefix:
        """A longer hit, if host memory and the store have what the device lacks for it."""
        if (has := offload.reach(sequence, partial(self._entries, offload, hashes))) is None:
            return on_device._replace(is_growing=True)
        end, _, keys = self._find(
            hashes,
            len(hashes),
            lambda keys: list(takewhile(partial(has, KV_POOL), keys)),
            partial(has, STATE_POOL) if self._states else None,
        )
        if (num_tokens := end * self._block_size) <= on_device.num_tokens:
            return on_device
        by_group = zip(self._groups, keys, strict=True)
        needs = [Need(KV_POOL, key, group.num_tables) for group, own in by_group for key in own]
        if self._states is not None:
            needs.append(Need(STATE_POOL, hashes[end - 1], 1))
        cached = [[one for key in own for one in self._pool.cached_run([key])] for own in keys]
        offloaded = _Offloaded(needs, num_tokens - on_device.num_tokens)
        return Prefix(num_tokens, cached, is_growing=offload.is_loading(needs), offloaded=offloaded)

    def _entries(self, offload: Offload, hashes: list[bytes]) -> list[Entry]:
        """All that the store might have of a prefix, block by block."""
        columns = []
        for group, table in zip(self._groups, self._first_tables, strict=True):
            keeps_all = group.window is None
            columns.append(
                [
                    Entry(KV_POOL, key, (), keeps_all and not offload.is_in_memory(KV_POOL, key))
                    for key in _keys(table, hashes)
                ]
            )
        if self._states is not None:
            columns.append([Entry(STATE_POOL, key) for key in hashes])
        return list(chain.from_iterable(zip(*columns, strict=True)))

    def _find(
        self,
        hashes: list[bytes],
        stop: int,
        cached_run: Callable[[Iterable[bytes]], list[_Cached]],
        has_snapshot: Callable[[bytes], bool] | None,
    ) -> tuple[int, int, list[list[_Cached]]]:
        """The longest hit of up to `stop` blocks.

        Returns its number of blocks, that number without regard to recurrent state, and each
        group's cached blocks.
        """
        end, runs = self._find_blocks(hashes, stop, cached_run)
        shared = end
        # Go back to the last snapshot. A sliding window may lack its blocks there, so repeat.
        while has_snapshot and end and not has_snapshot(hashes[end - 1]):
            end = next((at for at in range(end, 0, -1) if has_snapshot(hashes[at - 1])), 0)
            end, runs = self._find_blocks(hashes, end, cached_run)
        return end, shared, runs

    def _find_blocks(
        self, hashes: list[bytes], stop: int, cached_run: Callable[[Iterable[bytes]], list[_Cached]]
    ) -> tuple[int, list[list[_Cached]]]:
        """The last boundary, up to block `stop`, at which attention has what it needs."""
        size = self._block_size
        found: list[list[_Cached]] = []
        while len(found) < len(self._groups):
            number = len(found)
            start = self._groups[number].first_needed(stop * size) // size
            run = cached_run(_keys(self._first_tables[number], hashes[start:stop]))
            found.append(run)
            if start + len(run) < stop:  # any boundary up to `stop` that is past the gap needs it
                stop = start + len(run)
                if number or start:  # what was found is for a later boundary
                    found = []
        return stop, found

    def has_room(
        self, sequence: Sequence, prefix: Prefix, without: Collection[Sequence] = ()
    ) -> bool:
        """Whether `admit` can be called, or could be if the sequences `without` were released.

        In the second case the answer may be a wrong yes, since their shared blocks count too.
        """
        restores = self._offload.restores if self._offload else ()
        if (states := self._states) is not None:
            # Those who pass a request while its prefix is restored must not take its place.
            wants_snapshots = prefix.num_tokens or prefix.num_shared or restores
            if wants_snapshots and states.would_crowd(sequence, len(restores)):
                return False
            if not states.has_room(sequence, prefix.num_tokens, len(without)):
                return False
        needed = self._pool.num_idle(chain.from_iterable(prefix.stripes))
        needed += self._num_opening(sequence, prefix) - sum(map(len, chain(*prefix.stripes)))
        if self._offload is not None and restores:
            # Each restore reserves a row, a state block and the blocks for its sequence to start.
            if len(self._holdings) - len(without) + len(restores) >= self._num_rows:
                return False
            needed += self._offload.num_reserved
        held = (holding for other in without for holding in self._holdings[other])
        return needed <= self._pool.num_free + sum(
            len(h.stripes) * h.group.num_tables for h in held
        )

    def fetch(self, sequence: Sequence, prefix: Prefix) -> bool:
        """Start restoring a prefix's offloaded parts, given `has_room`. Returns whether any are."""
        if self._offload is None or prefix.offloaded is None:
            return False
        needs, num_gained = prefix.offloaded
        held = sum(need.width for need in needs if need.pool == KV_POOL)
        self._offload.restore(
            sequence, needs, num_gained, self._num_opening(sequence, prefix) - held
        )
        return True

    def admit(self, sequence: Sequence, prefix: Prefix, plan: StepPlan) -> None:
        """Give a sequence, which has a row, its cached prefix and room for its known tokens."""
        self._pool.hold(chain.from_iterable(prefix.stripes))  # before anything is evicted
        self._holdings[sequence] = holdings = []
        for group, table, cached in zip(
            self._groups, self._first_tables, prefix.stripes, strict=True
        ):
            indices = self._opening(group, sequence, prefix)
            new = self._pool.allocate(len(indices) - len(cached), group.num_tables)
            holdings.append(_Holding(group, table, indices.start, []))
            _append(sequence, holdings[-1], cached + new, plan)
        sequence.capacity = min(holding.stop for holding in holdings) * self._block_size
        sequence.num_published = prefix.num_tokens // self._block_size
        if self._states is not None:
            self._states.admit(sequence, prefix.num_tokens, prefix.num_shared)
        if self._offload is not None:
            self._offload.note_start(sequence)

    def begin_step(self) -> None:
        if self._states is not None:
            self._states.settle()

    def longest_chunk(self, sequence: Sequence, owed: int) -> int:
        """How many of the tokens that a running sequence owes may go into its next step."""
        if self._states is None:
            return owed
        return min(owed, self._states.chunk_end(sequence) - sequence.num_computed)

    def go_on(self, sequence: Sequence, plan: StepPlan) -> None:
        """Call it as a sequence that has reached its `next_stop` joins a step."""
        assert self._states is not None
        self._states.go_on(sequence, plan)

    def extend(self, sequence: Sequence, length: int, plan: StepPlan) -> bool:
        """Raise `sequence.capacity` towards `length`. Returns False if not one block is free."""
        holdings, free = self._holdings[sequence], self._pool.num_free
        stop, least = -(-length // self._block_size), sequence.capacity // self._block_size + 1
        # If blocks are short, take a part and leave some for the sequences that come after.
        while sum(max(stop - h.stop, 0) * h.group.num_tables for h in holdings) > free:
            if stop <= least:
                return False
            stop = (stop + least) // 2
        for holding in holdings:
            if stop > holding.stop:
                stripes = self._pool.allocate(stop - holding.stop, holding.group.num_tables)
                _append(sequence, holding, stripes, plan)
        sequence.capacity = stop * self._block_size
        return True

    def publish(self, sequence: Sequence, num_tokens: int, *, is_launched: bool = False) -> None:
        """Offer the full blocks among a running sequence's first `num_tokens` for reuse."""
        start = sequence.num_published
        stop = sequence.num_named_blocks(num_tokens, self._block_size)
        if self.prefix_caching and stop > start:
            hashes = sequence.hashes(stop, self._block_size)[start:stop]
            for holding in self._holdings[sequence]:
                stripes = holding.stripes[start - holding.start : stop - holding.start]
                self._pool.publish(stripes, _keys(holding.first_table, hashes))
                if self._tiered is not None:
                    self._tiered.offer(_keys(holding.first_table, hashes), is_computed=is_launched)
            sequence.num_published = stop

    def settle(self, sequence: Sequence) -> None:
        """Publish what a running sequence has confirmed, and free what it will not read again.

        The sequence must not be in a step that is still being planned: that step could read a
        block and also give it away. Launched steps are safe, as the device runs them in order.
        """
        # Rejected drafts and withdrawn draws never take `num_computed` back further than this.
        confirmed = min(sequence.num_computed, len(sequence.token_ids) - 1)
        self.publish(sequence, confirmed, is_launched=True)
        for holding in self._holdings[sequence] if self.frees_blocks else ():
            count = holding.group.first_needed(confirmed) // self._block_size - holding.start
            if count > 0:
                self._pool.release(holding.stripes[:count])
                del holding.stripes[:count]
                holding.start += count

    def release(self, sequence: Sequence) -> None:
        """Last blocks go first, in all groups alike, so that a prefix outlives its tail."""
        if self._tiered is not None:
            hashes = sequence.hashes(sequence.num_published, self._block_size)
            for holding in reversed(self._holdings[sequence]):
                own = hashes[holding.start : sequence.num_published]
                self._tiered.note_use([*_keys(holding.first_table, own[::-1])])
        tails = zip_longest(*(reversed(h.stripes) for h in self._holdings.pop(sequence)))
        self._pool.release(filter(None, chain.from_iterable(tails)))
        sequence.capacity = 0
        if self._states is not None:
            self._states.release(sequence)

    def _num_opening(self, sequence: Sequence, prefix: Prefix) -> int:
        return sum(len(self._opening(g, sequence, prefix)) * g.num_tables for g in self._groups)

    def _opening(self, group: CacheGroup, sequence: Sequence, prefix: Prefix) -> range:
        """The block indices that a sequence starts with: enough to finish its prefill."""
        size = self._block_size
        indices = range(
            group.first_needed(prefix.num_tokens) // size, -(-len(sequence.token_ids) // size)
        )
        return indices[: group.blocks_to_run(indices.stop, size, self._step_tokens)]


def _keys(first_table: int, hashes: list[bytes]) -> Iterable[bytes]:
    """Groups share a pool, so each knows a block's hash under a key of its own."""
    return map(first_table.to_bytes(2, "big").__add__, hashes) if first_table else hashes


def _append(sequence: Sequence, holding: _Holding, stripes: list[Stripe], plan: StepPlan) -> None:
    assert sequence.row is not None
    # `zip(*stripes)` would make an iterator for each stripe, and set off a garbage collection.
    for index in range(len(stripes[0]) if stripes else 0):
        table, blocks = holding.first_table + index, tuple([stripe[index] for stripe in stripes])
        plan.new_blocks.append(NewBlocks(sequence.row, table, holding.stop, blocks))
    holding.stripes += stripes
