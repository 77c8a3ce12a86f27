"""Turning a sequence's tokens into text as they arrive, and finding stop strings in it."""

from codecs import utf_8_decode
from collections.abc import Sequence

from paceline.text.pieces import PieceTable


class Detokenizer:
    """Work per token is constant, and the text is the same however the tokens are grouped."""

    __slots__ = ("_partial", "_pieces")

    def __init__(self, pieces: PieceTable) -> None:
        self._pieces = pieces
        self._partial = b""  # the start of a character: at most 3 bytes

    def decode(self, token_ids: Sequence[int], final: bool = False) -> str:
        """The text that these tokens complete. With `final`, a cut character becomes U+FFFD."""
        if len(token_ids) == 1:
            data = self._partial + self._pieces[token_ids[0]]
        else:
            data = self._partial + b"".join(map(self._pieces.__getitem__, token_ids))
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
        for stop in self._stops:
            if may_stop and stop in window and (last_text := self._cut(window, seen)) is not None:
                return last_text
        certain = len(window) - self._keep
        if certain <= 0:
            self._tail = window
            return text if self._include else ""
        self._tail = window[certain:]
        return text if self._include else window[:certain]

    def _cut(self, window: str, seen: int) -> str | None:
        """The last of the text, if a stop string ends past the first `seen` characters."""
        end = len(window) + 1
        for stop in self._stops:
            start = window.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0 and start + len(stop) < end:
                self.matched, end = stop, start + len(stop)
        if self.matched is None:
            return None
        self._tail = ""
        return window[seen:end] if self._include else window[: end - len(self.matched)]

    def flush(self) -> str:
        """The text held back, once no more will come."""
        tail, self._tail = self._tail, ""
        return "" if self._include else tail
