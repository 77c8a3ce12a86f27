"""OpenAI's completions."""

import time
from array import array
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from paceline.logprobs import FlatLogprobs
from paceline.outputs import WeightVersionSpan
from paceline.server import unsupported
from paceline.server.call import Call
from paceline.server.encoding import LazyList
from paceline.server.errors import ApiError
from paceline.server.fields import OpenAIRequest, TokenId, given, num_chars, read_prompts
from paceline.server.generation import Generation, Piece, paced
from paceline.server.logprobs import PromptLogprobs, TokenNames, flat, floored, prompt_logprobs
from paceline.server.route import Route
from paceline.server.shapes import NoTransfers
from paceline.server.sse import DONE, Events, data_event, event_parts
from paceline.server.usage import Usage, UsageReport

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    def sampling(self) -> dict[str, Any]:
        if self.logprob_token_ids and self.logprobs is None:
            raise ApiError(400, "`logprob_token_ids` needs `logprobs`.", "logprob_token_ids")
        values = super().sampling()
        if not self.logprob_token_ids:
            values |= given(logprobs=self.logprobs)
        if self.echo and (self.logprobs is not None or self.max_tokens == 0):
            values.setdefault("prompt_logprobs", self.logprobs or 0)
        return values


class CompletionLogprobs(Struct):
    tokens: Sequence[str]
    token_logprobs: Sequence[float | None]
    top_logprobs: Sequence[dict[str, float] | None]
    text_offset: Sequence[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | None
    token_ids: Sequence[int] | None = None
    prompt_token_ids: list[int] | None = None
    weight_versions: list[WeightVersionSpan] | None = None
    prompt_logprobs: PromptLogprobs | UnsetType | None = UNSET  # these two in a whole reply
    routed_experts: UnsetType | None = UNSET


class Completion(NoTransfers, tag_field="object", tag="text_completion"):
    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage
    system_fingerprint: str | None
    service_tier: None = None


class CompletionChunk(Struct, tag_field="object", tag="text_completion", omit_defaults=True):
    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | None
    system_fingerprint: str | None = None  # on the chunk with the usage, or else on a sample's last


async def create_completion(call: Call, request: CompletionRequest) -> Completion | Events:
    usage = UsageReport(call.service.args, request.stream, request.stream_options)
    prompts = read_prompts("prompt", request.prompt)
    if request.echo:
        call.service.tokenizer("echo")
        call.echoed_chars = sum(map(num_chars, prompts))
    generation = await call.generate(
        request,
        prompts,
        request.sampling(),
        add_special_tokens=request.add_special_tokens,
        default_max_tokens=DEFAULT_MAX_TOKENS,
    )
    head = (f"cmpl-{call.id}", int(time.time()), call.model_name)
    choices = _Choices(call, request)
    if request.stream:
        return _events(generation, head, choices, usage, call.service.fingerprint)
    made = await paced(map(choices.of, await generation.whole()))
    return Completion(*head, made, usage.total(generation), call.service.fingerprint)


async def _events(
    generation: Generation,
    head: tuple[str, int, str],
    choices: "_Choices",
    usage: UsageReport,
    fingerprint: str | None,
) -> Events:
    async for piece in generation:
        chunk = CompletionChunk(*head, [choices.of(piece)], usage.for_chunk(piece))
        if piece.output.finished() and not usage.ends_stream:
            chunk.system_fingerprint = fingerprint
        for part in event_parts(chunk):
            yield part
    if usage.ends_stream:
        yield data_event(CompletionChunk(*head, [], usage.total(generation), fingerprint))
    yield DONE


class _Choices:
    def __init__(self, call: Call, request: CompletionRequest) -> None:
        self._service = call.service
        self._request = request
        self._names = TokenNames(call.service, request.return_tokens_as_token_ids)
        # With `return_token_ids`, the prompt comes back only as ids.
        self._echoes = request.echo and not request.return_token_ids
        self._text_offsets: dict[int, int] = {}  # by sequence

    def of(self, piece: Piece) -> CompletionChoice:
        request, output = self._request, piece.output
        choice = CompletionChoice(
            piece.index, output.text, None, output.finish_reason, output.stop_reason
        )
        if request.logprobs is not None:
            choice.logprobs = self._logprobs(piece)
        if request.return_token_ids:
            choice.token_ids = output.token_ids
        if request.return_weight_versions:
            choice.weight_versions = output.weight_versions
        if piece.is_first:
            if self._echoes:
                choice.text = self._prompt_text(piece) + output.text
            if request.return_token_ids:
                choice.prompt_token_ids = piece.request.prompt_token_ids
        if not request.stream:
            is_asked = request.prompt_logprobs is not None or request.logprobs is not None
            choice.prompt_logprobs = prompt_logprobs(piece.request) if is_asked else None
            choice.routed_experts = None
        return choice

    def _prompt_text(self, piece: Piece) -> str:
        if piece.request.prompt is None or self._request.truncate_prompt_tokens is not None:
            return self._decode(piece.request.prompt_token_ids)
        return piece.request.prompt

    def _decode(self, token_ids: list[int]) -> str:
        return self._service.tokenizer("echo").decode(token_ids, skip_special_tokens=False)

    def _logprobs(self, piece: Piece) -> CompletionLogprobs:
        """Four lists with an item for each token: the echoed prompt's, then the output's."""
        prompt, output, name = piece.request, piece.output, self._names.name
        # A request that was aborted before its first token has no prompt logprobs.
        num_echoed = len(prompt.prompt_logprobs or ()) if piece.is_first and self._echoes else 0
        indices = range(num_echoed + len(output.token_ids))

        def locate(index: int) -> tuple[int, FlatLogprobs, int]:
            if index < num_echoed:
                return prompt.prompt_token_ids[index], flat(prompt.prompt_logprobs), index
            return output.token_ids[index - num_echoed], flat(output.logprobs), index - num_echoed

        def chosen(index: int) -> tuple[int, str | None, float | None]:
            token, logprobs, at = locate(index)
            if (logprob := logprobs.chosen(at)) is None:  # nothing precedes a prompt's first token
                return token, self._decode([token]), None
            return token, logprob.decoded_token, floored(logprob)

        def top(index: int) -> dict[str, float] | None:
            _, logprobs, at = locate(index)
            if (position := logprobs[at]) is None:
                return None
            named: dict[str, float] = {}
            for other, logprob in sorted(position.items(), key=lambda item: -item[1].logprob):
                named.setdefault(name(other, logprob.decoded_token), floored(logprob))
            return named

        offsets = array("q", [self._text_offsets.get(piece.index, 0)])
        for index in indices:
            offsets.append(offsets[-1] + len(chosen(index)[1] or ""))
        self._text_offsets[piece.index] = offsets[-1]
        return CompletionLogprobs(
            LazyList(indices, lambda index: name(*chosen(index)[:2])),
            LazyList(indices, lambda index: chosen(index)[2]),
            LazyList(indices, top),
            LazyList(indices, offsets.__getitem__),
        )


ROUTES = [
    Route(
        "POST",
        "/v1/completions",
        "Continue one or more prompts.",
        create_completion,
        request=CompletionRequest,
        response=Completion,
        refusals=unsupported.COMPLETIONS,
        our_names={"extra_args": "vllm_xargs"},
    )
]
