"""The wire format of Anthropic's messages, and how a request maps onto a turn."""

from typing import Annotated, Any, Literal

from msgspec import Struct, field

from paceline.server.constraints import Schema, answer_format, only_one
from paceline.server.errors import ApiError
from paceline.server.fields import Count, Effort, RequestId, Share, Temperature, given
from paceline.server.routes.messages_input import Block, Conversation, InputMessage, InputTool
from paceline.server.tools import named_choice, refuse_forced
from paceline.server.turn import HISTORY, Turn


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str = ""  # nothing is signed, or checked


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def for_chat(self, tools: list[InputTool]) -> str | dict[str, Any]:
        forced = [tool for tool in tools if self.type == "any" or tool.name == self.name]
        if self.type in ("any", "tool") and forced and all(tool.is_vendor_tool for tool in forced):
            refuse_forced(forced[0].type or "")
        if self.type == "tool":
            return named_choice(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountTokensRequest(Struct, kw_only=True):
    model: str
    messages: Annotated[list[InputMessage], HISTORY]
    system: str | list[Block] | None = None
    tools: list[InputTool] | None = None
    tool_choice: ToolChoice = field(default_factory=lambda: ToolChoice("auto"))
    thinking: Thinking = field(default_factory=Thinking)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] | None = None

    def turn(self) -> Turn:
        if not self.messages:
            raise ApiError(400, "`messages` is empty. Give at least one.", "messages")
        conversation = Conversation(self.system, self.messages, self.tools or [])
        messages = conversation.messages
        settings = [self.output_config, *(message.output_config for message in self.messages)]
        return Turn(
            messages,
            tools=conversation.tools(),
            tool_choice=self.tool_choice.for_chat(self.tools or []),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=next((s.effort for s in reversed(settings) if s and s.effort), None),
            enable_thinking={"enabled": True, "disabled": False}.get(self.thinking.type),
            include_reasoning=self.thinking.display != "omitted",
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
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

    def sampling(self, can_reason: bool) -> dict[str, Any]:
        """A model that does not reason meets any thinking budget, so it is given none."""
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
            thinking_token_budget=self.thinking.budget_tokens if can_reason else None,
            structured_outputs=only_one(*constraints),
        )


class MessageUsage(Struct, omit_defaults=True):
    """As at Anthropic, `input_tokens` leaves out those read from or added to the cache."""

    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


OutputBlock = TextBlock | ThinkingBlock | ToolUseBlock


class AssistantMessage(Struct, tag="message"):
    id: str
    model: str
    role: Literal["assistant"]
    content: list[OutputBlock]
    usage: MessageUsage
    stop_reason: str | None = None
    stop_sequence: str | None = None


class ContextCount(Struct):
    original_input_tokens: int


class TokenCount(Struct):
    input_tokens: int
    context_management: ContextCount
