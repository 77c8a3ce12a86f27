"""Gives each running sequence a block for its recurrent state, and keeps snapshots for prefix hits.

A state cannot be cut at a prefix, so a hit needs a snapshot from that very block boundary. To take
one, a sequence moves on to a new block and leaves its old one behind. To use one, it moves from the
snapshot to a block of its own. Both happen inside the step's ops: see `ops/recurrent.py`.

A prefill takes a snapshot near the prompt's end, for the next turn. It takes another where its KV
hit ran past the last snapshot, since two requests share that prefix and a third is likely to. Each
ends a chunk, and so costs a step. State cannot be shared within a step, so a request waits for a
snapshot that an earlier one is about to take.

Snapshots live in the blocks that no sequence holds. With few of those, each is evicted before its
next use, and recomputing costs more than a larger batch gains. So a request that shares a prefix
starts only while a third of the blocks are left to snapshots. Other requests may take that third.
"""

from dataclasses import dataclass, field

from paceline.engine.cache.pool import BlockPool, Stripe
from paceline.engine.cache.tiered_pool import TieredPool
from paceline.engine.sequence import NEVER, Sequence
from paceline.messages import EngineInfo
from paceline.worker.protocol import StateMove, StepPlan

# A conversation's next turn may differ in this many of a prompt's last tokens: those with which a
# chat template opens the reply, such as an empty pair of thinking tags.
_OPENING_TOKENS = 8


@dataclass(slots=True)
class _Holding:
    block: Stripe
    source: Stripe | None  # what its first step reads; None once that is scheduled
    stops: dict[int, bytes]  # the snapshots that its prefill will take, by ascending position
    latest: list[bytes] = field(default_factory=list)  # its last two snapshots of its output


@dataclass(slots=True)
class _Left:
    """A block that a sequence has left, and whose last step may not have been read yet."""

    sequence: Sequence
    holding: _Holding
    block: Stripe
    positions: range  # it can be resumed from any of these that turn out to be confirmed

    @property
    def confirmed(self) -> int:
        return min(self.positions[-1], len(self.sequence.token_ids) - 1)


class StateBlocks:
    """With prefix caching there are more blocks than rows, so that a hit can hold its snapshot."""

    def __init__(self, info: EngineInfo, prefix_caching: bool, tiered: TieredPool | None) -> None:
        """Only the snapshots that a next turn would use are offered to further tiers."""
        self._pool, self._tiered = tiered or BlockPool(info.num_state_blocks), tiered
        self._block_size, self._prefix_caching = info.block_size, prefix_caching
        self._holdings: dict[Sequence, _Holding] = {}
        self._promises: dict[bytes, Sequence] = {}  # who will take each planned snapshot
        # These blocks stay held until the step that reads them is launched.
        self._left: list[_Left] = []
        self._read: list[Stripe] = []

    def has_snapshot(self, key: bytes) -> bool:
        return key in self._pool

    def is_promised(self, sequence: Sequence, hashes: list[bytes]) -> bool:
        """Whether a sequence that is served earlier will take a snapshot at one of these blocks."""
        promised = self._promises.keys() & hashes if self._promises else ()
        return any(self._promises[key].order < sequence.order for key in promised)

    def would_crowd(self, sequence: Sequence, num_restores: int) -> bool:
        """Whether it would start in the snapshots' third. Worse priorities do not hold it up."""
        room = self._pool.num_blocks * 2 // 3 - num_restores
        if len(self._holdings) < room or sequence.has_output:
            return False
        return sum(other.priority <= sequence.priority for other in self._holdings) >= room

    def has_room(self, sequence: Sequence, num_cached: int, num_leaving: int) -> bool:
        needed = 1
        if num_cached:
            source = self._pool.cached_run([self._key(sequence, num_cached)])
            needed += self._pool.num_idle(source) if source else 1  # or else it is offloaded
        return needed <= self._pool.num_free + num_leaving

    def admit(self, sequence: Sequence, num_cached: int, num_shared: int) -> None:
        """`num_shared` leading tokens were computed for others before, so more may want them."""
        source = None
        if num_cached:
            [source] = self._pool.cached_run([key := self._key(sequence, num_cached)])
            self._pool.hold([source])
            if self._tiered:
                self._tiered.note_use([key])
        [block] = self._pool.allocate(1, 1)
        size, last = self._block_size, len(sequence.token_ids) - 1
        wanted = (num_shared, last - _OPENING_TOKENS, last) if self._prefix_caching else ()
        ends = sorted(at // size * size for at in wanted)
        stops = {end: self._key(sequence, end) for end in ends if end > num_cached}
        for key in stops.values():
            self._promises.setdefault(key, sequence)
        self._holdings[sequence] = _Holding(block, source or block, stops)
        sequence.next_stop = num_cached

    def chunk_end(self, sequence: Sequence) -> int:
        """The first snapshot position past what the sequence has computed."""
        stops = self._holdings[sequence].stops
        return next((end for end in stops if end > sequence.num_computed), NEVER)

    def go_on(self, sequence: Sequence, plan: StepPlan) -> None:
        """For a sequence that has reached its `next_stop`, and is in the step being planned."""
        holding, size, end = self._holdings[sequence], self._block_size, sequence.num_computed
        assert sequence.row is not None
        if (source := holding.source) is not None:
            holding.source = None
            plan.state_moves.append(StateMove(sequence.row, *source, *holding.block))
            if source != holding.block:
                self._read.append(source)
        elif self._pool.num_free:
            old, [holding.block] = holding.block, self._pool.allocate(1, 1)
            plan.state_moves.append(StateMove(sequence.row, *old, *holding.block))
            self._left.append(_Left(sequence, holding, old, range(sequence.next_stop, end + 1)))
        else:
            self._break_promise(sequence, holding.stops.get(end))
        if (stop := self.chunk_end(sequence)) == NEVER and self._prefix_caching:
            stop = (end // size + 1) * size
        sequence.next_stop = stop

    def settle(self) -> None:
        """Call it before a step is planned. All but the last of the earlier ones have been read."""
        self._pool.release(self._read)
        self._read.clear()
        for left in self._left:
            sequence, holding, size = left.sequence, left.holding, self._block_size
            key = self._publish(left)
            if key is not None and key not in holding.stops.values():
                # A next turn needs the last snapshot of the reply, or the one before if a stop
                # string cut it. Older ones would only crowd out other conversations.
                self._pool.demote(holding.latest[:1])
                self._pool.forget(holding.latest[1:])
                holding.latest = [key, *holding.latest[:1]]
            is_running = self._holdings.get(sequence) is holding
            if self._tiered and key and (key in holding.stops.values() or not is_running):
                self._tiered.offer([key])
            if left.confirmed < left.positions[-1] and is_running:
                sequence.next_stop = (left.confirmed // size + 1) * size  # drafts were rejected
        self._left.clear()

    def release(self, sequence: Sequence) -> None:
        holding = self._holdings.pop(sequence)
        positions = range(sequence.next_stop, sequence.num_computed + 1)
        last = None
        if holding.source is None and positions:
            last = self._publish(_Left(sequence, holding, holding.block, positions))
        else:
            self._pool.release([holding.block])
            if holding.source is not None and holding.source != holding.block:
                self._pool.release([holding.source])
        if self._tiered:
            self._tiered.offer([last] if last else holding.latest[:1])
        for key in holding.stops.values():
            self._break_promise(sequence, key)
        sequence.next_stop = NEVER

    def _publish(self, left: _Left) -> bytes | None:
        """Free the block. At a confirmed boundary it becomes a snapshot, whose key is returned."""
        end, key = left.confirmed - left.confirmed % self._block_size, None
        if end in left.positions:
            key = self._key(left.sequence, end)
            self._pool.publish([left.block], [key])
            self._break_promise(left.sequence, key)
        self._pool.release([left.block])
        return key

    def _break_promise(self, sequence: Sequence, key: bytes | None) -> None:
        if key is not None and self._promises.get(key) is sequence:
            del self._promises[key]

    def _key(self, sequence: Sequence, end: int) -> bytes:
        count = end // self._block_size
        return sequence.hashes(count, self._block_size)[count - 1]
