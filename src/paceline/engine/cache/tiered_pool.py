"""A pool of the device's blocks, and a second one in host memory with copies of its stripes."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

from paceline.engine.cache.pool import BlockPool, Stripe

_AMPLE = 2  # times the device's blocks: host memory can then afford copies of what the device has
_AHEAD_OF_EVICTION = 256  # stripes


class TieredPool(BlockPool):
    """It notes which stripes to save, and `Offload` saves them.

    With a store, or ample host memory, a stripe is saved as soon as it is computed, so that
    eviction costs nothing. Otherwise it is saved shortly before eviction, so that host memory holds
    only what the device does not.

    A stripe that is being saved is not held, and the scheduler sees no difference. Instead, the
    step that is given one of its blocks waits for that save.
    """

    def __init__(self, number: int, num_blocks: int, num_host_blocks: int, has_store: bool) -> None:
        super().__init__(num_blocks)
        self.number, self.has_store = number, has_store
        self.host = BlockPool(num_host_blocks)
        self.is_ample = num_host_blocks >= _AMPLE * num_blocks
        self.to_save: dict[bytes, Stripe] = {}  # in order; some were evicted in this step
        self.uncomputed: set[bytes] = set()  # published for the step that is being planned
        self.used: list[bytes] = []  # keys that the store should keep, the most wanted last
        self.loading: set[bytes] = set()
        self.writing: dict[bytes, Stripe] = {}  # host stripes, held until the store has them
        self.num_writing = 0  # their blocks
        self._evicted: list[tuple[bytes, Stripe]] = []
        self._given: list[Stripe] = []  # to the step that is being planned
        self._last_saves: dict[int, int] = {}  # by block: the number of its last save

    @property
    def _saves_early(self) -> bool:
        return self.has_store or self.is_ample

    def allocate(self, count: int, width: int) -> list[Stripe]:
        stripes = self.allocate_for_loading(count, width)
        self._given += stripes
        return stripes

    def allocate_for_loading(self, count: int, width: int) -> list[Stripe]:
        """No step must wait for these blocks' saves, since a load comes after earlier saves."""
        earlier = len(self._evicted)
        stripes = super().allocate(count, width)
        if not self._saves_early:
            self.to_save.update(self._evicted[earlier:])
        return stripes

    def offer(self, keys: Iterable[bytes], *, is_computed: bool = True) -> None:
        for key in keys:
            if not is_computed:
                self.uncomputed.add(key)
            if self._saves_early and (stripe := self._stripe_by_key.get(key)):
                self.to_save[key] = stripe

    def note_use(self, keys: Sequence[bytes]) -> None:
        """Renew keys in the other tiers, which would evict a prefix that always hits here."""
        if self.has_store:
            self.used += keys
        for key in keys:
            if copy := self.host.cached_run([key]):
                self.host.hold(copy)
                self.host.release(copy)
            elif self.is_ample:
                self.offer([key])

    def look_ahead(self) -> None:
        """If eviction has begun, add the stripes that are next in line to `to_save`."""
        if self._evicted and not self._saves_early:
            room = self.host.num_blocks // 4
            for stripe in islice(self._idle, _AHEAD_OF_EVICTION):
                if (room := room - len(stripe)) < 0:
                    break
                if (key := self._key_by_stripe[stripe]) not in self.host:
                    self.to_save[key] = stripe

    def note_saves(self, blocks: list[int], number: int) -> int:
        """Record the blocks that save `number` reads. Returns the save that the step waits for."""
        self._last_saves.update(dict.fromkeys(blocks, number))
        for key, _ in self._evicted:  # any that found no room in host memory is now lost
            if self.to_save.get(key) != self._stripe_by_key.get(key):
                self.to_save.pop(key, None)
        given = chain.from_iterable(self._given)
        awaited = max((self._last_saves.pop(block, -1) for block in given), default=-1)
        self._evicted, self._given = [], []
        return awaited

    def _evict(self, stripe: Stripe) -> None:
        self._evicted.append((self._key_by_stripe[stripe], stripe))
        super()._evict(stripe)
