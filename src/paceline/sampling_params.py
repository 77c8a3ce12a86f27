"""`SamplingParams`: how a request picks its tokens, when it ends and what it reports."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from paceline import checks
from paceline.exceptions import ValidationError
from paceline.structured_params import StructuredOutputsParams as StructuredOutputsParams

MAX_N = 16384
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARS = 4096
MAX_STOP_TOKEN_IDS = 128
MAX_BAD_WORDS = 128
MAX_BAD_WORD_CHARS = 256
MAX_LOGPROB_TOKEN_IDS = 256
MAX_BIASED_TOKENS = 1024
MAX_ALLOWED_TOKEN_IDS = 1024
MAX_REPLAYED_TOKENS = 2**20

Side = Literal["left", "right"]  # the end of a prompt that truncation cuts off

_USE_STRUCTURED_OUTPUTS = "Use structured_outputs=StructuredOutputsParams(...)."


class RequestOutputKind(Enum):
    CUMULATIVE = 0  # each output holds everything so far
    DELTA = 1  # each output holds what is new
    FINAL_ONLY = 2


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """vLLM's fields, with its defaults; docs/python-api.md explains each.

    Values are checked here, and again on a copy when a request is admitted. Checks that need
    the model, such as the vocabulary's, happen only then.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    trace_decode_token_ids: list[int] | None = None

    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None  # None is "left"

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    flat_logprobs: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    stream_interval: int | None = None
    extra_args: dict[str, Any] | None = None

    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None

    # Refused by name.
    repetition_detection: Any = None
    guided_decoding: Any = None

    def __post_init__(self) -> None:
        # Containers are replaced, never changed, so a copy shares none with its original.
        self._check_draw()
        self._check_token_rules()
        self._check_reports()
        self._check_ending()
        self._check_structure()
        self._check_replay()
        checks.unsupported("repetition_detection", self.repetition_detection)

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Like the constructor, but None means the default, except for `max_tokens`."""
        return cls(**{k: v for k, v in fields.items() if v is not None or k == "max_tokens"})

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def _check_draw(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_N)
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number(
            "repetition_penalty", self.repetition_penalty, 0, checks.FLOAT32_MAX, above=True
        )
        if self.seed is not None:
            seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
            self.seed = None if seed == -1 else seed
        if self.n > 1 and self.temperature == 0:
            raise ValidationError(
                f"n is {self.n}, but temperature 0 gives the same sample each time. "
                "Set n to 1, or raise the temperature.",
                parameter="n",
            )

    def _check_token_rules(self) -> None:
        self.bad_words = _texts("bad_words", self.bad_words, MAX_BAD_WORDS, MAX_BAD_WORD_CHARS)
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)
        if self.allowed_token_ids is not None:
            name = "allowed_token_ids"
            self.allowed_token_ids = _ids(name, self.allowed_token_ids, MAX_ALLOWED_TOKEN_IDS)
            if not self.allowed_token_ids:
                raise checks.wrong(name, "left out, or hold at least one id", [])
        if self.extra_args is not None and not isinstance(self.extra_args, dict):
            raise checks.wrong("extra_args", "a dict", self.extra_args)

    def _check_structure(self) -> None:
        if self.guided_decoding is not None:
            raise ValidationError(
                f"paceline does not support guided_decoding. {_USE_STRUCTURED_OUTPUTS}",
                parameter="guided_decoding",
            )
        if self.structured_outputs is not None:
            self.structured_outputs = StructuredOutputsParams.read(self.structured_outputs)
        if (budget := self.thinking_token_budget) is not None:
            self.thinking_token_budget = checks.integer("thinking_token_budget", budget, -1)

    def _check_replay(self) -> None:
        if self.trace_decode_token_ids is None:
            return
        name = "trace_decode_token_ids"
        self.trace_decode_token_ids = _ids(name, self.trace_decode_token_ids, MAX_REPLAYED_TOKENS)
        if not self.trace_decode_token_ids:
            raise checks.wrong(name, "left out, or hold at least one id", [])
        for other, is_set in (
            ("n", self.n > 1),
            ("bad_words", self.bad_words),
            ("structured_outputs", self.structured_outputs is not None),
            ("thinking_token_budget", self.thinking_token_budget not in (None, -1)),
        ):
            if is_set:
                message = f"{name} fixes the output, so it cannot go with {other}. Leave one out."
                raise ValidationError(message, parameter=name)

    def _check_reports(self) -> None:
        checks.flag("flat_logprobs", self.flat_logprobs)
        checks.flag("detokenize", self.detokenize)
        checks.flag("skip_special_tokens", self.skip_special_tokens)
        checks.flag("spaces_between_special_tokens", self.spaces_between_special_tokens)
        checks.flag("include_stop_str_in_output", self.include_stop_str_in_output)
        if not isinstance(self.output_kind, RequestOutputKind):
            raise checks.wrong("output_kind", "a RequestOutputKind", self.output_kind)
        if self.stream_interval is not None:
            self.stream_interval = checks.integer("stream_interval", self.stream_interval, 1)
        self.logprobs = _logprob_count("logprobs", self.logprobs)
        self.prompt_logprobs = _logprob_count("prompt_logprobs", self.prompt_logprobs)
        if self.logprob_token_ids is not None:
            ids = _ids("logprob_token_ids", self.logprob_token_ids, MAX_LOGPROB_TOKEN_IDS)
            self.logprob_token_ids = ids
            if ids and self.logprobs not in (None, len(ids)):
                expected = f"left out, or {len(ids)}, the length of logprob_token_ids"
                raise checks.wrong("logprobs", expected, self.logprobs)

    def _check_ending(self) -> None:
        checks.flag("ignore_eos", self.ignore_eos)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            least = 1 if self.prompt_logprobs is None else 0  # 0 only scores the prompt
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, least)
            if self.min_tokens > self.max_tokens:
                expected = f"at most max_tokens ({self.max_tokens})"
                raise checks.wrong("min_tokens", expected, self.min_tokens)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = _texts("stop", stop, MAX_STOP_STRINGS, MAX_STOP_STRING_CHARS)
        if self.stop and not self.detokenize:
            raise ValidationError(
                "stop strings need text. Set detokenize=True, or use stop_token_ids.",
                parameter="stop",
            )
        self.stop_token_ids = _ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS)
        if self.truncate_prompt_tokens is not None:
            name, keep = "truncate_prompt_tokens", self.truncate_prompt_tokens
            self.truncate_prompt_tokens = checks.integer(name, keep, -1)
            if keep == 0:
                raise checks.wrong(name, "at least 1, or -1 for what fits", keep)
        if self.truncation_side is not None:
            checks.choice("truncation_side", self.truncation_side, get_args(Side))


@dataclass(slots=True)
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # it changes the scores only if logprobs_mode is processed_logprobs
    length_penalty: float = 1.0  # a beam's score is its logprob over its length to this power
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        self.beam_width = checks.integer("beam_width", self.beam_width, 1, MAX_N)
        self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -10, 10)
        for name in "ignore_eos", "include_stop_str_in_output", "skip_special_tokens":
            checks.flag(name, getattr(self, name))


def _logprob_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    return 1 if value is True else checks.integer(name, value, -1)


def _texts(name: str, value: Any, most: int, most_chars: int) -> list[str]:
    texts = [] if value is None else checks.items(name, value, most)
    return [checks.short_text(name, text, most_chars, f"Each of {name}") for text in texts]


def _ids(name: str, value: Any, most: int) -> list[int]:
    return [] if value is None else [_id(name, i) for i in checks.items(name, value, most)]


def _id(name: str, value: Any) -> int:
    if not checks.is_integer(value) or value < 0:
        raise checks.wrong(name, "an integer in the vocabulary", value, f"Each id in {name}")
    return int(value)


def _logit_bias(value: Any) -> dict[int, float]:
    name, most = "logit_bias", checks.FLOAT32_MAX
    if not isinstance(value, Mapping):
        raise checks.wrong(name, "a dict from token ids to numbers", value)
    checks.at_most(name, len(value), MAX_BIASED_TOKENS)
    biases = {}
    for key, bias in value.items():
        if not checks.is_number(bias) or not -most <= bias <= most:
            expected = "a finite number (-100 bans a token)"
            raise checks.wrong(name, expected, bias, f"Each value in {name}")
        from_json = isinstance(key, str) and len(key) < 20 and key.isdecimal()
        biases[_id(name, int(key) if from_json else key)] = float(bias)
    return biases


if not TYPE_CHECKING:  # a type checker would take any name for one of this module's

    def __getattr__(name: str) -> Any:
        if name == "GuidedDecodingParams":
            raise ImportError(f"paceline does not have {name}. {_USE_STRUCTURED_OUTPUTS}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
