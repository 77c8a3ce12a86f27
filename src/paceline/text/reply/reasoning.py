"""The markers around a model's reasoning, and where a prompt leaves it."""

import re
import string
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from paceline.text.reply.cursor import Cursor, Reading
from paceline.text.reply.writer import Writer

_NEWLINES = re.compile(r"\n*")
_SPACES = tuple(string.whitespace)  # those that a grammar, which reads bytes, passes over too


class ReasoningMarkers(NamedTuple):
    start: str
    end: str


_THINK = ReasoningMarkers("<think>", "</think>")
REASONING_PARSERS = {
    "deepseek_r1": _THINK,
    "deepseek_v3": _THINK,
    "glm45": _THINK,
    "mistral": ReasoningMarkers("[THINK]", "[/THINK]"),
    "qwen3": _THINK,
}


class ReasoningState(Enum):
    """Where a prompt leaves the model."""

    MAY_OPEN = auto()  # the reply reasons if it begins with the start marker
    OPENED = auto()  # the prompt ends with the start marker
    UNDER_WAY = auto()  # the prompt ends with some reasoning, which the reply continues
    CLOSED = auto()


def state_after(
    prompt: str, markers: ReasoningMarkers, turn_marks: Iterable[str]
) -> ReasoningState:
    """Only the last turn counts: a marker that a user wrote has a turn's mark after it."""
    start, end = prompt.rfind(markers.start), prompt.rfind(markers.end)
    is_open = start >= (end + len(markers.end) if end >= 0 else 0)
    if not is_open and end < 0:
        return ReasoningState.MAY_OPEN
    tail = prompt[start + len(markers.start) if is_open else end + len(markers.end) :]
    if not tail.strip():
        return ReasoningState.OPENED if is_open else ReasoningState.CLOSED
    if any(mark in tail for mark in turn_marks):
        return ReasoningState.MAY_OPEN
    return ReasoningState.UNDER_WAY if is_open else ReasoningState.CLOSED


def read_reasoning(
    cursor: Cursor, writer: Writer, markers: ReasoningMarkers, state: ReasoningState
) -> Reading[None]:
    """Line breaks next to a marker belong to the markup. What is left unsettled is content."""
    if state is ReasoningState.CLOSED:
        return
    if state is not ReasoningState.UNDER_WAY:
        awaited = markers[:1] if state is ReasoningState.MAY_OPEN else markers
        if (yield from _skip_to(cursor, _SPACES, *awaited)) == markers.start:
            yield from cursor.take(markers.start)
            yield from _skip_to(cursor, ("\n",), markers.end)
        elif state is ReasoningState.MAY_OPEN:
            return
        else:
            writer.reasoning(cursor.settle().lstrip("\n"))
    yield from cursor.pour_until((markers.end,), writer.reasoning)
    yield from cursor.take(markers.end)
    yield from cursor.run(_NEWLINES)
    writer.end_reasoning()


def _skip_to(cursor: Cursor, spaces: tuple[str, ...], *markers: str) -> Reading[str]:
    """The marker that follows the spaces, unread, or "". It may itself begin with some."""
    while not (marker := (yield from cursor.sees(*markers))) and (yield from cursor.take(*spaces)):
        pass
    return marker
