"""OpenAI's chat completions."""

import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.json import encode
from msgspec.structs import asdict

from paceline.outputs import WeightVersionSpan
from paceline.server import limits, unsupported
from paceline.server.call import Call
from paceline.server.errors import ApiError
from paceline.server.fields import Count, Effort, OpenAIRequest, given
from paceline.server.generation import Piece, paced
from paceline.server.logprobs import (
    ChatLogprobs,
    PromptLogprobs,
    TokenNames,
    flat,
    prompt_logprobs,
)
from paceline.server.route import Route
from paceline.server.shapes import NoTransfers
from paceline.server.sse import DONE, Events, data_event, event_parts
from paceline.server.tools import ChatTool, InputReader, custom_input, custom_names
from paceline.server.transcript import Part, Step, Transcript
from paceline.server.turn import Messages, StartedTurn, Turn, start_turn
from paceline.server.usage import Usage, UsageReport
from paceline.text.reply import CallStart

_ROLE = "assistant"


class ChatRequest(OpenAIRequest, kw_only=True):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[ChatTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    return_prompt_text: bool = False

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
        if not (self.echo and self.messages) or self.messages[-1]["role"] != _ROLE:
            return ""
        content = self.messages[-1].get("content") or ""
        if isinstance(content, str):
            return content
        return "\n".join(
            part if isinstance(part, str) else part.get("text", "") for part in content
        )


class ChatBatchRequest(ChatRequest, kw_only=True):
    messages: Annotated[list[Messages], Meta(min_length=1, max_length=limits.MAX_SEQUENCES)]  # type: ignore[assignment]


class Function(Struct):
    name: str
    arguments: str


class ToolCall(Struct, tag="function"):
    id: str
    function: Function


class Custom(Struct, omit_defaults=True):
    input: str
    name: str | None = None  # in a stream, only at first


class CustomCall(Struct, tag="custom"):
    id: str
    custom: Custom


class ChatMessage(Struct):
    role: str
    content: str | None
    reasoning: str | None
    tool_calls: list[ToolCall | CustomCall] | UnsetType = UNSET
    refusal: None = None
    audio: None = None
    function_call: None = None


class ChatChoice(Struct):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | None
    token_ids: Sequence[int] | None
    weight_versions: list[WeightVersionSpan] | None
    routed_experts: None = None


class ChatCompletion(NoTransfers, tag_field="object", tag="chat.completion"):
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] | None
    prompt_logprobs: PromptLogprobs | None
    prompt_text: str | None
    system_fingerprint: str | None
    service_tier: None = None


class FunctionDelta(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class CallDelta(Struct, omit_defaults=True):
    """Only a call's first delta has its id, type and name."""

    index: int
    function: FunctionDelta | None = None
    id: str | None = None
    type: str | None = None
    custom: Custom | None = None


class Delta(Struct, omit_defaults=True):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CallDelta] | None = None


class ChunkChoice(Struct):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | None = None
    token_ids: Sequence[int] | None = None
    weight_versions: list[WeightVersionSpan] | UnsetType | None = UNSET  # on the last


class Chunk(Struct, tag_field="object", tag="chat.completion.chunk", omit_defaults=True):
    id: str
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | UnsetType | None = UNSET  # these two on a sample's first chunk
    prompt_text: str | UnsetType | None = UNSET
    system_fingerprint: str | None = None  # on the chunk with the usage, or else on a sample's last


async def create_chat_completion(call: Call, request: ChatRequest) -> ChatCompletion | Events:
    usage = UsageReport(call.service.args, request.stream, request.stream_options)
    call.echoed_chars = len(request.echoed_text())
    turn = await start_turn(call, request, Turn.of(request), request.sampling())
    reply = _Reply(call, request, turn, usage)
    return reply.events() if request.stream else await reply.whole([request.echoed_text()])


async def create_chat_batch(call: Call, batch: ChatBatchRequest) -> ChatCompletion:
    """Choice i answers conversation i."""
    shared = encode([batch.documents, batch.chat_template_kwargs])
    if len(shared) * len(batch.messages) > limits.MAX_BODY_BYTES:  # each prompt may repeat them
        raise ApiError(
            400,
            "`documents` and `chat_template_kwargs`, once for each conversation, are over "
            f"{limits.MAX_BODY_BYTES:,} bytes. Shorten them, or send fewer conversations.",
            "messages",
        )
    usage, fields = UsageReport(call.service.args, False, batch.stream_options), asdict(batch)
    requests = [ChatRequest(**dict[str, Any](fields, messages=one)) for one in batch.messages]
    first, echoes = requests[0], [request.echoed_text() for request in requests]
    call.echoed_chars = sum(map(len, echoes))
    turn = await start_turn(call, first, Turn.of(first), first.sampling(), batch.messages[1:])
    reply = await _Reply(call, first, turn, usage).whole(echoes)
    reply.prompt_token_ids = reply.prompt_text = None  # there is no one prompt
    return reply


class _Reply:
    def __init__(
        self, call: Call, request: ChatRequest, turn: StartedTurn, usage: UsageReport
    ) -> None:
        self._request = request
        self._turn = turn
        self._usage = usage
        self._custom_names = custom_names(request.tools)
        self._head = (f"chatcmpl-{call.id}", int(time.time()), call.model_name)
        self._service = call.service
        self._names = TokenNames(call.service, request.return_tokens_as_token_ids)

    async def whole(self, echoes: list[str]) -> ChatCompletion:
        """`echoes` has the text that starts the replies to each conversation."""
        pieces = await self._turn.generation.whole()
        owners = [piece.index // self._turn.generation.n for piece in pieces]
        transcripts = list(map(self._turn.new_transcript, owners))
        echoed = (echoes[owner] for owner in owners)
        choices = await paced(map(self._whole_choice, pieces, transcripts, echoed))
        prompt = pieces[0].request
        return ChatCompletion(
            *self._head,
            choices,
            self._total(transcripts),
            prompt.prompt_token_ids if self._request.return_token_ids else None,
            prompt_logprobs(prompt),
            prompt.prompt if self._request.return_prompt_text else None,
            self._service.fingerprint,
        )

    async def events(self) -> Events:
        request, usage, head = self._request, self._usage, self._head
        transcripts: dict[int, Transcript] = {}
        inputs: dict[str, InputReader] = {}  # of custom tools' calls, by id
        async for piece in self._turn.generation:
            if piece.is_first:
                text = (
                    piece.request.prompt if request.return_prompt_text and not transcripts else None
                )
                transcripts[piece.index] = self._turn.new_transcript()
                opening = ChunkChoice(piece.index, Delta(_ROLE, request.echoed_text()), None, None)
                prompt_ids = piece.request.prompt_token_ids if request.return_token_ids else None
                yield data_event(
                    Chunk(*head, [opening], usage.for_opening(piece), prompt_ids, text)
                )
            transcript = transcripts[piece.index]
            delta = _delta(transcript.add(piece.output), self._custom_names, inputs)
            choice = ChunkChoice(piece.index, delta, *self._details(piece, transcript))
            chunk = Chunk(*head, [choice], usage.for_chunk(piece))
            if choice.finish_reason is not None:
                choice.weight_versions = self._versions(piece)
                chunk.system_fingerprint = None if usage.ends_stream else self._service.fingerprint
            for part in event_parts(chunk):
                yield part
        if usage.ends_stream:
            total, fingerprint = self._total(transcripts.values()), self._service.fingerprint
            yield data_event(Chunk(*head, [], total, system_fingerprint=fingerprint))
        yield DONE

    def _total(self, transcripts: Iterable[Transcript]) -> Usage:
        markers, reasoned = self._turn.reply_format.reasoning, None
        if markers is not None:
            tokenizer = self._service.tokenizer("messages")
            reasoned = sum(t.count_reasoning_tokens(tokenizer, markers.end) for t in transcripts)
        return self._usage.total(self._turn.generation, reasoned)

    def _whole_choice(self, piece: Piece, transcript: Transcript, echoed: str) -> ChatChoice:
        transcript.add(piece.output)
        content = transcript.text("content")
        if echoed:
            content = echoed + (content or "")
        calls = [self._whole_call(part, part.call) for part in transcript.parts if part.call]
        message = ChatMessage(_ROLE, content, transcript.text("reasoning"), calls or UNSET)
        details = self._details(piece, transcript)
        return ChatChoice(piece.index, message, *details, self._versions(piece))

    def _versions(self, piece: Piece) -> list[WeightVersionSpan] | None:
        return piece.output.weight_versions if self._request.return_weight_versions else None

    def _whole_call(self, part: Part, call: CallStart) -> ToolCall | CustomCall:
        if call.name in self._custom_names:
            return CustomCall(call.id, Custom(custom_input(part.text, part.arguments()), call.name))
        return ToolCall(call.id, Function(call.name, part.text))

    def _details(
        self, piece: Piece, transcript: Transcript
    ) -> tuple[ChatLogprobs | None, str | None, int | str | None, Sequence[int] | None]:
        """The fields that a whole choice and a chunk's have in common."""
        output, reason = piece.output, piece.output.finish_reason
        # As at OpenAI, a call that the request named ends with "stop".
        if reason == "stop" and self._turn.plan.use.mode != "named" and transcript.asks_for_calls():
            reason = "tool_calls"
        if not self._request.include_reasoning and self._turn.reply_format.reasoning:
            return None, reason, output.stop_reason, None  # either would spell the reasoning out
        token_ids = output.token_ids if self._request.return_token_ids else None
        return self._logprobs(piece), reason, output.stop_reason, token_ids

    def _logprobs(self, piece: Piece) -> ChatLogprobs | None:
        request = self._request
        if not request.logprobs:
            return None
        top = request.logprob_token_ids or request.top_logprobs
        return ChatLogprobs(self._names.content(flat(piece.output.logprobs), top))


def _delta(steps: list[Step], customs: set[str], inputs: dict[str, InputReader]) -> Delta:
    """A call appears once in a delta: clients do not merge entries within one."""
    delta = Delta()
    calls: dict[int, CallDelta] = {}
    for action, part, text in steps:
        if part.call and part.call.name in customs:
            if action == "open":
                inputs[part.call.id] = InputReader()
                custom = Custom("", part.call.name)
                calls[part.index] = CallDelta(part.call.index, None, part.call.id, "custom", custom)
            elif action == "grow":
                text = inputs[part.call.id].feed(text)
            else:
                text = inputs.pop(part.call.id).finish(part.arguments())
            if text:
                entry = calls.setdefault(part.index, CallDelta(part.call.index))
                entry.custom = entry.custom or Custom("")
                entry.custom.input += text
        elif part.call and action == "open":
            function = FunctionDelta("", part.call.name)
            calls[part.index] = CallDelta(part.call.index, function, part.call.id, "function")
        elif part.call and text:
            entry = calls.setdefault(part.index, CallDelta(part.call.index))
            entry.function = entry.function or FunctionDelta("")
            entry.function.arguments += text
        elif part.kind == "reasoning" and text:
            delta.reasoning = (delta.reasoning or "") + text
        elif text:
            delta.content = (delta.content or "") + text
    if calls:
        delta.tool_calls = list(calls.values())
    elif delta.reasoning is None and delta.content is None:
        delta.content = ""  # text is being held back, or the reply has ended
    return delta


OUR_NAMES = {"prompt": "messages", "logprobs": "top_logprobs", "extra_args": "vllm_xargs"}

ROUTES = [
    Route(
        "POST",
        "/v1/chat/completions",
        "Reply to a conversation.",
        create_chat_completion,
        request=ChatRequest,
        response=ChatCompletion,
        refusals=unsupported.CHAT,
        preferences=unsupported.CHAT_PREFERENCES,
        our_names=OUR_NAMES,
    ),
    Route(
        "POST",
        "/v1/chat/completions/batch",
        "Reply to each of several conversations.",
        create_chat_batch,
        request=ChatBatchRequest,
        response=ChatCompletion,
        refusals=unsupported.CHAT_BATCH,
        preferences=unsupported.CHAT_PREFERENCES,
        our_names=OUR_NAMES,
    ),
]
