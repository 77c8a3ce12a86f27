"""The streaming core: reasoning, then content among which a format's calls may begin."""

import re
import string
from collections.abc import Callable

from paceline.text.reply.cursor import Cursor, Malformed, Reading
from paceline.text.reply.events import Event, Reply
from paceline.text.reply.markup.objects import CallReader
from paceline.text.reply.markup.reading import Syntax
from paceline.text.reply.reasoning import Framing, ReasoningMarkers, ReasoningState
from paceline.text.reply.tools import ToolUse
from paceline.text.reply.writer import Writer

_NEWLINES = re.compile(r"\n*")
_SPACES = tuple(string.whitespace)  # those that a grammar, which reads bytes, passes over too
_CHUNK_CHARS = 64


class ReplyParser:
    """Parses one generated sample. No text makes it raise."""

    def __init__(
        self,
        reasoning: ReasoningMarkers | None,
        state: ReasoningState,
        framing: Framing,
        syntax: Syntax,
        use: ToolUse,
        new_id: Callable[[], str],
    ) -> None:
        self._cursor = Cursor()
        self._writer = Writer(self._cursor, new_id, use.parallel)
        self._reader = CallReader(self._cursor, self._writer, use)
        self._markers, self._framing, self._syntax = reasoning, framing, syntax
        self._openers = syntax.openers if use.tools else ()
        self._new_id = new_id
        self._reading = self._read_reply(state)

    def feed(self, text: str) -> list[Event]:
        """The events that the text so far makes certain."""
        self._cursor.extend(text)
        next(self._reading, None)
        return self._writer.drain()

    def finish(self) -> list[Event]:
        self._cursor.end()
        return self.feed("")

    def parse(self, text: str) -> Reply:
        """For a text that is already whole."""
        return Reply.of(self.feed(text) + self.finish())

    def _read_reply(self, state: ReasoningState) -> Reading[None]:
        cursor, writer, ends = self._cursor, self._writer, self._framing.ends
        may_meet_markup = ends or self._reader.use.tools
        content = writer.content_among_calls if may_meet_markup else writer.content
        yield from self._read_reasoning(state)
        yield from self._read_message_start()
        while marker := (yield from cursor.pour_until((*self._openers, *ends), content)):
            if marker in self._openers:
                try:
                    yield from self._syntax.read(self._reader, marker)
                except Malformed:
                    content(cursor.settle())
                    continue
                cursor.settle()
            else:
                yield from cursor.take(marker)
                writer.skip_markup()
            yield from self._read_message_start()
        writer.end_content()

    def _read_message_start(self) -> Reading[None]:
        """Pass over what leads to content: headers, more reasoning, and calls with no opener."""
        cursor, framing = self._cursor, self._framing
        while True:
            if framing.turn and (yield from cursor.takes((framing.turn.strip(),))):
                cursor.settle()
                yield from self._read_reasoning(ReasoningState.MAY_OPEN)
                continue
            for start in framing.starts:
                if (yield from cursor.takes((start.lstrip(),))):
                    yield from cursor.run(_NEWLINES)
                    cursor.settle()
                    return
            if not (self._syntax.begins_bare and self._reader.use.tools):
                return
            calls = self._writer.calls
            try:
                yield from self._syntax.read(self._reader, "")
            except Malformed:
                if self._writer.calls == calls:
                    cursor.rewind(0)
                else:
                    self._writer.content_among_calls(cursor.settle())
                return

    def _read_reasoning(self, state: ReasoningState) -> Reading[None]:
        """Line breaks next to a marker belong to the markup."""
        cursor, writer, markers = self._cursor, self._writer, self._markers
        if markers is None or state is ReasoningState.CLOSED:
            return
        if state is not ReasoningState.UNDER_WAY:
            awaited = markers[:1] if state is ReasoningState.MAY_OPEN else markers[:2]
            if (yield from _skip_to(cursor, _SPACES, *awaited)) == markers.start:
                yield from cursor.take(markers.start)
                yield from _skip_to(cursor, ("\n",), markers.end)
                cursor.settle()
            elif state is ReasoningState.MAY_OPEN:
                cursor.rewind(0)
                return
            else:
                writer.reasoning(cursor.settle().lstrip("\n"))
        sought = (markers.end, *(self._openers if markers.may_hold_calls else ()))
        calls = ""
        while not calls:
            opener = yield from cursor.pour_until(sought, writer.reasoning)
            if opener in ("", markers.end):
                break
            calls = yield from self._read_early_calls(opener, markers.end)
        yield from cursor.take(markers.end)
        yield from cursor.run(_NEWLINES)
        writer.skip_markup()
        # A model that wrote its calls too early often writes them again, and means them once.
        if calls and (yield from _takes_long(cursor, calls)):
            cursor.settle()

    def _read_early_calls(self, opener: str, end: str) -> Reading[str]:
        """The text of calls with which the reasoning ends. Calls that prose follows are prose."""
        cursor, writer, use = self._reader
        trial = CallReader(cursor, Writer(cursor, self._new_id, parallel=True), use)
        with cursor.holding():
            try:
                while opener:
                    yield from self._syntax.read(trial, opener)
                    yield from cursor.skip_space()
                    opener = yield from cursor.sees(*self._openers)
                are_last = (yield from cursor.sees(end)) or not (yield from cursor.peek())
            except Malformed:
                are_last = False
        calls = Reply.of(trial.writer.drain()).calls
        has_room = use.parallel or not writer.calls
        if are_last and has_room and all(call.name in use.tools for call in calls):
            text = cursor.settle()
            for call in calls if use.parallel else calls[:1]:
                writer.start_call(call.name, call.id)
                writer.arguments(call.arguments)
            return text.strip()
        count = len(cursor.rewind(0))
        marker_at = (yield from cursor.peek(count + len(end) - 1)).find(end)
        writer.reasoning(cursor.advance(count if marker_at < 0 else marker_at))
        return ""


def _skip_to(cursor: Cursor, spaces: tuple[str, ...], *markers: str) -> Reading[str]:
    """The marker that follows the spaces, unread, or "". It may itself begin with some."""
    while not (marker := (yield from cursor.sees(*markers))) and (yield from cursor.take(*spaces)):
        pass
    return marker


def _takes_long(cursor: Cursor, text: str) -> Reading[bool]:
    """In chunks, so that a text that arrives slowly is not compared again and again."""
    yield from cursor.skip_space()
    for start in range(0, len(text), _CHUNK_CHARS):
        if not (yield from cursor.take(text[start : start + _CHUNK_CHARS])):
            cursor.rewind(0)
            return False
    return True
