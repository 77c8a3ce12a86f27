"""Gives sequences their blocks in every cache group, so that the scheduler counts only tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, chain, zip_longest
from typing import NamedTuple

from paceline.engine.cache.pool import BlockPool, Stripe
from paceline.engine.cache.states import StateBlocks
from paceline.engine.sequence import Sequence
from paceline.messages import CacheGroup, EngineInfo
from paceline.worker.protocol import NewBlocks, StepPlan


class Prefix(NamedTuple):
    """A hit in the prefix cache. It is valid until blocks are next allocated or published."""

    num_tokens: int
    stripes: list[list[Stripe]]  # for each group, those that it needs to go on from there
    num_shared: int = 0  # tokens that attention has cached. Recurrent state may be further back.
    is_growing: bool = False  # a running sequence is about to cache more of it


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

    def __init__(self, info: EngineInfo, prefix_caching: bool) -> None:
        self.prefix_caching = prefix_caching and not info.whole_prompts
        self._groups = info.cache_groups
        self._block_size = info.block_size
        self._step_tokens = info.max_num_batched_tokens
        *self._first_tables, self._num_tables = accumulate(
            (group.num_tables for group in self._groups), initial=0
        )
        self.frees_blocks = any(group.window for group in self._groups)  # before the end
        self._pool = BlockPool(info.num_blocks * self._num_tables)
        self._holdings: dict[Sequence, list[_Holding]] = {}
        self._states = StateBlocks(info, self.prefix_caching) if info.num_state_blocks else None

    @property
    def num_used_blocks(self) -> int:
        """In the unit of `EngineInfo.num_blocks`."""
        return -(-(self._pool.num_blocks - self._pool.num_free) // self._num_tables)

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """The last block boundary at which every group has what it needs to go on."""
        if not self.prefix_caching or sequence.needs_prompt_scores:
            return Prefix(0, [[] for _ in self._groups])
        size = self._block_size
        stop = (len(sequence.token_ids) - 1) // size  # the last token's logits are not cached
        hashes = sequence.hashes(stop, size)
        prefix = self._find_blocks(hashes, stop)
        if (states := self._states) is None:
            return prefix
        num_shared, end = prefix.num_tokens, -1
        while end * size != prefix.num_tokens:  # a window may lack what an earlier boundary needs
            end = states.last_snapshot(hashes, prefix.num_tokens // size)
            if end * size < prefix.num_tokens:
                prefix = self._find_blocks(hashes, end)
        is_growing = states.is_promised(sequence, hashes[end:stop])
        return prefix._replace(num_shared=num_shared, is_growing=is_growing)

    def _find_blocks(self, hashes: list[bytes], stop: int) -> Prefix:
        """The last boundary, up to block `stop`, at which attention has what it needs."""
        size = self._block_size
        found: list[list[Stripe]] = []
        while len(found) < len(self._groups):
            number = len(found)
            start = self._groups[number].first_needed(stop * size) // size
            run = self._pool.cached_run(_keys(self._first_tables[number], hashes[start:stop]))
            found.append(run)
            if start + len(run) < stop:  # any boundary up to `stop` that is past the gap needs it
                stop = start + len(run)
                if number or start:  # what was found is for a later boundary
                    found = []
        return Prefix(stop * size, found)

    def has_room(
        self, sequence: Sequence, prefix: Prefix, without: Iterable[Sequence] = ()
    ) -> bool:
        """Whether `admit` can be called, or could be if the sequences `without` were released.

        In the second case the answer may be a wrong yes, since their shared blocks count too.
        """
        if self._states is not None and not self._states.has_room(sequence, prefix.num_tokens):
            return False
        needed = self._pool.num_idle(chain.from_iterable(prefix.stripes))
        for group, cached in zip(self._groups, prefix.stripes, strict=True):
            needed += (len(self._opening(group, sequence, prefix)) - len(cached)) * group.num_tables
        held = (holding for other in without for holding in self._holdings[other])
        return needed <= self._pool.num_free + sum(
            len(h.stripes) * h.group.num_tables for h in held
        )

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

    def publish(self, sequence: Sequence, num_tokens: int) -> None:
        """Offer the full blocks among a running sequence's first `num_tokens` for reuse."""
        start = sequence.num_published
        stop = sequence.num_named_blocks(num_tokens, self._block_size)
        if self.prefix_caching and stop > start:
            hashes = sequence.hashes(stop, self._block_size)[start:stop]
            for holding in self._holdings[sequence]:
                stripes = holding.stripes[start - holding.start : stop - holding.start]
                self._pool.publish(stripes, _keys(holding.first_table, hashes))
            sequence.num_published = stop

    def settle(self, sequence: Sequence) -> None:
        """Publish what a running sequence has confirmed, and free what it will not read again.

        The sequence must not be in a step that is still being planned: that step could read a
        block and also give it away. Launched steps are safe, as the device runs them in order.
        """
        # Rejected drafts and withdrawn draws never take `num_computed` back further than this.
        confirmed = min(sequence.num_computed, len(sequence.token_ids) - 1)
        self.publish(sequence, confirmed)
        for holding in self._holdings[sequence] if self.frees_blocks else ():
            count = holding.group.first_needed(confirmed) // self._block_size - holding.start
            if count > 0:
                self._pool.release(holding.stripes[:count])
                del holding.stripes[:count]
                holding.start += count

    def release(self, sequence: Sequence) -> None:
        """Last blocks go first, in all groups alike, so that a prefix outlives its tail."""
        tails = zip_longest(*(reversed(h.stripes) for h in self._holdings.pop(sequence)))
        self._pool.release(filter(None, chain.from_iterable(tails)))
        sequence.capacity = 0
        if self._states is not None:
            self._states.release(sequence)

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
    for table, blocks in enumerate(zip(*stripes, strict=True), holding.first_table):
        plan.new_blocks.append(NewBlocks(sequence.row, table, holding.stop, blocks))
    holding.stripes += stripes
