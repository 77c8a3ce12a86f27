"""A response's output items, and the events that stream them."""

import uuid
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET

from paceline.logprobs import FlatLogprobs
from paceline.outputs import CompletionOutput
from paceline.server.logprobs import TokenNames, flat
from paceline.server.routes.responses_format import (
    CustomToolCall,
    FunctionCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    OutputText,
    ReasoningText,
    ResponsesRequest,
    ToolSearchCall,
)
from paceline.server.routes.responses_tools import SEARCH, Toolbox
from paceline.server.service import Service
from paceline.server.tools import InputReader, custom_input
from paceline.server.transcript import Part
from paceline.server.turn import StartedTurn
from paceline.text.reply import CallStart

Event = tuple[str, dict[str, Any]]  # the type without "response.", and the fields


class Output:
    """An event holds items that go on changing: encode it before taking the next."""

    def __init__(
        self, service: Service, request: ResponsesRequest, turn: StartedTurn, toolbox: Toolbox
    ) -> None:
        self.items: list[OutputItem] = []
        self._service = service
        self._request = request
        self._toolbox = toolbox
        self._markers = turn.reply_format.reasoning
        self._transcript = turn.new_transcript()
        self._names = TokenNames(service)
        self._logprobs = FlatLogprobs(None)  # of every token so far
        self._num_placed = 0  # how many of those are past: in a text, or the reasoning's
        self._text = OutputText("", [])  # of the latest message
        self._input = InputReader()  # of the latest call, if its tool is a custom one

    def add(self, output: CompletionOutput) -> Iterator[Event]:
        if self._request.wants_logprobs:
            self._logprobs.extend(flat(output.logprobs))
        steps = self._transcript.add(output)
        for step in steps:
            if step.action == "open":
                yield from self._open(step.part)
            elif step.action == "grow":
                yield from self._grow(step.part, step.text)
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
            item = self._new_call(name, part.call)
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

    def _new_call(self, name: str, call: CallStart) -> OutputItem:
        tool = self._toolbox.origin(call.name)
        if tool.type == SEARCH:
            return ToolSearchCall(f"tsc_{name}", call.id)
        if tool.type == "custom":
            self._input = InputReader()
            return CustomToolCall(f"ctc_{name}", call.id, tool.name, tool.namespace or UNSET)
        return FunctionCall(f"fc_{name}", call.id, tool.name, tool.namespace or UNSET)

    def _grow(self, part: Part, text: str) -> Iterator[Event]:
        match self.items[-1]:
            case FunctionCall():
                yield self._event("function_call_arguments.delta", part, delta=text)
            case CustomToolCall():
                yield from self._grow_input(part, self._input.feed(text))
            case OutputReasoning():
                yield self._event("reasoning_text.delta", part, delta=text)
            case OutputMessage():
                yield self._grow_text(part, text)

    def _grow_input(self, part: Part, text: str) -> Iterator[Event]:
        if text:
            yield self._event("custom_tool_call_input.delta", part, delta=text)

    def _grow_text(self, part: Part, text: str) -> Event:
        top = self._request.logprob_token_ids or self._request.top_logprobs
        logprobs = self._names.content(self._logprobs, top)
        new = logprobs[self._num_placed :]
        self._text.logprobs = logprobs[self._num_placed - len(self._text.logprobs) :]
        self._num_placed = len(logprobs)
        return self._event("output_text.delta", part, delta=text, logprobs=new)

    def _close(self, part: Part, *, was_cut: bool) -> Iterator[Event]:
        item, text = self.items[-1], part.text
        arguments = part.arguments() if part.call else {}
        if isinstance(item, ToolSearchCall):
            item.arguments = arguments or {}
        elif isinstance(item, CustomToolCall):
            yield from self._grow_input(part, self._input.finish(arguments))
            item.input = custom_input(text, arguments)
            yield self._event("custom_tool_call_input.done", part, input=item.input)
        elif isinstance(item, FunctionCall):
            item.arguments = text
            yield self._event("function_call_arguments.done", part, name=item.name, arguments=text)
        elif isinstance(item, OutputReasoning):
            item.content.append(ReasoningText(text))
            yield self._event("reasoning_text.done", part, text=text)
        else:
            if self._num_placed < len(self._logprobs):  # tokens with no text, as the last is
                yield self._grow_text(part, "")
            self._text.text = text
            item.content.append(self._text)
            yield self._event("output_text.done", part, text=text, logprobs=self._text.logprobs)
        if isinstance(item, OutputMessage | OutputReasoning):
            yield self._event("content_part.done", part, part=item.content[0])
        item.status = "incomplete" if was_cut or arguments is None else "completed"
        yield "output_item.done", {"output_index": part.index, "item": item}

    def _event(self, kind: str, part: Part, /, **fields: Any) -> Event:
        place = {"item_id": self.items[-1].id, "output_index": part.index}
        return kind, place | ({} if part.call else {"content_index": 0}) | fields
