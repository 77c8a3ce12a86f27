import random

import pytest

from paceline.engine.cache.pool import BlockPool
from paceline.engine.hashes import block_hashes, root_hash


def blocks_of(holdings):
    return {block for holding in holdings for stripe in holding for block in stripe}


@pytest.mark.parametrize("seed", range(20))
def test_no_block_is_lost_shared_by_mistake_or_found_stale(seed):
    rng, pool = random.Random(seed), BlockPool(24)
    holdings, contents = [], {}  # contents: what was last written to each block
    for _ in range(500):
        if holdings and rng.random() < 0.45:
            pool.release(holdings.pop(rng.randrange(len(holdings))))
        else:
            width = rng.choice([1, 3])
            hashes = [root_hash(str(width))]
            for _ in range(rng.randint(1, 5)):
                hashes += block_hashes(hashes[-1], [rng.randrange(2)], 1)
            del hashes[0]
            shared = pool.cached_run(hashes)
            for stripe, digest in zip(shared, hashes, strict=False):
                assert [contents[block] for block in stripe] == [digest] * width
            count, held = len(hashes) - len(shared), blocks_of([*holdings, shared])
            fits = pool.num_idle(shared) + count * width <= pool.num_free
            assert fits == (len(held) + count * width <= 24)
            if fits:
                pool.hold(shared)
                new = pool.allocate(count, width)
                assert len(blocks_of([new]) - held) == count * width
                for stripe, digest in zip(new, hashes[len(shared) :], strict=True):
                    contents |= dict.fromkeys(stripe, digest)
                    if rng.random() < 0.8:
                        pool.publish([stripe], [digest])
                holdings.append(shared + new)
        assert pool.num_free == 24 - len(blocks_of(holdings))
    for holding in holdings:
        pool.release(holding)
    assert blocks_of([pool.allocate(24, 1)]) == set(range(24))


def test_blank_blocks_go_first_then_those_released_first():
    pool = BlockPool(5)
    for names in ([b"a", b"ab"], [b"x", b"xy"]):
        stripes = pool.allocate(2, 1)
        pool.publish(stripes, names)
        pool.release(reversed(stripes))
    cached = []
    for _ in range(4):
        pool.allocate(1, 1)
        cached.append([len(pool.cached_run(p)) for p in ([b"a", b"ab"], [b"x", b"xy"])])
    assert cached == [[2, 2], [1, 2], [0, 2], [0, 1]]
