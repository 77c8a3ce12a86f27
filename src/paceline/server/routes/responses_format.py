"""The wire format of OpenAI's responses, and how its input maps onto a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct, field

from paceline.server.constraints import Constraint, Schema, answer_format, only_one
from paceline.server.errors import ApiError
from paceline.server.fields import Count, Effort, RequestId, Sampling, given
from paceline.server.logprobs import TokenLogprob
from paceline.server.turn import (
    HISTORY,
    Message,
    ToolName,
    Turn,
    function_tool,
    named_choice,
    tool_call,
)

Status = Literal["in_progress", "completed", "incomplete"]

_LOGPROBS = "message.output_text.logprobs"


class InputText(Struct):
    """A refusal has `refusal`, and the others `text`."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    def words(self) -> str:
        name = "refusal" if self.type == "refusal" else "text"
        if (words := getattr(self, name)) is None:
            raise ApiError(400, f"A `{self.type}` part of `input` needs `{name}`.", "input")
        return str(words)


class InputItem(Struct):
    """A message needs `role`; a function call and its output need `call_id`."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[InputText] | None = None
    call_id: str | None = None
    name: str = ""
    arguments: str = "{}"
    output: str | list[InputText] = ""
    summary: list[InputText] | None = None  # stands in for reasoning that has no `content`
    encrypted_content: str | None = None  # unreadable here, so refused if it is all there is


class FunctionTool(Struct):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None  # for the chat template

    def for_chat(self) -> Any:
        flags = {"strict": self.strict, "defer_loading": self.defer_loading}
        return function_tool(self.name, self.description, self.parameters, **flags)


class FunctionChoice(Struct, tag="function"):
    name: str


class AllowedTools(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[FunctionChoice]


ToolChoice = Literal["none", "auto", "required"] | FunctionChoice | AllowedTools


class TextFormat(Struct):
    """The schema is always enforced, whatever `strict` says."""

    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None


class TextSettings(Struct):
    format: TextFormat | None = None


class ReasoningSettings(Struct):
    effort: Effort | None = None


class ResponsesRequest(Sampling, kw_only=True):
    input: str | Annotated[list[InputItem], HISTORY]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    include: list[str] | None = None
    top_logprobs: int = 0
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    include_reasoning: bool = True
    tools: list[FunctionTool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    vllm_xargs: dict[str, Any] | None = None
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
        values = super().sampling()
        values |= given(max_tokens=self.max_output_tokens, extra_args=self.vllm_xargs)
        if self.wants_logprobs and not self.logprob_token_ids:
            values["logprobs"] = self.top_logprobs
        return values

    def constraint(self) -> Constraint | None:
        asked = self.text.format if self.text else None
        own = answer_format("text.format", asked.type, asked.schema) if asked else None
        return only_one(own, super().constraint())

    def turn(self, history: list[Message]) -> Turn:
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        return Turn(
            system + history,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=_chat_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            include_reasoning=self.include_reasoning,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def messages(self) -> list[Message]:
        if not self.input:
            raise ApiError(400, "`input` is empty. Give text, or at least one item.", "input")
        if isinstance(self.input, str):
            return [Message(role="user", content=self.input)]
        return as_messages(self.input)


def _chat_choice(choice: ToolChoice) -> str | dict[str, Any]:
    if isinstance(choice, AllowedTools):
        allowed = {"mode": choice.mode, "tools": [named_choice(t.name) for t in choice.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice if isinstance(choice, str) else named_choice(choice.name)


def as_messages(items: list[InputItem]) -> list[Message]:
    messages: list[Message] = []
    for item in items:
        _append(item, messages)
    return messages


def _append(item: InputItem, messages: list[Message]) -> None:
    """An assistant's reasoning, text and calls are separate items, and one chat message."""
    last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
    match item:
        case InputItem(type="reasoning"):
            if not (reasoning := _text(item.content or item.summary)) and item.encrypted_content:
                problem = "Reasoning that has only `encrypted_content` cannot be read"
                raise ApiError(400, f"{problem}. Leave that item out of `input`.", "input")
            messages.append(Message(role="assistant", content="", reasoning=reasoning))
        case InputItem(type="message", role="assistant") if last and (
            not last["content"] or "tool_calls" in last
        ):
            last["content"] = f"{last['content']}{_text(item.content)}"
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
    return content if isinstance(content, str) else "\n".join(map(InputText.words, content or ()))


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: Sequence[TokenLogprob]
    annotations: list[Any] = field(default_factory=list)


class OutputMessage(Struct, tag="message"):
    id: str
    content: list[OutputText]
    status: Status = "in_progress"
    role: Literal["assistant"] = "assistant"


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class OutputReasoning(Struct, tag="reasoning"):
    id: str
    content: list[ReasoningText]
    status: Status = "in_progress"
    summary: list[Any] = field(default_factory=list)


class FunctionCall(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    arguments: str = ""
    status: Status = "in_progress"


OutputItem = OutputMessage | OutputReasoning | FunctionCall


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: OutputTokensDetails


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
    output: list[OutputItem] = field(default_factory=list)
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseError | None = None
    # The rest repeat the request.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[FunctionTool]
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    background: bool
    previous_response_id: str | None
    metadata: dict[str, str] | None
