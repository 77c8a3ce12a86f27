"""Collecting a reply's events, less the whitespace that only sets markup apart."""

from collections.abc import Callable
from itertools import groupby

from paceline.text.reply.cursor import Cursor, Malformed
from paceline.text.reply.events import CallArguments, CallStart, Content, Event, Reasoning

_Kind = type[Reasoning] | type[Content] | int | CallStart  # a number: that call's arguments


class Writer:
    """Each event accounts for all that the cursor has read, so writing one settles the cursor."""

    def __init__(self, cursor: Cursor, new_id: Callable[[], str], parallel: bool) -> None:
        self._cursor = cursor
        self._new_id = new_id
        self._parallel = parallel
        self._pieces: list[tuple[_Kind, str]] = []
        self._space: list[str] = []  # held until it is known whether markup follows
        self._has_content = False
        self._follows_call = False
        self.calls = 0

    def drain(self) -> list[Event]:
        pieces, self._pieces = self._pieces, []
        if len(pieces) == 1:
            return [_event(*pieces[0])]
        runs = groupby(pieces, key=lambda piece: piece[0])
        return [_event(kind, "".join(text for _, text in run)) for kind, run in runs]

    def reasoning(self, text: str) -> None:
        self._write_trimmed(Reasoning, text, text.rstrip("\n"))

    def skip_markup(self) -> None:
        """What was just read is markup, and so is the whitespace before it."""
        self._cursor.settle()
        self._space.clear()

    def content(self, text: str) -> None:
        """With no call to come, no whitespace needs holding."""
        self._write(Content, text)

    def content_among_calls(self, text: str) -> None:
        if self._follows_call and not self._has_content:
            text = text.lstrip()
        if visible := text.rstrip():
            self._has_content, self._follows_call = True, False
        self._write_trimmed(Content, text, visible)

    def end_content(self) -> None:
        if not self._follows_call:
            self._write(Content, "".join(self._space))

    def start_call(self, name: str, call_id: str = "") -> None:
        if self.calls and not self._parallel:
            raise Malformed
        self._cursor.settle()
        self._space.clear()
        self._follows_call = True
        self._pieces.append((CallStart(self.calls, call_id or self._new_id(), name), ""))
        self.calls += 1

    def arguments(self, text: str) -> None:
        self._write(self.calls - 1, text)

    def _write_trimmed(self, kind: _Kind, text: str, visible: str) -> None:
        self._cursor.settle()
        if visible:
            self._pieces.append((kind, "".join(self._space) + visible))
            self._space.clear()
        if len(visible) < len(text):
            self._space.append(text[len(visible) :])

    def _write(self, kind: _Kind, text: str) -> None:
        self._cursor.settle()
        if text:
            self._pieces.append((kind, text))


def _event(kind: _Kind, text: str) -> Event:
    if isinstance(kind, CallStart):
        return kind
    return CallArguments(kind, text) if isinstance(kind, int) else kind(text)
