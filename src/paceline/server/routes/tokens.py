"""Routes that speak token ids: generate, abort, tokenize and detokenize."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from paceline.inputs import TokensPrompt
from paceline.outputs import WeightVersionSpan
from paceline.server import unsupported
from paceline.server.call import Call
from paceline.server.encoding import LazyList
from paceline.server.errors import ApiError
from paceline.server.fields import Effort, RequestId, Sampling, StreamOptions, TokenId, given
from paceline.server.generation import Generation, Piece, paced
from paceline.server.logprobs import (
    ChatLogprobs,
    PromptLogprobs,
    TokenNames,
    alternatives,
    flat,
    floored,
    prompt_logprobs,
)
from paceline.server.route import Route
from paceline.server.shapes import NoTransfers
from paceline.server.sse import DONE, Events, data_event, event_parts
from paceline.server.tools import ChatTool
from paceline.server.turn import Messages, Turn, render_turn
from paceline.server.usage import Usage, UsageReport


class GenerateSampling(Sampling, kw_only=True):
    logprobs: int | None = None
    detokenize: bool | None = None
    extra_args: dict[str, Any] | None = None
    trace_decode_token_ids: list[TokenId] | None = None

    def sampling(self) -> dict[str, Any]:
        own = given(logprobs=self.logprobs, detokenize=self.detokenize, extra_args=self.extra_args)
        return super().sampling() | own | given(trace_decode_token_ids=self.trace_decode_token_ids)


class GenerateRequest(Struct, kw_only=True):
    token_ids: list[TokenId]
    sampling_params: GenerateSampling = field(default_factory=GenerateSampling)
    output_mode: Literal["tokens", "text"] = "tokens"
    return_token_ids: bool = False  # those of the prompt; a choice always has its own
    return_weight_versions: bool = False
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: int = 0
    cache_salt: str | None = None
    request_id: RequestId | None = None


class RankedToken(Struct):
    token_id: int
    logprob: float
    rank: int | None


class SampledToken(RankedToken):
    top_logprobs: list[RankedToken]


class GenerateLogprobs(Struct):
    content: Sequence[SampledToken]


class GenerateChoice(Struct):
    index: int
    token_ids: Sequence[int]
    finish_reason: str | None
    stop_reason: int | str | None
    # GenerateLogprobs, or in the mode "text" ChatLogprobs. A schema cannot tell the two apart.
    logprobs: Any
    weight_versions: list[WeightVersionSpan] | None
    text: str | UnsetType = UNSET
    routed_experts: None = None
    sampling_mask: None = None


class GenerateResponse(NoTransfers):
    request_id: str
    model: str
    created: int
    output_mode: str
    choices: list[GenerateChoice]
    usage: Usage | None
    prompt_logprobs: PromptLogprobs | None
    prompt_token_ids: list[int] | None = None
    mm_placeholders: None = None
    mm_hashes: None = None


async def generate(call: Call, request: GenerateRequest) -> GenerateResponse | Events:
    usage = UsageReport(call.service.args, request.stream, request.stream_options)
    sampling = request.sampling_params.sampling()
    if request.output_mode == "text":
        call.service.tokenizer("output_mode")
        if not sampling.get("detokenize", True):
            raise ApiError(400, "`output_mode` 'text' needs `detokenize`.", "output_mode")
    elif not sampling.get("stop") and "prompt_logprobs" not in sampling:
        sampling["detokenize"] = False  # nothing would read the text
    prompt = TokensPrompt(prompt_token_ids=request.token_ids)
    generation = await call.generate(request, [prompt], sampling)
    head = (call.id, call.model_name, int(time.time()), request.output_mode)
    names = TokenNames(call.service)
    if request.stream:
        return _events(generation, head, request, usage, names)
    pieces = await generation.whole()
    choices = await paced(_choice(piece, request, names) for piece in pieces)
    return GenerateResponse(*head, choices, usage.total(generation), *_prompt(pieces[0], request))


async def _events(
    generation: Generation,
    head: tuple[str, str, int, str],
    request: GenerateRequest,
    usage: UsageReport,
    names: TokenNames,
) -> Events:
    async for piece in generation:
        prompt = _prompt(piece, request) if piece.is_first else (None, None)
        choices = [_choice(piece, request, names)]
        for part in event_parts(GenerateResponse(*head, choices, usage.for_chunk(piece), *prompt)):
            yield part
    if usage.ends_stream:
        yield data_event(GenerateResponse(*head, [], usage.total(generation), None))
    yield DONE


def _prompt(
    piece: Piece, request: GenerateRequest
) -> tuple[PromptLogprobs | None, list[int] | None]:
    token_ids = piece.request.prompt_token_ids if request.return_token_ids else None
    return prompt_logprobs(piece.request), token_ids


def _choice(piece: Piece, request: GenerateRequest, names: TokenNames) -> GenerateChoice:
    output, params = piece.output, request.sampling_params
    top = params.logprob_token_ids or params.logprobs

    def sampled(index: int) -> SampledToken:
        token, position = output.token_ids[index], flat(output.logprobs)[index]
        others = [
            RankedToken(other, floored(position[other]), position[other].rank)
            for other in alternatives(position, params.logprob_token_ids or -1)
        ]
        return SampledToken(token, floored(position[token]), position[token].rank, others)

    has_text = request.output_mode == "text"
    logprobs: GenerateLogprobs | ChatLogprobs | None = None
    if top is not None and has_text:
        logprobs = ChatLogprobs(names.content(flat(output.logprobs), top))
    elif top is not None:
        logprobs = GenerateLogprobs(LazyList(range(len(output.token_ids)), sampled))
    text = output.text if has_text else UNSET
    versions = output.weight_versions if request.return_weight_versions else None
    ending = output.finish_reason, output.stop_reason
    return GenerateChoice(piece.index, output.token_ids, *ending, logprobs, versions, text)


class AbortGenerations(Struct):
    request_ids: list[RequestId]
    model: str | None = None


async def abort(call: Call, request: AbortGenerations) -> None:
    await call.service.abort(request.request_ids, call.tenant)


class TokenizeRequest(Struct, kw_only=True):
    """Give `prompt`, or `messages` with the chat options."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    tools: list[ChatTool] | None = None
    reasoning_effort: Effort | None = None
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class TokenizeResponse(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: Sequence[str] | None


async def tokenize(call: Call, request: TokenizeRequest) -> TokenizeResponse:
    engine = call.service.engine
    if (request.prompt is None) == (request.messages is None):
        raise ApiError(400, "Give either `prompt` or `messages`.", "prompt")
    if request.prompt is None:
        tokens = (await render_turn(call, Turn.of(request)))["prompt_token_ids"]
    else:
        special = request.add_special_tokens is not False
        tokens = await engine.tokenize(request.prompt, add_special_tokens=special)
    names = None
    if request.return_token_strs:
        tokenizer = call.service.tokenizer("return_token_strs")
        names = LazyList(range(len(tokens)), lambda i: tokenizer.convert_ids_to_tokens(tokens[i]))
    return TokenizeResponse(len(tokens), engine.info.max_model_len, tokens, names)


class DetokenizeRequest(Struct):
    tokens: list[TokenId]
    model: str | None = None


class DetokenizeResponse(Struct):
    prompt: str


async def detokenize(call: Call, request: DetokenizeRequest) -> DetokenizeResponse:
    return DetokenizeResponse(await call.service.engine.detokenize(request.tokens))


ABORT = Route(
    "POST",
    "/inference/v1/abort_requests",
    "End the requests with these ids that came with the same API key.",
    abort,
    request=AbortGenerations,
    needs="text",
)

ROUTES = [
    Route(
        "POST",
        "/inference/v1/generate",
        "Continue a prompt, with token ids in and out.",
        generate,
        request=GenerateRequest,
        response=GenerateResponse,
        refusals=unsupported.GENERATE,
        task="generate",
        our_names={"prompt": "token_ids"},
    ),
    Route(
        "POST",
        "/tokenize",
        "Turn text or a conversation into token ids.",
        tokenize,
        request=TokenizeRequest,
        response=TokenizeResponse,
        needs="text",
        refusals=unsupported.CONVERSATION,
    ),
    Route(
        "POST",
        "/detokenize",
        "Turn token ids into text.",
        detokenize,
        request=DetokenizeRequest,
        response=DetokenizeResponse,
        needs="text",
    ),
]
