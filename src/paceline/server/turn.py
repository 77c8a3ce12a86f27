"""A turn of a conversation, in the one form that chat, responses and messages all reduce to.

Whatever shapes a reply beyond sampling (tools, output formats, reasoning) belongs in `Turn` and
`start_turn`, so that the three APIs gain it together.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Annotated, Any, Required, TypedDict, cast

from msgspec import Meta, Struct

from paceline.exceptions import ValidationError
from paceline.inputs import TokensPrompt
from paceline.requests.request import Request
from paceline.server import limits
from paceline.server.call import Call
from paceline.server.constraints import Constraint
from paceline.server.errors import ApiError
from paceline.server.fields import Effort, GenerationRequest
from paceline.server.generation import Generation
from paceline.server.notes import note_once
from paceline.server.service import Service
from paceline.server.tools import (
    function_choice,
    placeholder_for,
    tools_for_constraint,
    tools_for_template,
    tools_with_grammars,
)
from paceline.server.transcript import Transcript
from paceline.text.reply import ReasoningState, ReplyFormat, ReplyPlan

HISTORY = Meta(max_length=limits.MAX_MESSAGES)


class MediaUrl(TypedDict, total=False):
    url: str


class ContentPart(TypedDict, total=False):
    type: str
    text: str
    refusal: str
    image_url: str | MediaUrl
    video_url: str | MediaUrl


class _ResultImage(dict[str, Any]):
    """A part that a tool gave. A model that reads no images is told that it was left out."""


Parts = list[ContentPart | str]


def image_part(url: str, *, is_result: bool = False) -> ContentPart:
    part = ContentPart(type="image_url", image_url=url)
    return cast(ContentPart, _ResultImage(part)) if is_result else part


def content_of(parts: Parts) -> str | Parts:
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


class Message(TypedDict, total=False):
    role: Required[str]
    content: str | Parts | None
    name: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[dict[str, Any]] | None
    tool_call_id: str | None
    refusal: str | None
    function_call: dict[str, Any] | None
    # Some templates read these two.
    tools: list[dict[str, Any]] | None
    task: str | None


Messages = Annotated[list[Message], HISTORY]


@dataclass
class Turn:
    """Messages and tools are in the form of OpenAI's chat completions."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None  # None: as the effort implies, or else as the template does
    include_reasoning: bool = True
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    @classmethod
    def of(cls, request: Struct) -> "Turn":
        """From a request whose fields already have these names."""
        names = {field.name for field in fields(cls)}.intersection(request.__struct_fields__)
        return cls(**{name: getattr(request, name) for name in names})

    def thinks(self) -> bool | None:
        if self.enable_thinking is None and self.reasoning_effort is not None:
            return self.reasoning_effort != "none"
        return self.enable_thinking


@dataclass(frozen=True)
class StartedTurn:
    generation: Generation
    plan: ReplyPlan
    reply_format: ReplyFormat
    new_transcript: Callable[..., Transcript]  # one for each sample; takes its prompt's index


@dataclass
class Rendered:
    """The settings and the admitted requests that a /render route reports, and does not run."""

    sampling: dict[str, Any]
    requests: list[Request]


async def _reply_format(service: Service, turn: Turn) -> ReplyFormat:
    if turn.chat_template and service.args.trust_request_chat_template:
        return await asyncio.to_thread(service.choose_reply_format, turn.chat_template)
    return service.reply_format


async def render_turn(
    call: Call, turn: Turn, reply_format: ReplyFormat | None = None, *, must_fit: bool = False
) -> TokensPrompt:
    service, args = call.service, call.service.args
    if turn.chat_template and not args.trust_request_chat_template:
        raise ApiError(
            400,
            "A request may bring its own `chat_template` only if the server was started with "
            "--trust-request-chat-template.",
            "chat_template",
        )
    opens_reply = turn.add_generation_prompt
    hides_tools = args.exclude_tools_when_tool_choice_none and turn.tool_choice == "none"
    reply_format = reply_format or await _reply_format(service, turn)
    thinking = reply_format.thinking.variables(turn.thinks(), turn.reasoning_effort)
    is_blind = service.engine.media.refusal("image") is not None
    return await service.engine.render_chat(
        list(map(_without_result_images, turn.messages)) if is_blind else turn.messages,
        chat_template=turn.chat_template or None,
        add_generation_prompt=not turn.continue_final_message
        if opens_reply is None
        else opens_reply,
        continue_final_message=turn.continue_final_message,
        tools=None if hides_tools else tools_for_template(turn.tools) or None,
        documents=turn.documents,
        chat_template_kwargs=dict(args.default_chat_template_kwargs or {})
        | thinking
        | (turn.chat_template_kwargs or {}),
        add_special_tokens=bool(turn.add_special_tokens),
        mm_processor_kwargs=turn.mm_processor_kwargs,
        must_fit=must_fit,
        fetcher=call.fetcher,
    )


def _without_result_images(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    shown = message.copy()
    shown["content"] = [placeholder_for("image") if type(p) is _ResultImage else p for p in parts]
    return shown


async def start_turn(
    call: Call,
    request: GenerationRequest,
    turn: Turn,
    sampling: dict[str, Any],
    others: Sequence[list[Message]] = (),
    rendered: Rendered | None = None,
) -> StartedTurn:
    """`others` are further conversations, with the same settings.

    With `rendered`, nothing is generated: it is filled in with what would have been run.
    """
    service = call.service
    reply_format, asked = await _reply_format(service, turn), sampling.get("structured_outputs")
    planning = partial(_plan, service, turn, reply_format, asked)
    plan, constraints = await asyncio.to_thread(planning) if turn.tools else planning()
    must_fit = "truncate_prompt_tokens" not in sampling
    prompt = await render_turn(call, turn, reply_format, must_fit=must_fit)
    prompts = [prompt]
    for messages in others:
        other = replace(turn, messages=messages)
        prompts.append(await render_turn(call, other, reply_format, must_fit=must_fit))
    if (others or rendered) and any(one.get("multi_modal_data") for one in prompts):
        raise ApiError(400, "This route takes only text. Use /v1/chat/completions.", "messages")
    if placed := prompt.get("multi_modal_data"):
        await call.decode_media(placed, request.cache_salt)
    text = prompt["prompt"]
    sampling = _reasoning_settings(turn, reply_format, text) | sampling
    if plan.keeps_special_tokens:
        sampling |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}

    async def generate(constraint: Constraint | None) -> Generation:
        settings = sampling | {"structured_outputs": constraint}
        markers = plan.reasoning(text, for_calls=constraint is not asked)
        if rendered is None:
            return await call.generate(request, prompts, settings, reasoning=markers)
        if markers and constraint and not service.engine.args.reasoning_parser:
            problem = "A rendered request cannot say where reasoning ends and its constraint starts"
            raise ApiError(400, f"{problem}. Start with --reasoning-parser.", constraint.field)
        rendered.sampling = settings
        return await call.generate(
            request, prompts, settings, reasoning=markers, admitted=rendered.requests
        )

    first, *looser = constraints
    try:
        generation = await generate(first)
    except ValidationError as error:
        if not (first and looser and error.parameter == first.field):
            raise
        generation = await generate(*looser)

    texts = [one["prompt"] for one in prompts]
    for index, stream in enumerate(generation.streams):
        if len(read := stream.prompt_token_ids) < len(prompts[index]["prompt_token_ids"]):
            texts[index] = await service.engine.detokenize(read)  # as far as the model saw it

    def new_transcript(index: int = 0) -> Transcript:
        parser = None if plan.is_verbatim else plan.parser(texts[index])
        return Transcript(parser, include_reasoning=turn.include_reasoning)

    return StartedTurn(generation, plan, reply_format, new_transcript)


def _reasoning_settings(turn: Turn, reply_format: ReplyFormat, prompt: str) -> dict[str, Any]:
    if turn.thinks() and reply_format.reasoning is None:
        note_once(
            "A request asks for reasoning, and the model's chat template shows none. If the model "
            "does reason, start the server with --reasoning-parser."
        )
    if turn.thinks() is False and reply_format.reasoning_state(prompt) is not ReasoningState.CLOSED:
        return {"thinking_token_budget": 0}  # the template has no switch for it
    return {}


def _plan(
    service: Service, turn: Turn, reply_format: ReplyFormat, asked: Constraint | None
) -> tuple[ReplyPlan, list[Constraint | None]]:
    """With the reply's constraint, and perhaps a looser one in case no backend can enforce it."""
    plan = ReplyPlan(
        reply_format,
        tools_for_constraint(turn.tools),
        function_choice(turn.tool_choice),
        turn.parallel_tool_calls,
        service.has_structural_tags,
    )
    if plan.use.mode == "auto" and not service.args.enable_auto_tool_choice:
        raise ValidationError(
            "The server was started with --no-enable-auto-tool-choice. Set `tool_choice` to "
            "'required', 'none' or one function.",
            parameter="tool_choice",
        )
    is_for_all_text = asked is not None and asked.answer is None
    if asked and is_for_all_text and plan.use.is_forced:
        raise ValidationError(
            f"`{asked.field}` and `tool_choice` both constrain the reply. Leave one out.",
            parameter=asked.field,
        )
    if asked and is_for_all_text and tools_with_grammars(turn.tools) & plan.use.tools.keys():
        raise ValidationError(
            f"`{asked.field}` and a tool's grammar both constrain the reply. Leave one out.",
            parameter=asked.field,
        )
    if is_for_all_text or not plan.use.tools:
        return plan, [asked]
    if plan.use.is_forced:  # then there is no answer for a format to describe
        field, forms = "tools", [plan.constraint(only_strict) for only_strict in (False, True)]
    else:
        field, answer = (asked.field, asked.answer) if asked else ("tools", None)
        forms = [plan.constraint(only_strict, answer) for only_strict in (False, True)]
    return plan, [Constraint(field, form) if form else None for form in forms]
