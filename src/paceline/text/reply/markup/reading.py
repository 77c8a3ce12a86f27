"""Reading calls by a format's layouts."""

from abc import ABC, abstractmethod
from dataclasses import replace

from paceline.text.reply.cursor import Cursor, Malformed, Reading
from paceline.text.reply.markup import objects
from paceline.text.reply.markup.layout import (
    TAG,
    CallObject,
    Layout,
    Markup,
    Maybe,
    Part,
    Slot,
    pieces,
)
from paceline.text.reply.markup.objects import CallReader
from paceline.text.reply.markup.parameters import ParameterReader
from paceline.text.reply.tools import NAME, is_name


class Syntax(ABC):
    """How calls are read."""

    openers: tuple[str, ...]  # where one of these stands in the content, calls may begin
    begins_bare = False  # whether a message may begin with a call that has no opener

    @abstractmethod
    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        """Read from the opener to the end of its calls. Must take the opener before it fails."""


class MarkupSyntax(Syntax):
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        leads = dict.fromkeys(layout.lead for layout in markup.layouts)
        self.openers = tuple(sorted(filter(None, leads), key=len, reverse=True))
        self.begins_bare = "" in leads

    def read(self, reader: CallReader, opener: str) -> Reading[None]:
        """Tries each layout in turn. If all fail, the cursor is as far on as any got."""
        cursor, calls, furthest = reader.cursor, reader.writer.calls, len(opener)
        mark = cursor.mark()
        for layout in self._markup.layouts:
            if layout.lead != opener:
                continue
            try:
                return (yield from self._read_calls(reader, layout))
            except Malformed:
                if reader.writer.calls > calls:
                    raise
                furthest = max(furthest, len(cursor.rewind(mark)))
        cursor.advance(furthest)
        raise Malformed

    def _read_calls(self, reader: CallReader, layout: Layout) -> Reading[None]:
        cursor = reader.cursor
        if not layout.is_marked and not isinstance(layout.call[0], CallObject):
            reader = yield from _without_unheld_tools(reader, layout)
        yield from cursor.take(layout.opener)
        yield from cursor.require(pieces(layout.begin))
        yield from self._read_call(reader, layout)
        while not (yield from _take_closers(cursor, pieces(layout.end))):
            cursor.settle()
            if layout.between is None or not (yield from self._read_next(reader, layout)):
                break
        yield from cursor.takes(pieces(layout.stop))
        cursor.settle()

    def _read_next(self, reader: CallReader, layout: Layout) -> Reading[bool]:
        """Whether the list went on. What only looks like one more call is left unread."""
        cursor, calls = reader.cursor, reader.writer.calls
        mark, between = cursor.mark(), pieces(layout.between or "")
        if not (yield from cursor.takes(between)) and not (yield from cursor.takes((",",))):
            return False
        if cursor.mark() > mark:  # a list may end with its separator
            yield from cursor.skip_space()
            if not (yield from cursor.peek()) or (yield from cursor.sees(*pieces(layout.end)[:1])):
                return True
        try:
            yield from self._read_call(reader, layout)
        except Malformed:
            if reader.writer.calls > calls:
                raise
            cursor.rewind(mark)
            return False
        return True

    def _read_call(self, reader: CallReader, layout: Layout) -> Reading[None]:
        cursor, marked = reader.cursor, TAG.search(layout.opener) is not None
        name = written_id = ""
        for index, part in enumerate(layout.call):
            rest = layout.call[index + 1 :]
            match part:
                case str():
                    yield from cursor.require(pieces(part))
                case Maybe(text, slot):
                    if (yield from cursor.takes(pieces(text))) and slot:
                        written_id = yield from _read_word(cursor, rest)
                case Slot.ID:
                    written_id = yield from _read_word(cursor, rest)
                case Slot.NAME:
                    name = yield from _read_word(cursor, rest)
                    if not (is_name(name) if marked else name in reader.use.tools):
                        raise Malformed
                case CallObject():
                    yield from objects.read_call(reader, part, marked)
                    break
                case Slot.ARGUMENTS:
                    call_id = f"functions.{name}:{written_id}" * (self._markup.ids == "named")
                    yield from _read_arguments(reader, layout, name, call_id, _pieces_of(rest))
                    break
        for part in rest:  # the call is whole, so none of this can undo it
            if part is Slot.ID or part is Slot.NAME:
                yield from _read_word(cursor, ())
            elif not (yield from _take_closers(cursor, _pieces_of((part,)))):
                break


def _without_unheld_tools(reader: CallReader, layout: Layout) -> Reading[CallReader]:
    """Drop the tools that have grammars, unless the text begins exactly as their constraint does.

    Otherwise the constraint was never triggered, and such a call would not have followed it.
    """
    cursor, _, use = reader
    if not any(map(use.needs_head, use.tools)):
        return reader
    if (yield from cursor.sees(*(head[0] for head in map(layout.head, use.tools) if head))):
        return reader
    others = {name: tool for name, tool in use.tools.items() if not use.needs_head(name)}
    return reader._replace(use=replace(use, tools=others))


def _read_arguments(
    reader: CallReader, layout: Layout, name: str, call_id: str, closers: tuple[str, ...]
) -> Reading[None]:
    sink = objects.starting(reader, name, call_id)
    if layout.parameters is None:
        return objects.read_arguments(reader.cursor, sink, layout.dialect)
    # Any one of these shows that no parameter follows, since models skip some.
    ends = tuple(dict.fromkeys((*closers[:1], *pieces(layout.end)[:1], *pieces(layout.stop))))
    if not layout.parameters.before:  # then a key could begin like any of them
        ends = ends[:1]
    parameters = ParameterReader(reader.cursor, sink, layout, reader.use.tools.get(name))
    return parameters.read(ends, ends_with_reply=not closers and not layout.end)


def _read_word(cursor: Cursor, rest: tuple[Part, ...]) -> Reading[str]:
    """A name or an id. The text after it may begin with characters that a name can have."""
    yield from cursor.skip_space()
    mark = cursor.mark()
    word = yield from cursor.run(NAME)
    following = NAME.match(rest[0]) if rest and isinstance(rest[0], str) else None
    if following and following[0] and following[0] in word:
        cursor.rewind(mark)
        return cursor.advance(word.rindex(following[0]))
    return word


def _take_closers(cursor: Cursor, closers: tuple[str, ...]) -> Reading[bool]:
    """Those that are there. Whether there was any."""
    mark = cursor.mark()
    for closer in closers:
        if not (yield from cursor.takes((closer,))):
            break
    return cursor.mark() > mark


def _pieces_of(parts: tuple[Part, ...]) -> tuple[str, ...]:
    return tuple(piece for part in parts if isinstance(part, str) for piece in pieces(part))
