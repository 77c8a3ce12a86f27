"""The wire format of Anthropic's messages, and how a request maps onto a turn."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct, field

from paceline.server.constraints import Schema, answer_format, only_one
from paceline.server.errors import ApiError
from paceline.server.fields import Count, Effort, RequestId, Share, Temperature, given
from paceline.server.turn import (
    HISTORY,
    Message,
    ToolName,
    Turn,
    function_tool,
    named_choice,
    tool_call,
)


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str = ""  # nothing is signed, or checked


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock] = ""
    is_error: bool | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock]


class Tool(Struct):
    name: ToolName
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None  # for the chat template

    def for_chat(self) -> Any:
        flags = {"strict": self.strict, "defer_loading": self.defer_loading}
        return function_tool(self.name, self.description, self.input_schema, **flags)


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def for_chat(self) -> str | dict[str, Any]:
        if self.type == "tool":
            return named_choice(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountTokensRequest(Struct, kw_only=True):
    model: str
    messages: Annotated[list[InputMessage], HISTORY]
    system: str | list[TextBlock] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice = field(default_factory=lambda: ToolChoice("auto"))
    thinking: Thinking = field(default_factory=Thinking)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] | None = None

    def turn(self) -> Turn:
        if not self.messages:
            raise ApiError(400, "`messages` is empty. Give at least one.", "messages")
        messages = [Message(role="system", content=_text(self.system))] if self.system else []
        for message in self.messages:
            messages += _chat_messages(message)
        return Turn(
            messages,
            tools=[tool.for_chat() for tool in self.tools or ()],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            enable_thinking={"enabled": True, "disabled": False}.get(self.thinking.type),
            include_reasoning=self.thinking.display != "omitted",
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=messages[-1]["role"] == "assistant",  # a prefilled reply
        )


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Count
    min_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None  # the earlier name of output_config.format
    vllm_xargs: dict[str, Any] | None = None
    stream: bool = False
    priority: int = 0
    cache_salt: str | None = None
    request_id: RequestId | None = None

    def sampling(self) -> dict[str, Any]:
        formats = {"output_config": self.output_config.format, "output_format": self.output_format}
        constraints = (answer_format(name, f.type, f.schema) for name, f in formats.items() if f)
        return given(
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            extra_args=self.vllm_xargs,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop_sequences,
            thinking_token_budget=self.thinking.budget_tokens,
            structured_outputs=only_one(*constraints),
        )


def _text(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _chat_messages(message: InputMessage) -> list[Message]:
    """Tool results become messages of their own, ahead of the rest."""
    if isinstance(message.content, str):
        return [Message(role=message.role, content=message.content)]
    results: list[Message] = []
    texts, thoughts, calls = [], [], []
    for block in message.content:
        match block:
            case TextBlock():
                texts.append(block)
            case ThinkingBlock(thinking):
                thoughts.append(thinking)
            case ToolUseBlock(call_id, name, arguments):
                calls.append(tool_call(call_id, name, msgspec.json.encode(arguments).decode()))
            case ToolResultBlock(call_id, content, is_error):
                text = f"Error: {_text(content)}" if is_error else _text(content)
                results.append(Message(role="tool", tool_call_id=call_id, content=text))
    rest = Message(role=message.role, content=_text(texts))
    if thoughts:
        rest["reasoning"] = "\n".join(thoughts)
    if calls:
        rest["tool_calls"] = calls
    return [*results, rest] if texts or calls or not results else results


class MessageUsage(Struct, omit_defaults=True):
    """As at Anthropic, `input_tokens` leaves out those counted as read from the cache."""

    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int | None = None


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock


class AssistantMessage(Struct, tag="message"):
    id: str
    model: str
    role: Literal["assistant"]
    content: list[OutputBlock]
    usage: MessageUsage
    stop_reason: str | None = None
    stop_sequence: str | None = None


class TokenCount(Struct):
    input_tokens: int
