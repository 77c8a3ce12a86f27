"""The wire format of OpenAI's responses."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from paceline.server.constraints import Constraint, Schema, answer_format, only_one
from paceline.server.fields import Count, RequestId, Sampling, given
from paceline.server.logprobs import TokenLogprob
from paceline.server.routes.responses_input import InputItem, ReasoningSettings
from paceline.server.routes.responses_tools import ResponsesTool, ToolChoice
from paceline.server.turn import HISTORY

Status = Literal["in_progress", "completed", "incomplete"]
Input = str | Annotated[list[InputItem], HISTORY]
Truncation = Literal["auto", "disabled"]

_LOGPROBS = "message.output_text.logprobs"


class TextFormat(Struct, omit_defaults=True):
    """The schema is always enforced, whatever `strict` says."""

    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None
    # These are only repeated in the response.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextSettings(Struct):
    format: TextFormat | None = None


class InputTokensRequest(Struct, kw_only=True):
    """The fields of a request for a response that shape its prompt."""

    input: Input = ""
    instructions: str | None = None
    reasoning: ReasoningSettings | None = None
    tools: list[ResponsesTool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    previous_response_id: str | None = None
    truncation: Truncation = "disabled"
    model: str | None = None


class InputTokens(Struct, tag_field="object", tag="response.input_tokens"):
    input_tokens: int


class ResponsesRequest(Sampling, kw_only=True):
    input: Input = ""
    instructions: str | None = None
    max_output_tokens: Count | None = None
    include: list[str] | None = None
    top_logprobs: int = 0
    text: TextSettings | None = None
    reasoning: ReasoningSettings | None = None
    include_reasoning: bool = True
    tools: list[ResponsesTool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    vllm_xargs: dict[str, Any] | None = None
    store: bool | None = None
    background: bool = False
    previous_response_id: str | None = None
    truncation: Truncation = "disabled"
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
    namespace: str | UnsetType = UNSET
    arguments: str = ""
    status: Status = "in_progress"


class CustomToolCall(Struct, tag="custom_tool_call"):
    id: str
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET
    input: str = ""
    status: Status = "in_progress"


class ToolSearchCall(Struct, tag="tool_search_call"):
    id: str
    call_id: str
    arguments: dict[str, Any] = field(default_factory=dict)
    execution: Literal["client"] = "client"
    status: Status = "in_progress"


OutputItem = OutputMessage | OutputReasoning | FunctionCall | CustomToolCall | ToolSearchCall


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int
    input_tokens_per_turn: list[int] = []  # the server runs no tools, so it takes no turns
    cached_tokens_per_turn: list[int] = []


class OutputTokensDetails(Struct):
    reasoning_tokens: int
    tool_output_tokens: int = 0
    output_tokens_per_turn: list[int] = []
    tool_output_tokens_per_turn: list[int] = []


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
    code: Literal["invalid_prompt", "server_error"]  # the first is the request's own fault


class Response(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed", "cancelled"] = "in_progress"
    output: list[OutputItem] = field(default_factory=list)
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseError | None = None
    service_tier: Literal["auto"] = "auto"
    kv_transfer_params: None = None
    ec_transfer_params: None = None
    input_messages: None = None
    output_messages: None = None
    # The rest repeat the request. Those for sampling have their defaults filled in.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    reasoning: ReasoningSettings | None
    text: TextSettings | None
    tools: list[ResponsesTool]
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    background: bool
    store: bool
    truncation: Truncation
    previous_response_id: str | None
    metadata: dict[str, str] | None


class DeletedResponse(Struct, tag_field="object", tag="response"):
    id: str
    deleted: bool


class ItemList(Struct, tag_field="object", tag="list"):
    data: list[dict[str, Any]]
    first_id: str
    last_id: str
    has_more: bool
