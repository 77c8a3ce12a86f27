"""The engine's side of media: which items a step encodes, and who holds their rows.

An encoder's rows stay on the device, in a store of pages. A sequence holds an item from the step
that reaches it until it has passed it, and the rows then stay until their pages are needed. An
item that lies inside a prefix hit is never reached. Whoever holds items needs no others to pass
them, so a full store always drains.

The store is apart from the KV cache, so long contexts cannot evict its rows, and a hit does not
depend on what precedes the image. A step admits new items up to its token budget, but at least one.
No request with media starts behind a chunk that the encoders cut short, or each sample of a request
would compute the rest of the prompt.
"""

from collections import deque
from collections.abc import Iterator

from paceline.engine.cache.pool import BlockPool, Stripe
from paceline.engine.sequence import NEVER, Sequence
from paceline.messages import Media, MediaLimits
from paceline.worker.protocol import Encode, HeldMedia, StepPlan


class Encoders:
    def __init__(self, limits: MediaLimits, step_rows: int) -> None:
        """A step encodes at most `step_rows` rows, or else one item."""
        self._limits, self._step_rows = limits, step_rows
        self._pool = BlockPool(limits.num_pages)
        # Each item's pages, after the position at which they are let go.
        self._held: dict[Sequence, deque[tuple[int, Stripe]]] = {}
        self.begin_step()

    def begin_step(self) -> None:
        """Pages are freed only here: a step encodes first, and could overwrite what it reads."""
        self._num_encoded = 0
        # Once a sequence lacks pages, nobody after it takes any, so large items get their turn.
        self._waiter: Sequence | None = None
        self._has_cut = False
        for sequence, held in list(self._held.items()):
            # A withdrawn draw takes a sequence back to its last known token.
            confirmed = min(sequence.num_computed, len(sequence.token_ids) - 1)
            while held and held[0][0] <= confirmed:
                self._pool.release([held.popleft()[1]])
            if not held:
                del self._held[sequence]

    def lets_start(self, sequence: Sequence, start: int, budget: int) -> bool:
        """No sequence starts after a chunk was cut short, as it may share that prompt's rest."""
        owed = len(sequence.token_ids) - start
        return not self._has_cut and self.longest_chunk(sequence, start, owed, budget) > 0

    def longest_chunk(self, sequence: Sequence, start: int, count: int, budget: int) -> int:
        """How many of `count` tokens from `start` may run.

        A result above `budget` says that the chunk may end anywhere within the budget.
        """
        stop = start + min(count, budget)
        num_free, num_encoded, keys = self._pool.num_free, self._num_encoded, set()
        for _, item in self._reached(sequence, start, stop):
            is_cut = self._limits.is_two_way and item.end > stop
            if not is_cut and (key := _key(sequence, item)) not in keys:
                keys.add(key)
                if cached := self._pool.cached_run([key]):
                    num_free -= self._pool.num_idle(cached)
                else:
                    is_first = num_encoded == 0
                    num_free -= self._num_pages(item)
                    num_encoded += self._num_rows(item)
                    is_cut = num_encoded > self._step_rows and not is_first
            if num_free < 0:
                self._waiter = self._waiter or sequence
            if is_cut or num_free < 0 or self._waiter not in (None, sequence):
                self._has_cut = True
                return max(item.start - start, 0)
        return stop - start if keys and self._limits.is_two_way else count

    def first_end(self, sequence: Sequence, start: int) -> int:
        """The earliest position at which a chunk from `start` may end."""
        whole = self._reached(sequence, start, start + 1) if self._limits.is_two_way else ()
        return max((item.end for _, item in whole), default=start + 1)

    def take(self, sequence: Sequence, stop: int, plan: StepPlan) -> int:
        """Hold what a chunk up to `stop` reads, within `longest_chunk`. Returns where it ends."""
        assert sequence.row is not None
        reached = list(self._reached(sequence, sequence.num_computed, stop))
        if self._limits.is_two_way and reached and reached[-1][1].end > stop:
            stop = reached.pop()[1].start  # the KV cache is short of blocks
        pool, keys = self._pool, [_key(sequence, item) for _, item in reached]
        cached = [pages for key in keys for pages in pool.cached_run([key])]
        pool.hold(cached)  # so that its new items evict none of these
        for (index, item), key in zip(reached, keys, strict=True):
            if stripes := pool.cached_run([key]):
                pool.hold(stripes)
            else:
                stripes = pool.allocate(1, self._num_pages(item))
                pool.publish(stripes, [key])
                self._num_encoded += self._num_rows(item)
                plan.encode.append(Encode(item, stripes[0]))
            plan.held_media.append(HeldMedia(sequence.row, index, stripes[0]))
            self._held.setdefault(sequence, deque()).append((self._last_use(item), stripes[0]))
            sequence.num_unreached = len(sequence.request.media) - index - 1
        pool.release(cached)
        if sequence.num_unreached and self._last_use(sequence.request.media[-1]) <= stop:
            sequence.num_unreached = 0  # they were in its prefix hit
        return stop

    def release(self, sequence: Sequence) -> None:
        self._pool.release(pages for _, pages in self._held.pop(sequence, ()))
        sequence.num_unreached = len(sequence.request.media)

    def _reached(self, sequence: Sequence, start: int, stop: int) -> Iterator[tuple[int, Media]]:
        """The items that the tokens from `start` to `stop` read, and that it does not hold yet."""
        media = sequence.request.media
        for index in range(len(media) - sequence.num_unreached, len(media)):
            if media[index].start >= stop:
                return
            if self._last_use(media[index]) > start:
                yield index, media[index]

    def _last_use(self, item: Media) -> int:
        return NEVER if self._limits.context_rows else item.end

    def _num_rows(self, item: Media) -> int:
        return self._limits.context_rows or item.length

    def _num_pages(self, item: Media) -> int:
        return -(-self._num_rows(item) // self._limits.page_size)


def _key(sequence: Sequence, item: Media) -> bytes:
    """It includes the salt, so that a quick cache hit cannot reveal another client's media."""
    return sequence.owner + item.digest
