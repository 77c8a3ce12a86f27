"""Reading text that is still arriving.

A reader is a generator, written as if the whole text were there, that yields when it needs more.
No method decides on text that has yet to come, so where the text was cut cannot change a result.
A reader may go back to try another reading, but a fixed number of times, so the work is linear.
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text at the cursor does not continue the markup, or there is no more."""


class Cursor:
    __slots__ = ("_at", "_ended", "_is_held", "_taken", "_text")

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._is_held = False
        self._taken: list[str] = []  # read, but not yet part of any event

    def extend(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self) -> None:
        self._ended = True

    def settle(self) -> str:
        """What was read since the last call. It becomes content if the markup proves false."""
        if self._is_held:
            return ""
        taken = "".join(self._taken)
        self._taken.clear()
        return taken

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Nothing is settled meanwhile, so all that is read can be put back."""
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    def mark(self) -> int:
        """This place, for `rewind`. It holds until the cursor is settled."""
        return len(self._taken)

    def rewind(self, mark: int) -> str:
        """Put back what was read since the mark, and return it."""
        text = "".join(self._taken[mark:])
        del self._taken[mark:]
        if len(text) > self._at:
            self._text, self._at = text + self._text[self._at :], 0
        else:
            self._at -= len(text)
        return text

    def has_read(self, text: str) -> bool:
        """Whether what is not yet settled ends with the text."""
        return "".join(self._taken[-len(text) :]).endswith(text)

    def advance(self, count: int) -> str:
        """Only over text that has been seen to be there."""
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if text:
            self._taken.append(text)
        return text

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters. There are fewer only at the end."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, *options: str) -> Reading[str]:
        """The first of the options that comes next, or ""."""
        for option in options:
            while (ahead := self._text[self._at : self._at + len(option)]) != option:
                if self._ended or not option.startswith(ahead):
                    break
                yield
            else:
                return option
        return ""

    def take(self, *options: str) -> Reading[str]:
        return self.advance(len((yield from self.sees(*options))))

    def token(self, *options: str) -> Reading[str]:
        """`take`, after any whitespace."""
        yield from self.skip_space()
        return (yield from self.take(*options))

    def expect(self, *options: str) -> Reading[str]:
        if found := (yield from self.token(*options)):
            return found
        raise Malformed

    def takes(self, pieces: tuple[str, ...]) -> Reading[bool]:
        """Read all of the pieces, each after any whitespace, or else nothing."""
        mark = self.mark()
        for piece in pieces:
            if not (yield from self.token(piece)):
                self.rewind(mark)
                return False
        return True

    def require(self, pieces: tuple[str, ...]) -> Reading[None]:
        for piece in pieces:
            yield from self.expect(piece)

    def pour(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass on a run as it arrives. The pattern is one class of characters, then `*`."""
        while True:
            run = characters.match(self._text, self._at)
            if run and run.end() > self._at:
                sink(self.advance(run.end() - self._at))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.pour(characters, parts.append)
        return "".join(parts)

    def skip_space(self) -> Reading[str]:
        return self.run(_SPACE)

    def pour_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text on up to a marker, which is returned unread, or to the end, which gives ""."""
        ordinary = _cannot_begin(markers)
        while True:
            yield from self.pour(ordinary, sink)
            if (marker := (yield from self.sees(*markers))) or self._at == len(self._text):
                return marker
            sink(self.advance(1))


@lru_cache(maxsize=64)
def _cannot_begin(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = re.escape("".join({marker[0] for marker in markers}))
    return re.compile(f"[^{initials}]*" if initials else "(?s).*")
