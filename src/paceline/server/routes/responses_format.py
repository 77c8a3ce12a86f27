"""The wire format of OpenAI's responses, and how its input maps onto a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Struct, field

from paceline.server.errors import ApiError
from paceline.server.fields import Count, RequestId, Sampling, given
from paceline.server.logprobs import TokenLogprob
from paceline.server.turn import HISTORY, Message, function_tool, tool_call

_LOGPROBS = "message.output_text.logprobs"


class InputText(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "text"]
    text: str


class InputItem(Struct):
    """A message needs `role`; a function call and its output need `call_id`."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[InputText] | None = None
    call_id: str | None = None
    name: str = ""
    arguments: str = "{}"
    output: str | list[InputText] = ""


class ResponsesRequest(Sampling, kw_only=True):
    input: str | Annotated[list[InputItem], HISTORY]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    include: list[str] | None = None
    top_logprobs: int = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    store: bool | None = None
    background: bool = False
    previous_response_id: str | None = None
    metadata: dict[str, str] | None = None
    model: str | None = None
    stream: bool = False
    priority: int = 0
    cache_salt: str | None = None
    request_id: RequestId | None = None

    @property
    def wants_logprobs(self) -> bool:
        return bool(
            self.top_logprobs or self.logprob_token_ids or _LOGPROBS in (self.include or ())
        )

    def sampling(self) -> dict[str, Any]:
        values = super().sampling() | given(max_tokens=self.max_output_tokens)
        if self.wants_logprobs and not self.logprob_token_ids:
            values["logprobs"] = self.top_logprobs
        return values

    def chat_tools(self) -> list[dict[str, Any]]:
        return [
            function_tool(tool.get("name"), tool.get("description"), tool.get("parameters"))
            for tool in self.tools or ()
        ]

    def messages(self) -> list[Message]:
        if not self.input:
            raise ApiError(400, "`input` is empty. Give text, or at least one item.", "input")
        if isinstance(self.input, str):
            return [Message(role="user", content=self.input)]
        messages: list[Message] = []
        for item in self.input:
            _append(item, messages)
        return messages


def _append(item: InputItem, messages: list[Message]) -> None:
    """An assistant's reasoning, text and calls are separate items, and one chat message."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    match item:
        case InputItem(type="reasoning"):
            messages.append(Message(role="assistant", content="", reasoning=_text(item.content)))
        case InputItem(type="message", role="assistant") if last and not last["content"]:
            last["content"] = _text(item.content)
        case InputItem(type="message", role=str(role)):
            messages.append(Message(role=role, content=_text(item.content)))
        case InputItem(type="function_call", call_id=str(call_id)):
            if last is None:
                messages.append(last := Message(role="assistant", content=""))
            calls = last["tool_calls"] = last.get("tool_calls") or []
            calls.append(tool_call(call_id, item.name, item.arguments))
        case InputItem(type="function_call_output", call_id=str(call_id)):
            messages.append(Message(role="tool", tool_call_id=call_id, content=_text(item.output)))
        case _:
            missing = "role" if item.type == "message" else "call_id"
            raise ApiError(400, f"A `{item.type}` item of `input` needs `{missing}`.", "input")


def _text(content: str | list[InputText] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob]
    annotations: list[Any] = field(default_factory=list)


class OutputMessage(Struct, tag="message"):
    id: str
    content: list[OutputText]
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    role: Literal["assistant"] = "assistant"


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int = 0


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: OutputTokensDetails = field(default_factory=OutputTokensDetails)


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseError(Struct):
    message: str
    code: Literal["server_error"] = "server_error"


class Response(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed", "cancelled"] = "in_progress"
    output: list[OutputMessage] = field(default_factory=list)
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseError | None = None
    # The rest repeat the request.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    background: bool
    previous_response_id: str | None
    metadata: dict[str, str] | None
