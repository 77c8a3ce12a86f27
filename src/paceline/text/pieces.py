"""The bytes that each token adds to a text."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import tokenizers

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class PieceTable(dict[int, bytes]):
    """Token id to bytes, filled as ids are met. An id with no token has no bytes."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def __missing__(self, token_id: int) -> bytes:
        piece = self[token_id] = self._read(token_id)
        return piece


class Pieces:
    """Decoders treat only the start of a text specially, and output always follows a prompt.

    So a token's bytes do not depend on its neighbours, and detokenizing is a table look-up.
    """

    def __init__(self, read: Callable[[int], bytes], special: Mapping[int, str]) -> None:
        self.all = PieceTable(read)
        self.without_special = PieceTable(lambda i: b"" if i in special else read(i))
        self.unspaced_special = PieceTable(
            lambda i: special[i].encode() if i in special else read(i)
        )


class PieceReader:
    """For the `tokenizers` library."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._decoder = backend.decoder
        self._added = set(backend.get_added_tokens_decoder())
        stages = _stages(json.loads(self._decoder.__getstate__())) if self._decoder else set()
        self._byte_of = _byte_level_alphabet() if "ByteLevel" in stages else None
        self._has_byte_tokens = "ByteFallback" in stages

    def __call__(self, token_id: int) -> bytes:
        token: str | None = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._byte_of is not None:
            if token_id in self._added or not all(char in self._byte_of for char in token):
                return token.encode()
            return bytes(self._byte_of[char] for char in token)
        if self._has_byte_tokens and (match := BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if self._decoder is None:
            return f" {token}".encode()
        after_a_word: str = self._decoder.decode(["a", token])
        return after_a_word.removeprefix("a").encode()


def _stages(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_stages, decoder.get("decoders", ())))


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(visible))
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}
