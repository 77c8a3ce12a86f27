"""What a reply is made of, piece by piece and as a whole."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """Follows its call's start, or more of its arguments, with no other event between."""

    index: int
    text: str


Event = Reasoning | Content | CallStart | CallArguments


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, or the start of one if the call was cut or malformed


@dataclass(frozen=True, slots=True)
class Reply:
    reasoning: str
    content: str
    calls: list[ToolCall]

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Reply":
        reasoning, content = [], []
        calls: list[tuple[CallStart, list[str]]] = []
        for event in events:
            match event:
                case Reasoning():
                    reasoning.append(event.text)
                case Content():
                    content.append(event.text)
                case CallStart():
                    calls.append((event, []))
                case CallArguments():
                    calls[event.index][1].append(event.text)
        whole_calls = [ToolCall(start.id, start.name, "".join(parts)) for start, parts in calls]
        return cls("".join(reasoning), "".join(content), whole_calls)
