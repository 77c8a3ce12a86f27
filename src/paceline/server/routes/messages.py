"""Anthropic's messages."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from paceline.outputs import CompletionOutput
from paceline.server import unsupported
from paceline.server.errors import ApiError, ErrorStyle
from paceline.server.fields import Count, RequestId, Share, Temperature, given
from paceline.server.generation import Generation
from paceline.server.route import Route
from paceline.server.service import Call
from paceline.server.sse import Events, named_event
from paceline.server.turn import (
    HISTORY,
    Message,
    Turn,
    function_tool,
    render_turn,
    start_turn,
    tool_call,
)

_ERROR_TYPES = {
    400: "invalid_request_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock] = ""


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]


class Tool(Struct):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]


class Thinking(Struct):
    type: Literal["disabled"]


class CountTokensRequest(Struct, kw_only=True):
    model: str
    messages: Annotated[list[InputMessage], HISTORY]
    system: str | list[TextBlock] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def turn(self) -> Turn:
        if not self.messages:
            raise ApiError(400, "`messages` is empty. Give at least one.", "messages")
        messages = [Message(role="system", content=_text(self.system))] if self.system else []
        for message in self.messages:
            messages += _chat_messages(message)
        variables = {"enable_thinking": False} if self.thinking else {}
        return Turn(
            messages,
            tools=[function_tool(t.name, t.description, t.input_schema) for t in self.tools or ()],
            tool_choice=self.tool_choice.type if self.tool_choice else None,
            chat_template_kwargs=variables | (self.chat_template_kwargs or {}),
            continue_final_message=messages[-1]["role"] == "assistant",  # a prefilled reply
        )


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Count
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    priority: int = 0
    cache_salt: str | None = None
    request_id: RequestId | None = None


def _text(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _chat_messages(message: InputMessage) -> list[Message]:
    """Tool results become messages of their own, ahead of the rest."""
    if isinstance(message.content, str):
        return [Message(role=message.role, content=message.content)]
    results: list[Message] = []
    texts, thoughts, calls = [], [], []
    for block in message.content:
        match block:
            case TextBlock():
                texts.append(block)
            case ThinkingBlock(thinking):
                thoughts.append(thinking)
            case ToolUseBlock(call_id, name, arguments):
                calls.append(tool_call(call_id, name, msgspec.json.encode(arguments).decode()))
            case ToolResultBlock(call_id, content):
                results.append(Message(role="tool", tool_call_id=call_id, content=_text(content)))
    rest = Message(role=message.role, content=_text(texts))
    if thoughts:
        rest["reasoning"] = "\n".join(thoughts)
    if calls:
        rest["tool_calls"] = calls
    return [*results, rest] if texts or calls or not results else results


class MessageUsage(Struct, omit_defaults=True):
    """As at Anthropic, `input_tokens` leaves out those counted as read from the cache."""

    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int | None = None


class AssistantMessage(Struct, tag="message"):
    id: str
    model: str
    role: Literal["assistant"]
    content: list[TextBlock]
    usage: MessageUsage
    stop_reason: str | None = None
    stop_sequence: str | None = None


class TokenCount(Struct):
    input_tokens: int


async def create_message(call: Call, request: MessagesRequest) -> AssistantMessage | Events:
    sampling = given(
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        stop=request.stop_sequences,
    )
    generation = await start_turn(call, request, request.turn(), sampling)
    if request.stream:
        return _events(call, generation)
    (piece,) = await generation.whole()
    return _message(call, generation, [TextBlock(piece.output.text)], **_ending(piece.output))


async def count_tokens(call: Call, request: CountTokensRequest) -> TokenCount:
    prompt = await render_turn(call.service, request.turn())
    return TokenCount(len(prompt["prompt_token_ids"]))


async def _events(call: Call, generation: Generation) -> Events:
    async for piece in generation:
        if piece.is_first:
            yield _event("message_start", message=_message(call, generation, []))
            yield _event("content_block_start", index=0, content_block=TextBlock(""))
        if piece.output.text:
            delta = {"type": "text_delta", "text": piece.output.text}
            yield _event("content_block_delta", index=0, delta=delta)
    yield _event("content_block_stop", index=0)
    yield _event("message_delta", delta=_ending(piece.output), usage=_usage(call, generation))
    yield _event("message_stop")


def _event(kind: str, **fields: object) -> bytes:
    return named_event(kind, {"type": kind, **fields})


def _message(
    call: Call, generation: Generation, content: list[TextBlock], **ending: str | None
) -> AssistantMessage:
    model, usage = call.service.model_name, _usage(call, generation)
    return AssistantMessage(f"msg_{call.id}", model, "assistant", content, usage, **ending)


def _usage(call: Call, generation: Generation) -> MessageUsage:
    cached = generation.cached_tokens if call.service.args.enable_prompt_tokens_details else None
    fresh = generation.prompt_tokens - (cached or 0)
    return MessageUsage(fresh, generation.completion_tokens, cached)


def _ending(output: CompletionOutput) -> dict[str, str | None]:
    if isinstance(output.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
    reason = "max_tokens" if output.finish_reason == "length" else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


class MessagesErrorInfo(Struct):
    type: str
    message: str


class MessagesError(Struct, tag="error"):
    error: MessagesErrorInfo


def _error(error: ApiError) -> MessagesError:
    return MessagesError(
        MessagesErrorInfo(_ERROR_TYPES.get(error.status, "api_error"), error.message)
    )


_ERRORS = ErrorStyle(MessagesError, _error, lambda body: named_event("error", body))

ROUTES = [
    Route(
        "POST",
        "/v1/messages",
        "Reply to a conversation, in Anthropic's format.",
        create_message,
        request=MessagesRequest,
        response=AssistantMessage,
        refusals=unsupported.MESSAGES,
        errors=_ERRORS,
    ),
    Route(
        "POST",
        "/v1/messages/count_tokens",
        "Count the tokens that a conversation takes.",
        count_tokens,
        request=CountTokensRequest,
        response=TokenCount,
        refusals=unsupported.MESSAGES,
        errors=_ERRORS,
    ),
]
