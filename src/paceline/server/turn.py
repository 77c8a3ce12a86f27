"""A turn of a conversation, in the one form that chat, responses and messages all reduce to.

Whatever shapes a reply beyond sampling (tools, output formats, reasoning) belongs in `Turn` and
`start_turn`, so that the three APIs gain it together.
"""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Required, TypedDict

from msgspec import Meta, Struct

from paceline.inputs import TokensPrompt
from paceline.server import limits
from paceline.server.errors import ApiError
from paceline.server.fields import GenerationRequest
from paceline.server.generation import Generation
from paceline.server.service import Call, Service

HISTORY = Meta(max_length=limits.MAX_MESSAGES)


class ContentPart(TypedDict, total=False):
    type: str
    text: str
    refusal: str


class Message(TypedDict, total=False):
    role: Required[str]
    content: str | list[ContentPart | str] | None
    name: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[dict[str, Any]] | None
    tool_call_id: str | None


Messages = Annotated[list[Message], HISTORY]


@dataclass
class Turn:
    """Messages and tools are in the form of OpenAI's chat completions."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    @classmethod
    def of(cls, request: Struct) -> "Turn":
        """From a request whose fields already have these names."""
        names = {field.name for field in fields(cls)}.intersection(request.__struct_fields__)
        return cls(**{name: getattr(request, name) for name in names})


def tool_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: Any, description: Any, parameters: Any) -> dict[str, Any]:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function}


async def render_turn(service: Service, turn: Turn) -> TokensPrompt:
    args = service.args
    if turn.chat_template and not args.trust_request_chat_template:
        raise ApiError(
            400,
            "A request may bring its own `chat_template` only if the server was started with "
            "--trust-request-chat-template.",
            "chat_template",
        )
    opens_reply = turn.add_generation_prompt
    return await service.engine.render_chat(
        turn.messages,
        chat_template=turn.chat_template or None,
        add_generation_prompt=not turn.continue_final_message
        if opens_reply is None
        else opens_reply,
        continue_final_message=turn.continue_final_message,
        tools=turn.tools or None,
        documents=turn.documents,
        chat_template_kwargs=dict(args.default_chat_template_kwargs or {})
        | (turn.chat_template_kwargs or {}),
        add_special_tokens=bool(turn.add_special_tokens),
    )


async def start_turn(
    call: Call, request: GenerationRequest, turn: Turn, sampling: dict[str, Any]
) -> Generation:
    may_call = turn.tools if turn.tool_choice in (None, "auto") else turn.tool_choice != "none"
    if may_call:
        field = "tools" if turn.tools else "tool_choice"
        raise ApiError(
            400,
            f"`{field}` asks for tool calling, which is not supported. Leave it out, or set "
            "`tool_choice` to 'none'.",
            field,
        )
    return await call.generate(request, [await render_turn(call.service, turn)], sampling)
