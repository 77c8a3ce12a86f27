"""OpenAI's chat completions."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from paceline.server import unsupported
from paceline.server.errors import ApiError
from paceline.server.fields import Count, OpenAIRequest, given
from paceline.server.generation import Generation, Piece, paced
from paceline.server.logprobs import PromptLogprobs, TokenLogprob, TokenNames, prompt_logprobs
from paceline.server.route import Route
from paceline.server.service import Call
from paceline.server.sse import DONE, Events, data_event
from paceline.server.turn import Messages, Turn, start_turn
from paceline.server.usage import Usage, UsageReport

_ROLE = "assistant"


class ChatRequest(OpenAIRequest, kw_only=True):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def sampling(self) -> dict[str, Any]:
        for name in ("top_logprobs", "logprob_token_ids"):
            if getattr(self, name) and not self.logprobs:
                raise ApiError(400, f"`{name}` needs `logprobs` to be true.", name)
        values = super().sampling() | given(max_tokens=self.max_completion_tokens)
        if self.logprobs and not self.logprob_token_ids:
            values["logprobs"] = self.top_logprobs
        return values

    def echoed_text(self) -> str:
        """With `echo`, a reply that continues an assistant's message starts with that message."""
        last = self.messages[-1]
        if not self.echo or last["role"] != _ROLE:
            return ""
        content = last.get("content") or ""
        if isinstance(content, str):
            return content
        return "\n".join(
            part if isinstance(part, str) else part.get("text", "") for part in content
        )


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatMessage(Struct):
    role: str
    content: str


class ChatChoice(Struct):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | None
    token_ids: Sequence[int] | None


class ChatCompletion(Struct, tag_field="object", tag="chat.completion"):
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] | None
    prompt_logprobs: PromptLogprobs | None


class Delta(Struct, omit_defaults=True):
    content: str
    role: str | None = None


class ChunkChoice(Struct, omit_defaults=True):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | None = None
    token_ids: Sequence[int] | None = None


class Chunk(Struct, tag_field="object", tag="chat.completion.chunk", omit_defaults=True):
    id: str
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None


async def create_chat_completion(call: Call, request: ChatRequest) -> ChatCompletion | Events:
    reply = _Reply(call, request)
    generation = await start_turn(call, request, Turn.of(request), request.sampling())
    head = (f"chatcmpl-{call.id}", int(time.time()), call.service.model_name)
    return reply.events(generation, head) if request.stream else await reply.whole(generation, head)


class _Reply:
    def __init__(self, call: Call, request: ChatRequest) -> None:
        self._request = request
        self._usage = UsageReport(call.service.args, request.stream, request.stream_options)
        self._names = TokenNames(call.service, request.return_tokens_as_token_ids)

    async def whole(self, generation: Generation, head: tuple[str, int, str]) -> ChatCompletion:
        request = self._request
        pieces = await generation.whole()
        choices = await paced(
            ChatChoice(
                piece.index,
                ChatMessage(_ROLE, request.echoed_text() + piece.output.text),
                self._logprobs(piece),
                piece.output.finish_reason,
                piece.output.stop_reason,
                piece.output.token_ids if request.return_token_ids else None,
            )
            for piece in pieces
        )
        prompt = pieces[0].request
        prompt_ids = prompt.prompt_token_ids if request.return_token_ids else None
        usage = self._usage.total(generation)
        return ChatCompletion(*head, choices, usage, prompt_ids, prompt_logprobs(prompt))

    async def events(self, generation: Generation, head: tuple[str, int, str]) -> Events:
        request, usage = self._request, self._usage
        async for piece in generation:
            if piece.is_first:
                opening = ChunkChoice(piece.index, Delta(request.echoed_text(), _ROLE), None, None)
                prompt_ids = piece.request.prompt_token_ids if request.return_token_ids else None
                yield data_event(Chunk(*head, [opening], usage.for_opening(piece), prompt_ids))
            output = piece.output
            choice = ChunkChoice(
                piece.index,
                Delta(output.text),
                self._logprobs(piece),
                output.finish_reason,
                output.stop_reason,
                output.token_ids if request.return_token_ids else None,
            )
            yield data_event(Chunk(*head, [choice], usage.for_chunk(piece)))
        if usage.ends_stream:
            yield data_event(Chunk(*head, [], usage.total(generation)))
        yield DONE

    def _logprobs(self, piece: Piece) -> ChatLogprobs | None:
        request = self._request
        if not request.logprobs:
            return None
        top = request.logprob_token_ids or request.top_logprobs
        return ChatLogprobs(self._names.content(piece.output, top))


ROUTES = [
    Route(
        "POST",
        "/v1/chat/completions",
        "Reply to a conversation.",
        create_chat_completion,
        request=ChatRequest,
        response=ChatCompletion,
        refusals=unsupported.CHAT,
        our_names={"prompt": "messages", "logprobs": "top_logprobs", "extra_args": "vllm_xargs"},
    )
]
