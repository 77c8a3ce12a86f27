"""The streaming core: reasoning, then content among which a format's calls may begin."""

from paceline.text.reply.cursor import Cursor, Malformed, Reading
from paceline.text.reply.events import Event, Reply
from paceline.text.reply.markup.base import CallReader, Syntax
from paceline.text.reply.reasoning import ReasoningMarkers, ReasoningState, read_reasoning
from paceline.text.reply.tools import ToolUse
from paceline.text.reply.writer import Writer


class ReplyParser:
    """Parses one generated sample. No text makes it raise."""

    def __init__(
        self,
        reasoning: ReasoningMarkers | None,
        state: ReasoningState,
        syntax: Syntax,
        use: ToolUse,
    ) -> None:
        self._cursor = cursor = Cursor()
        self._writer = writer = Writer(cursor, syntax.new_id, use.parallel)
        self._reading = _read_reply(CallReader(cursor, writer, use), reasoning, state, syntax)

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


def _read_reply(
    reader: CallReader, reasoning: ReasoningMarkers | None, state: ReasoningState, syntax: Syntax
) -> Reading[None]:
    cursor, writer, use = reader
    if reasoning is not None:
        yield from read_reasoning(cursor, writer, reasoning, state)
    openers = syntax.openers if use.tools else ()
    content = writer.content_among_calls if openers else writer.content
    content(cursor.settle())
    while opener := (yield from cursor.pour_until(openers, content)):
        try:
            yield from syntax.read(reader, opener)
            cursor.settle()
        except Malformed:
            content(cursor.settle())
    writer.end_content()
