"""Fields that several API families share.

Ranges here only inform the OpenAPI document. The engine's admission check enforces them.
"""

from collections.abc import Mapping
from math import isfinite
from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta, Struct

from paceline.inputs import TextPrompt, TokensPrompt
from paceline.sampling_params import Side
from paceline.server import limits
from paceline.server.constraints import Constrained
from paceline.server.errors import ApiError

Count = Annotated[int, Meta(extra_json_schema={"minimum": 0})]
TokenId = Annotated[int, Meta(extra_json_schema={"minimum": 0})]
Share = Annotated[float, Meta(extra_json_schema={"minimum": 0, "maximum": 1})]
Temperature = Annotated[float, Meta(extra_json_schema={"minimum": 0, "maximum": 2})]
Penalty = Annotated[float, Meta(extra_json_schema={"minimum": -2, "maximum": 2})]
Factor = Annotated[float, Meta(extra_json_schema={"exclusiveMinimum": 0})]
Samples = Annotated[int, Meta(extra_json_schema={"minimum": 1, "maximum": limits.MAX_SEQUENCES})]
RequestId = Annotated[str, Meta(max_length=limits.MAX_REQUEST_ID_CHARS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_MAX_BIAS = 100.0


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def read_prompts(field: str, value: str | list[Any]) -> list[TextPrompt | TokensPrompt]:
    items: list[Any] = [value] if isinstance(value, str) else value
    kinds = set(map(type, items))
    if kinds == {str}:
        return [TextPrompt(prompt=text) for text in items]
    if kinds == {list}:
        return [TokensPrompt(prompt_token_ids=ids) for ids in items]
    if kinds <= {int}:
        return [TokensPrompt(prompt_token_ids=items)]
    raise ApiError(400, f"`{field}` must be text, token ids, or a list of either.", field)


def num_chars(prompt: Mapping[str, Any]) -> int:
    """Of its text, or a generous guess at the text of its ids."""
    return len(prompt.get("prompt", "")) or 8 * len(prompt.get("prompt_token_ids", ()))


class GenerationRequest(Protocol):
    """What every request to generate has."""

    stream: bool
    priority: int
    cache_salt: str | None
    request_id: str | None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(Constrained, kw_only=True):
    """Fields with the name and meaning that they have in `SamplingParams`. Null is the default."""

    n: Samples | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: int | None = None
    min_p: Share | None = None
    seed: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Factor | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[TokenId] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[TokenId] | None = None
    bad_words: list[str] | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[TokenId] | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    stream_interval: Count | None = None
    thinking_token_budget: int | None = None

    def sampling(self) -> dict[str, Any]:
        """`SamplingParams` fields, but `structured_outputs` is still a `Constraint`."""
        values = given(**{name: getattr(self, name) for name in _SAME_FIELDS})
        values |= given(structured_outputs=self.constraint())
        if self.logit_bias:
            values["logit_bias"] = {
                token: min(max(bias, -_MAX_BIAS), _MAX_BIAS) if isfinite(bias) else bias
                for token, bias in self.logit_bias.items()
            }
        return values


_SAME_FIELDS = Sampling.__struct_fields__[len(Constrained.__struct_fields__) :]


class OpenAIRequest(Sampling, kw_only=True):
    """What chat and completions share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: int = 0
    cache_salt: str | None = None
    request_id: RequestId | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_weight_versions: bool = False
    return_tokens_as_token_ids: bool | None = None
    vllm_xargs: dict[str, Any] | None = None
    use_beam_search: bool = False  # with `n` beams
    length_penalty: float = 1.0

    def sampling(self) -> dict[str, Any]:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "`prompt_logprobs` cannot be streamed.", "prompt_logprobs")
        if self.use_beam_search and self.stream:
            raise ApiError(400, "Beam search cannot be streamed.", "use_beam_search")
        if self.length_penalty != 1 and not self.use_beam_search:
            raise ApiError(400, "`length_penalty` needs `use_beam_search`.", "length_penalty")
        penalty = self.length_penalty if self.use_beam_search else None
        return super().sampling() | given(extra_args=self.vllm_xargs, length_penalty=penalty)
