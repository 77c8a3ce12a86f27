"""A response's output items, and the events that stream them."""

import uuid
from collections.abc import Iterator
from typing import Any

from paceline.logprobs import FlatLogprobs
from paceline.outputs import CompletionOutput
from paceline.server.logprobs import TokenNames, flat
from paceline.server.routes.responses_format import (
    FunctionCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    OutputText,
    ReasoningText,
    ResponsesRequest,
)
from paceline.server.service import Service
from paceline.server.transcript import Part
from paceline.server.turn import StartedTurn

Event = tuple[str, dict[str, Any]]  # the type without "response.", and the fields


class Output:
    """An event holds items that go on changing: encode it before taking the next."""

    def __init__(self, service: Service, request: ResponsesRequest, turn: StartedTurn) -> None:
        self.items: list[OutputItem] = []
        self._service = service
        self._request = request
        self._markers = turn.reply_format.reasoning
        self._transcript = turn.new_transcript()
        self._names = TokenNames(service)
        self._logprobs = FlatLogprobs(None)  # of every token so far
        self._num_placed = 0  # how many of those are past: in a text, or the reasoning's
        self._text = OutputText("", [])  # of the latest message

    def add(self, output: CompletionOutput) -> Iterator[Event]:
        if self._request.wants_logprobs:
            self._logprobs.extend(flat(output.logprobs))
        steps = self._transcript.add(output)
        for step in steps:
            if step.action == "open":
                yield from self._open(step.part)
            elif step.action == "grow":
                yield self._grow(step.part, step.text)
            else:
                was_cut = output.finish_reason in ("length", "abort") and step is steps[-1]
                yield from self._close(step.part, was_cut=was_cut)

    def count_reasoning_tokens(self) -> int:
        if self._markers is None:
            return 0
        tokenizer = self._service.tokenizer("reasoning")
        return self._transcript.count_reasoning_tokens(tokenizer, self._markers.end)

    def _open(self, part: Part) -> Iterator[Event]:
        name = uuid.uuid4().hex
        item: OutputItem
        if part.call:
            item = FunctionCall(f"fc_{name}", part.call.id, part.call.name)
        elif part.kind == "reasoning":
            item = OutputReasoning(f"rs_{name}", [])
        else:
            item = OutputMessage(f"msg_{name}", [])
        self.items.append(item)
        yield "output_item.added", {"output_index": part.index, "item": item}
        if isinstance(item, OutputReasoning):
            yield self._event("content_part.added", part, part=ReasoningText(""))
        elif isinstance(item, OutputMessage):
            self._text = OutputText("", [])
            if self._logprobs:
                self._num_placed = max(self._num_placed, self.count_reasoning_tokens())
            yield self._event("content_part.added", part, part=self._text)

    def _grow(self, part: Part, text: str) -> Event:
        if part.call:
            return self._event("function_call_arguments.delta", part, delta=text)
        if part.kind == "reasoning":
            return self._event("reasoning_text.delta", part, delta=text)
        top = self._request.logprob_token_ids or self._request.top_logprobs
        logprobs = self._names.content(self._logprobs, top)
        new = logprobs[self._num_placed :]
        self._text.logprobs = logprobs[self._num_placed - len(self._text.logprobs) :]
        self._num_placed = len(logprobs)
        return self._event("output_text.delta", part, delta=text, logprobs=new)

    def _close(self, part: Part, *, was_cut: bool) -> Iterator[Event]:
        item, text = self.items[-1], part.text
        if isinstance(item, FunctionCall):
            item.arguments = text
            was_cut = was_cut or part.arguments() is None
            yield self._event("function_call_arguments.done", part, name=item.name, arguments=text)
        elif isinstance(item, OutputReasoning):
            item.content.append(ReasoningText(text))
            yield self._event("reasoning_text.done", part, text=text)
        else:
            if self._num_placed < len(self._logprobs):  # tokens with no text, as the last is
                yield self._grow(part, "")
            self._text.text = text
            item.content.append(self._text)
            yield self._event("output_text.done", part, text=text, logprobs=self._text.logprobs)
        if not isinstance(item, FunctionCall):
            yield self._event("content_part.done", part, part=item.content[0])
        item.status = "incomplete" if was_cut else "completed"
        yield "output_item.done", {"output_index": part.index, "item": item}

    def _event(self, kind: str, part: Part, /, **fields: Any) -> Event:
        place = {"item_id": self.items[-1].id, "output_index": part.index}
        return kind, place | ({} if part.call else {"content_index": 0}) | fields
