import random

import pytest

from paceline.engine.block_pool import BlockPool, block_hash, root_hash


@pytest.mark.parametrize("seed", range(20))
def test_no_block_is_lost_shared_by_mistake_or_found_stale(seed):
    rng, pool = random.Random(seed), BlockPool(12)
    holdings, contents = [], {}  # contents: what was last written to each block
    for _ in range(500):
        if holdings and rng.random() < 0.45:
            pool.release(holdings.pop(rng.randrange(len(holdings))))
        else:
            hashes = [root_hash(None)]
            for _ in range(rng.randint(1, 5)):
                hashes.append(block_hash(hashes[-1], [rng.randrange(2)]))
            del hashes[0]
            shared = pool.cached_prefix(hashes)
            assert [contents[block] for block in shared] == hashes[: len(shared)]
            held = {block for holding in holdings for block in holding}
            count = len(hashes) - len(shared)
            blocks = pool.acquire(count, shared)
            assert (blocks is not None) == (len(held.union(shared)) + count <= 12)
            if blocks is not None:
                assert len(set(blocks)) == len(hashes) and held.isdisjoint(blocks[len(shared) :])
                for block, digest in list(zip(blocks, hashes, strict=True))[len(shared) :]:
                    contents[block] = digest
                    if rng.random() < 0.8:
                        pool.publish(block, digest)
                holdings.append(blocks)
        assert pool.num_free == 12 - len({block for holding in holdings for block in holding})
    for holding in holdings:
        pool.release(holding)
    assert sorted(pool.acquire(12)) == list(range(12))


def test_blank_blocks_go_first_then_the_oldest_tail():
    pool = BlockPool(5)
    for names in ([b"a", b"ab"], [b"x", b"xy"]):
        blocks = pool.acquire(2)
        for block, name in zip(blocks, names, strict=True):
            pool.publish(block, name)
        pool.release(blocks)
    cached = []
    for _ in range(4):
        pool.acquire(1)
        cached.append([len(pool.cached_prefix(p)) for p in ([b"a", b"ab"], [b"x", b"xy"])])
    assert cached == [[2, 2], [1, 2], [0, 2], [0, 1]]
