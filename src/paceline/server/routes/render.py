"""Routes that turn a request into one for /inference/v1/generate, and do not run it."""

from dataclasses import replace
from typing import Any

from msgspec import Struct

from paceline.server import unsupported
from paceline.server.call import Call
from paceline.server.encoding import LazyList, json_parts
from paceline.server.fields import OpenAIRequest, StreamOptions, given, read_prompts
from paceline.server.route import Document, Route
from paceline.server.routes import chat, completions, messages
from paceline.server.routes.completions import DEFAULT_MAX_TOKENS, CompletionRequest
from paceline.server.routes.messages_format import MessagesRequest
from paceline.server.turn import Rendered, Turn, start_turn

_APPLIED = ("truncate_prompt_tokens", "truncation_side")  # to the token ids, already


class RenderedRequest(Struct, kw_only=True):
    request_id: str
    token_ids: list[int]
    sampling_params: dict[str, Any]
    model: str | None
    stream: bool
    stream_options: StreamOptions | None
    return_token_ids: bool
    cache_salt: str | None
    priority: int
    features: None = None
    token_offsets: None = None


async def render_chat(call: Call, request: chat.ChatRequest) -> RenderedRequest:
    rendered = Rendered({}, [])
    await start_turn(call, request, Turn.of(request), request.sampling(), rendered=rendered)
    return _request(call, request, rendered, 0, f"chatcmpl-{call.id}")


async def render_message(call: Call, request: MessagesRequest) -> RenderedRequest:
    sampling = request.sampling(can_reason=call.service.reply_format.reasoning is not None)
    rendered = Rendered({}, [])
    await start_turn(call, request, request.turn(), sampling, rendered=rendered)
    return _request(call, request, rendered, 0, f"chatcmpl-{call.id}")


async def render_completion(call: Call, request: CompletionRequest) -> Document:
    rendered = Rendered(request.sampling(), [])
    await call.generate(
        request,
        read_prompts("prompt", request.prompt),
        rendered.sampling,
        add_special_tokens=request.add_special_tokens,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        admitted=rendered.requests,
    )
    count = len(rendered.requests)

    def one(index: int) -> RenderedRequest:
        name = f"cmpl-{call.id}-{index}" if count > 1 else f"cmpl-{call.id}"
        return _request(call, request, rendered, index, name)

    # Each repeats the settings, which can hold a large schema.
    size = sum(map(len, json_parts(one(0).sampling_params)))
    call.check_reply_size(2 * size * count, "prompt", "Send fewer prompts.")
    return Document(b"".join(json_parts(LazyList(range(count), one))), "application/json")


def _request(
    call: Call, request: OpenAIRequest | MessagesRequest, rendered: Rendered, index: int, name: str
) -> RenderedRequest:
    admitted = rendered.requests[index]
    settings = {**call.service.engine.default_sampling_params, **rendered.sampling}
    constraint = settings.get("structured_outputs")
    settings["structured_outputs"] = constraint.params if constraint else None
    settings["max_tokens"] = admitted.max_tokens
    return RenderedRequest(
        request_id=name,
        token_ids=admitted.prompt_token_ids,
        sampling_params=given(**settings | dict.fromkeys(_APPLIED)),
        model=request.model,
        stream=request.stream,
        stream_options=getattr(request, "stream_options", None) if request.stream else None,
        return_token_ids=getattr(request, "return_token_ids", False),
        cache_salt=request.cache_salt,
        priority=request.priority,
    )


def _rendering(route: Route, **changes: Any) -> Route:
    summary = "The request for /inference/v1/generate that this one comes to."
    own: dict[str, Any] = {
        "response": RenderedRequest,
        "salts": False,
        "task": "generate",
    } | changes
    return replace(route, path=f"{route.path}/render", summary=summary, **own)


ROUTES = [
    _rendering(chat.ROUTES[0], handler=render_chat, refusals=unsupported.RENDERED_CHAT),
    _rendering(messages.ROUTES[0], handler=render_message),
    _rendering(
        completions.ROUTES[0],
        handler=render_completion,
        refusals=unsupported.RENDERED_COMPLETIONS,
        response="application/json",
    ),
]
