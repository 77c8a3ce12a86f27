"""The names under which the prefix cache knows a sequence's blocks."""

import hashlib
from array import array
from collections.abc import Sequence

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
