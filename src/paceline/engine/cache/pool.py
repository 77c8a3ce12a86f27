"""The blocks that all cache groups draw from, and which of them still hold a known prefix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

# A block for each of a group's block tables, all for the same positions of one sequence.
# They are taken, shared and evicted together.
Stripe: TypeAlias = tuple[int, ...]


class BlockPool:
    """Every block is in exactly one state: held, idle (free, but still cached) or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_free = num_blocks  # idle or blank
        self._holders: dict[Stripe, int] = {}
        self._idle: OrderedDict[Stripe, None] = OrderedDict()  # least recently used first
        # Blank blocks that were used before go first, so that a host maps no more than it must.
        self._blank: list[int] = []
        self._first_unused = 0
        self._stripe_by_key: dict[bytes, Stripe] = {}
        self._key_by_stripe: dict[Stripe, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._stripe_by_key

    def cached_run(self, keys: Iterable[bytes]) -> list[Stripe]:
        """The stripes of the longest leading run of `keys` that is cached."""
        stripes = []
        for key in keys:
            stripe = self._stripe_by_key.get(key)
            if stripe is None:
                break
            stripes.append(stripe)
        return stripes

    def num_idle(self, stripes: Iterable[Stripe]) -> int:
        """By how much `num_free` would fall if these cached stripes were held."""
        return sum(len(stripe) for stripe in stripes if stripe in self._idle)

    def hold(self, stripes: Iterable[Stripe]) -> None:
        """Add a holder to cached stripes."""
        for stripe in stripes:
            if stripe in self._idle:
                del self._idle[stripe]
                self.num_free -= len(stripe)
            self._holders[stripe] = self._holders.get(stripe, 0) + 1

    def allocate(self, count: int, width: int) -> list[Stripe]:
        """Hold `count` new stripes of `width` blocks each. There must be enough free blocks."""
        size, blank = count * width, self._blank
        assert size <= self.num_free
        unused = range(self._first_unused, self.num_blocks)[: max(size - len(blank), 0)]
        self._first_unused += len(unused)
        while len(blank) + len(unused) < size:
            self._evict(next(iter(self._idle)))
        kept = len(blank) + len(unused) - size
        blocks = iter([*blank[kept:], *unused])
        del blank[kept:]
        stripes = list(zip(*[blocks] * width, strict=True))
        self._holders.update(dict.fromkeys(stripes, 1))
        self.num_free -= size
        return stripes

    def release(self, stripes: Iterable[Stripe]) -> None:
        """Take a holder from each. Those that stay cached will be evicted in this order."""
        for stripe in stripes:
            self._holders[stripe] -= 1
            if self._holders[stripe] == 0:
                del self._holders[stripe]
                self.num_free += len(stripe)
                if stripe in self._key_by_stripe:
                    self._idle[stripe] = None
                else:
                    self._blank += stripe

    def publish(self, stripes: Sequence[Stripe], keys: Iterable[bytes]) -> None:
        """Offer held, full stripes for reuse.

        A key may be cached already. If that copy is idle, the new one replaces it, since it will
        stay longer. If it is held, it remains the one on offer.
        """
        for stripe, key in zip(stripes, keys, strict=True):
            if (twin := self._stripe_by_key.get(key)) is not None:
                if twin not in self._idle:
                    continue
                self._evict(twin)
            self._stripe_by_key[key] = stripe
            self._key_by_stripe[stripe] = key

    def demote(self, keys: Iterable[bytes]) -> None:
        """Those of the keys' stripes that are idle will be evicted first."""
        for stripe in self._idle_among(keys):
            self._idle.move_to_end(stripe, last=False)

    def forget(self, keys: Iterable[bytes]) -> None:
        """Evict those of the keys' stripes that are idle."""
        for stripe in self._idle_among(keys):
            self._evict(stripe)

    def _idle_among(self, keys: Iterable[bytes]) -> list[Stripe]:
        return [one for one in map(self._stripe_by_key.get, keys) if one and one in self._idle]

    def _evict(self, stripe: Stripe) -> None:
        del self._idle[stripe], self._stripe_by_key[self._key_by_stripe.pop(stripe)]
        self._blank += stripe
