"""One sample of a turn as a run of parts: reasoning, content and calls.

A whole reply is a stream of one piece, so the APIs build both from the same steps.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import msgspec

from paceline.outputs import CompletionOutput
from paceline.text.reply import CallArguments, CallStart, Content, Event, Reasoning, ReplyParser
from paceline.text.tokenizer import Tokenizer

Kind = Literal["reasoning", "content", "call"]


@dataclass(slots=True)
class Part:
    kind: Kind
    index: int  # among the sample's parts
    call: CallStart | None = None
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.texts)

    def arguments(self) -> dict[str, Any] | None:
        """None if the call was cut short, or is malformed."""
        try:
            return msgspec.json.decode(self.text, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return None


class Step(NamedTuple):
    """A part opens, grows any number of times, and closes before the next opens."""

    action: Literal["open", "grow", "close"]
    part: Part
    text: str = ""


class Transcript:
    def __init__(self, parser: ReplyParser | None, *, include_reasoning: bool) -> None:
        """With no parser, all text is content."""
        self.parts: list[Part] = []
        self._parser = parser
        self._include_reasoning = include_reasoning
        self._has_reasoned = False
        self._token_ids: list[int] = []

    def add(self, output: CompletionOutput) -> list[Step]:
        steps: list[Step] = []
        for event in self._events(output):
            match event:
                case Content(text):
                    self._write("content", text, steps)
                case Reasoning(text):
                    self._has_reasoned = True
                    if self._include_reasoning:
                        self._write("reasoning", text, steps)
                case CallStart():
                    self._open("call", steps, event)
                case CallArguments(_, text):
                    self._write("call", text, steps)
        if output.finished():
            if not self.parts:
                self._open("content", steps)
            steps.append(Step("close", self.parts[-1]))
        return steps

    def text(self, kind: Kind) -> str | None:
        texts = [part.text for part in self.parts if part.kind == kind]
        return "".join(texts) if texts else None

    def asks_for_calls(self) -> bool:
        """Whether there are calls, and a client can run them all."""
        calls = [part for part in self.parts if part.call]
        return bool(calls) and all(call.arguments() is not None for call in calls)

    def count_reasoning_tokens(self, tokenizer: Tokenizer, end_marker: str) -> int:
        """Those up to the end marker's last, or all if the reasoning has not ended."""
        if not self._has_reasoned:
            return 0
        pieces = list(map(tokenizer.token_bytes, self._token_ids))
        reasoning, marker, _ = b"".join(pieces).partition(end_marker.encode())
        return bisect_left(list(accumulate(map(len, pieces))), len(reasoning + marker)) + 1

    def _events(self, output: CompletionOutput) -> list[Event]:
        if self._parser is None:
            return [Content(output.text)] if output.text else []
        self._token_ids += output.token_ids
        events = self._parser.feed(output.text)
        return events + self._parser.finish() if output.finished() else events

    def _write(self, kind: Kind, text: str, steps: list[Step]) -> None:
        if not self.parts or self.parts[-1].kind != kind:
            self._open(kind, steps)
        self.parts[-1].texts.append(text)
        steps.append(Step("grow", self.parts[-1], text))

    def _open(self, kind: Kind, steps: list[Step], call: CallStart | None = None) -> None:
        if self.parts:
            steps.append(Step("close", self.parts[-1]))
        self.parts.append(Part(kind, len(self.parts), call))
        steps.append(Step("open", self.parts[-1]))
