"""A model's tokens as bytes, and sets of them.

A set of tokens is a Python integer whose bit i stands for token i. Its little-endian bytes are
the packed bitmask that `Ops.mask_logits` takes.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

from paceline.text.tokenizer import Tokenizer

TokenSet: TypeAlias = int


def token_set(token_ids: Iterable[int]) -> TokenSet:
    ids = list(token_ids)
    packed = bytearray(max(ids, default=0) // 8 + 1)
    for token_id in ids:
        packed[token_id >> 3] |= 1 << (token_id & 7)
    return int.from_bytes(packed, "little")


class Vocabulary:
    """`size` is the model's. An id that the tokenizer lacks has no bytes, and is never text."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: tuple[int, ...]) -> None:
        self._tokenizer = tokenizer
        self.size = size
        self.mask_bytes = -(-size // 32) * 4
        self.everything: TokenSet = (1 << size) - 1
        self.eos_token_ids = eos_token_ids
        known = min(size, len(tokenizer))
        self.pieces = [tokenizer.token_bytes(i) for i in range(known)] + [b""] * (size - known)
        self.special_ids = {i for i in tokenizer.all_special_ids if i < size}
        self.special_ids.update(eos_token_ids)
        # What each token adds to the text that a grammar sees.
        self.texts = [b"" if i in self.special_ids else p for i, p in enumerate(self.pieces)]
        self._id_of_text = {text: i for i, text in enumerate(self.texts) if text}
        self._id_of_special = {self.pieces[i]: i for i in self.special_ids if self.pieces[i]}
        self._longest = max(map(len, self.texts))

    def specials_in(self, text: bytes) -> list[int]:
        return [i for piece, i in self._id_of_special.items() if piece in text]

    def spell(self, text: bytes) -> list[int]:
        """Ordinary tokens that make exactly `text`: the tokenizer's own choice, if that does."""
        with suppress(UnicodeDecodeError):
            # The second try sheds the space that some tokenizers put before a text.
            for lead in "", "\n":
                ids = self._tokenizer.encode(lead + text.decode(), False)
                ids = ids[len(self._tokenizer.encode(lead, False)) :] if lead else ids
                if all(i < self.size and self.texts[i] for i in ids) and self.join(ids) == text:
                    return ids
        return self._spell_greedily(text)

    def first_token(self, text: bytes) -> int | None:
        """The token that a model would begin `text` with, which may be a special one."""
        for special in self.specials_in(text):
            before, _, _ = text.partition(self.pieces[special])
            if not before:
                return special
            text = before
        return next(iter(self.spell(text)), None)

    def join(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(self.pieces[i] for i in token_ids)

    def _spell_greedily(self, text: bytes) -> list[int]:
        """Stops short at a byte that no token holds."""
        ids, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + self._longest), start, -1)
            end = next((end for end in ends if text[start:end] in self._id_of_text), None)
            if end is None:
                break
            ids.append(self._id_of_text[text[start:end]])
            start = end
        return ids
