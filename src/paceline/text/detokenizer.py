"""Turning a sequence's tokens into text as they arrive, and finding stop strings in it."""

from codecs import utf_8_decode
from collections.abc import Iterable, Sequence

from paceline.text.pieces import PieceTable


class Detokenizer:
    """Work per token is constant, and the text is the same however the tokens are grouped."""

    __slots__ = ("_partial", "_piece")

    def __init__(self, pieces: PieceTable) -> None:
        self._piece = pieces.__getitem__
        self._partial = b""  # the start of a character: at most 3 bytes

    def decode(self, token_ids: Iterable[int], final: bool = False) -> str:
        """The text that these tokens complete. With `final`, a cut character becomes U+FFFD."""
        data = self._partial + b"".join(map(self._piece, token_ids))
        text, used = utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        return text


class StopStrings:
    """Passes text through until a stop string, holding back what might yet begin one."""

    __slots__ = ("_include", "_keep", "_stops", "_tail", "matched")

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops = stops
        self._include = include  # then nothing is ever cut, so nothing is held back
        self._keep = max(map(len, stops)) - 1
        self._tail = ""  # the last `_keep` characters
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now certain. The match that ends first wins."""
        seen = len(self._tail)
        window = self._tail + text
        end = len(window) + 1
        for stop in self._stops if may_stop else ():
            start = window.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0 and start + len(stop) < end:
                self.matched, end = stop, start + len(stop)
        if self.matched is not None:
            self._tail = ""
            return window[seen:end] if self._include else window[: end - len(self.matched)]
        certain = max(0, len(window) - self._keep)
        self._tail = window[certain:]
        return text if self._include else window[:certain]

    def flush(self) -> str:
        """The text held back, once no more will come."""
        tail, self._tail = self._tail, ""
        return "" if self._include else tail
