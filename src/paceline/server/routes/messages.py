"""Anthropic's messages."""

from msgspec import Struct

from paceline.outputs import CompletionOutput
from paceline.server import unsupported
from paceline.server.call import Call
from paceline.server.errors import ApiError, ErrorStyle
from paceline.server.generation import Generation
from paceline.server.route import Route
from paceline.server.routes.messages_format import (
    AssistantMessage,
    ContextCount,
    CountTokensRequest,
    MessagesRequest,
    MessageUsage,
    OutputBlock,
    TextBlock,
    ThinkingBlock,
    TokenCount,
    ToolUseBlock,
)
from paceline.server.sse import Events, named_event
from paceline.server.transcript import Part, Step, Transcript
from paceline.server.turn import render_turn, start_turn

_DELTAS = {  # by kind of part: the delta's type, and its field
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


async def create_message(call: Call, request: MessagesRequest) -> AssistantMessage | Events:
    sampling = request.sampling(can_reason=call.service.reply_format.reasoning is not None)
    turn = await start_turn(call, request, request.turn(), sampling)
    generation, transcript = turn.generation, turn.new_transcript()
    if request.stream:
        return _events(call, generation, transcript)
    (piece,) = await generation.whole()
    transcript.add(piece.output)
    blocks = list(map(_block, transcript.parts))
    return _message(call, generation, blocks, **_ending(piece.output, transcript))


async def count_tokens(call: Call, request: CountTokensRequest) -> TokenCount:
    prompt = await render_turn(call, request.turn())
    count = len(prompt["prompt_token_ids"])
    return TokenCount(count, ContextCount(count))


async def _events(call: Call, generation: Generation, transcript: Transcript) -> Events:
    async for piece in generation:
        if piece.is_first:
            yield _event("message_start", message=_message(call, generation, []))
        if steps := transcript.add(piece.output):
            yield b"".join(map(_step_event, steps))
    ending = _ending(piece.output, transcript)
    yield _event("message_delta", delta=ending, usage=_usage(call, generation))
    yield _event("message_stop")


def _step_event(step: Step) -> bytes:
    action, part, text = step
    if action == "open":
        empty = _block(Part(part.kind, part.index, part.call))
        return _event("content_block_start", index=part.index, content_block=empty)
    if action == "close":
        stop = _event("content_block_stop", index=part.index)
        if part.kind != "reasoning":
            return stop
        # Some clients send back only the thinking that has had a signature, even an empty one.
        signature = {"type": "signature_delta", "signature": ""}
        return _event("content_block_delta", index=part.index, delta=signature) + stop
    kind, field = _DELTAS[part.kind]
    return _event("content_block_delta", index=part.index, delta={"type": kind, field: text})


def _block(part: Part) -> OutputBlock:
    if part.call:
        return ToolUseBlock(part.call.id, part.call.name, part.arguments() or {})
    return ThinkingBlock(part.text) if part.kind == "reasoning" else TextBlock(part.text)


def _event(kind: str, **fields: object) -> bytes:
    return named_event(kind, {"type": kind, **fields})


def _message(
    call: Call, generation: Generation, content: list[OutputBlock], **ending: str | None
) -> AssistantMessage:
    model, usage = call.model_name, _usage(call, generation)
    return AssistantMessage(f"msg_{call.id}", model, "assistant", content, usage, **ending)


def _usage(call: Call, generation: Generation) -> MessageUsage:
    if not call.service.args.enable_prompt_tokens_details:
        return MessageUsage(generation.prompt_tokens, generation.completion_tokens)
    read, written = generation.cached_tokens, generation.newly_cached_tokens
    rest = generation.prompt_tokens - read - written
    return MessageUsage(rest, generation.completion_tokens, read, written)


def _ending(output: CompletionOutput, transcript: Transcript) -> dict[str, str | None]:
    """Whole calls are there to be run, even if a stop sequence then ended the reply."""
    if output.finish_reason in ("length", "abort"):
        reason = "max_tokens"
    elif transcript.asks_for_calls():
        reason = "tool_use"
    elif isinstance(output.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
    else:
        reason = "end_turn"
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
        preferences=unsupported.MESSAGES_PREFERENCES,
        errors=_ERRORS,
    ),
    Route(
        "POST",
        "/v1/messages/count_tokens",
        "Count the tokens that a conversation takes.",
        count_tokens,
        request=CountTokensRequest,
        response=TokenCount,
        needs="text",
        refusals=unsupported.MESSAGES,
        preferences=unsupported.MESSAGES_PREFERENCES,
        errors=_ERRORS,
    ),
]
