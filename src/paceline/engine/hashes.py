"""The names under which the prefix cache knows a sequence's blocks."""

import hashlib
import struct
from collections.abc import Mapping, Sequence

from msgspec.msgpack import encode

from paceline.messages import AdapterSpec, Media


def root_hash(cache_salt: str | None, adapter: AdapterSpec | None = None) -> bytes:
    """What a first block is chained to. Different salts or adapters never share blocks."""
    salt = (cache_salt or "").encode(errors="surrogatepass")
    key = b"" if adapter is None else hashlib.blake2b(encode(adapter)).digest()
    return hashlib.blake2b(salt, digest_size=16, key=key, person=b"salt").digest()


def media_marks(media: Sequence[Media], first: int, block_size: int) -> dict[int, bytes]:
    """What sets apart the blocks in which items start, by their index from block `first`."""
    marks: dict[int, bytes] = {}
    for item in media:
        index = item.start // block_size - first
        marks[index] = marks.get(index, b"") + encode((item.start, item.length, item.digest))
    return marks


def block_hashes(
    parent: bytes,
    token_ids: Sequence[int],
    block_size: int,
    lookahead: int = 0,
    marks: Mapping[int, bytes] | None = None,
) -> list[bytes]:
    """Names each full block, with its mark, all before it and the `lookahead` tokens after it.

    A collision would leak a prompt, hence BLAKE2.
    """
    data, hashes = struct.pack(f"{len(token_ids)}i", *token_ids), []
    step, span = 4 * block_size, 4 * (block_size + lookahead)
    for start in range(0, len(data) - span + 1, step):
        content = parent + data[start : start + span]
        if marks:
            content += marks.get(start // step, b"")
        parent = hashlib.blake2b(content, digest_size=16).digest()
        hashes.append(parent)
    return hashes
