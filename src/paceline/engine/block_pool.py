"""Who holds which block of the KV cache, and which blocks still hold a known prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from msgspec.msgpack import encode

from paceline.messages import AdapterSpec


def root_hash(cache_salt: str | None, adapter: AdapterSpec | None = None) -> bytes:
    """What a first block is chained to. Different salts or adapters never share blocks."""
    salt = (cache_salt or "").encode(errors="surrogatepass")
    key = b"" if adapter is None else hashlib.blake2b(encode(adapter)).digest()
    return hashlib.blake2b(salt, digest_size=16, key=key, person=b"salt").digest()


def block_hash(parent: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full block and all before it. A collision would leak a prompt, hence BLAKE2."""
    return hashlib.blake2b(parent + array("i", token_ids).tobytes(), digest_size=16).digest()


class BlockPool:
    """Every block is in exactly one state: held, idle (free, but still cached) or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        # A stack, so that pages already touched are used again before new ones.
        self._blank = list(range(num_blocks - 1, -1, -1))
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest leading run of `hashes` that is cached."""
        blocks = []
        for digest in hashes:
            block = self._block_by_hash.get(digest)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold `shared` and `count` new blocks and return them all, or if short, do nothing."""
        if count + sum(block in self._idle for block in shared) > self.num_free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [
            *shared,
            *(self._blank.pop() if self._blank else self._evict() for _ in range(count)),
        ]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix outlives its tail
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._hash_by_block:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a held, full block for reuse, unless its twin is on offer already."""
        if digest not in self._block_by_hash:
            self._block_by_hash[digest] = block
            self._hash_by_block[block] = digest

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
