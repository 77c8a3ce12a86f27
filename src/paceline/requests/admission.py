"""The one way in. Past it every id is in the vocabulary, every number finite, every seed set."""

import dataclasses
import itertools
import random
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from paceline import checks
from paceline.config import EngineArgs
from paceline.exceptions import ValidationError
from paceline.messages import EngineRequest, GrammarSpec, SamplingSpec
from paceline.requests.constraints import ConstraintReader
from paceline.requests.prompts import Prompt, PromptReader, empty_prompt, too_long
from paceline.requests.request import Request
from paceline.requests.truncation import truncated
from paceline.sampling_params import SamplingParams
from paceline.text.reply.reasoning import ReasoningMarkers
from paceline.text.tokenizer import Tokenizer

MAX_REQUEST_ID_CHARS = 1024
MAX_FANNED_OUT_TOKENS = 2**24  # n times the prompts' length: each sample holds its own copy
MAX_BAD_WORD_TOKENS = 2**14  # in all; each step compares them with each sample's output
MAX_EXTRA_ARGS_BYTES = 2**20
MAX_EXTRA_ARGS_DEPTH = 32

_GREEDY_BELOW = 1e-5
_MIN_TEMPERATURE = 0.01
# Biases, penalties and top_p are clamped to this and its inverse. That changes no draw, and
# a biased, penalized logit over the least temperature stays finite in float32.
_LARGE = 1e12


@dataclass(frozen=True, slots=True)
class CheckedParams:
    """A private copy of a caller's params, and the spec that lacks only a seed and a length."""

    params: SamplingParams
    spec: SamplingSpec
    grammar: GrammarSpec | None


class Admission:
    def __init__(
        self,
        args: EngineArgs,
        prompts: PromptReader,
        tokenizer: Tokenizer | None,
        eos_token_ids: tuple[int, ...],
        vocab_size: int,
        max_model_len: int,
    ) -> None:
        self._args = args
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._constraints = ConstraintReader(args, prompts, has_eos=bool(eos_token_ids))
        self._seeds = random.Random(args.seed)
        # Never reused, so a late update cannot reach a new request of the same name.
        self._sequence_ids = map(str, itertools.count())

    def check_params(self, given: Any, num_prompts: int = 1, **overrides: Any) -> CheckedParams:
        """`num_prompts` is how many prompts of one request have these params."""
        if not isinstance(given, SamplingParams):
            raise checks.wrong("sampling_params", "a SamplingParams", given)
        params = dataclasses.replace(given, **overrides)  # checks it again: it may have changed
        if params.trace_decode_token_ids:
            params = self._for_replay(params, params.trace_decode_token_ids)
        if params.stop:
            self._prompts.tokenizer_for("stop")
        eos_ids = () if params.ignore_eos else self._eos_token_ids
        stop_ids = self._ids("stop_token_ids", params.stop_token_ids) + eos_ids[1:]
        scored_ids = self._ids("logprob_token_ids", params.logprob_token_ids)
        is_greedy = params.temperature < _GREEDY_BELOW
        spec = SamplingSpec(
            seed=0,
            max_tokens=1,
            temperature=0.0 if is_greedy else max(params.temperature, _MIN_TEMPERATURE),
            top_k=params.top_k if 0 < params.top_k < self._vocab_size and not is_greedy else 0,
            top_p=1.0 if is_greedy else max(params.top_p, 1 / _LARGE),
            min_p=0.0 if is_greedy else params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=min(max(params.repetition_penalty, 1 / _LARGE), _LARGE),
            min_tokens=params.min_tokens,
            eos_token_ids=eos_ids[:1],
            stop_token_ids=tuple(dict.fromkeys(stop_ids)),
            logit_bias=self._logit_bias(params.logit_bias),
            allowed_token_ids=self._ids("allowed_token_ids", params.allowed_token_ids),
            bad_words=self._bad_words(params.bad_words),
            logprobs=0 if scored_ids else self._logprob_count("logprobs", params.logprobs),
            logprob_token_ids=scored_ids,
            prompt_logprobs=self._logprob_count("prompt_logprobs", params.prompt_logprobs),
            extra_args=_extra_args(params.extra_args),
            replay=tuple(params.trace_decode_token_ids or ()),
        )
        _check_a_token_remains(spec)
        return CheckedParams(params, spec, self._constraints.grammar(params, num_prompts))

    def admit(
        self,
        request_id: Any,
        prompt: Prompt,
        checked: CheckedParams,
        *,
        priority: Any = 0,
        strict_length: bool = False,
        markers: ReasoningMarkers | None = None,
    ) -> Request:
        """`prompt` has been tokenized. Nothing is queued here."""
        request_id = checks.short_text("request_id", request_id, MAX_REQUEST_ID_CHARS)
        priority = check_priority(priority, self._args)
        params = checked.params
        token_ids = self._truncated(prompt, params)
        max_tokens = self._output_length(len(token_ids), params, strict_length)
        reasoning = self._constraints.reasoning(params, token_ids, markers)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        # Scoring alone draws a token too, which the request drops.
        spec = replace(checked.spec, max_tokens=max(max_tokens, 1), transcript=prompt.transcript)
        sequences = [
            EngineRequest(
                request_id=next(self._sequence_ids),
                prompt_token_ids=token_ids,
                sampling=replace(
                    spec,
                    seed=(seed + index) % 2**64,
                    prompt_logprobs=None if index else spec.prompt_logprobs,
                ),
                priority=priority,
                cache_salt=prompt.cache_salt,
                grammar=checked.grammar,
                reasoning=reasoning,
                media=prompt.media,
            )
            for index in range(params.n)
        ]
        return Request(request_id, prompt.text, params, max_tokens, sequences, self._tokenizer)

    def _for_replay(self, params: SamplingParams, token_ids: list[int]) -> SamplingParams:
        """Without the settings that could end a replay early, or ban one of its tokens."""
        name = "trace_decode_token_ids"
        token_ids = self._prompts.check_ids(name, token_ids)[: params.max_tokens]
        truncates = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
        bans = params.allowed_token_ids or (truncates and params.temperature >= _GREEDY_BELOW)
        if bans and not self._args.logprobs_mode.startswith("raw"):  # they would change the scores
            raise ValidationError(
                f"With logprobs_mode {self._args.logprobs_mode}, {name} cannot go with top_k, "
                "top_p, min_p or allowed_token_ids, which could ban its tokens. Turn those off.",
                parameter=name,
            )
        return dataclasses.replace(
            params,
            trace_decode_token_ids=token_ids or None,  # a max_tokens of 0 only scores the prompt
            max_tokens=len(token_ids),
            min_tokens=0,
            ignore_eos=True,
            stop=None,
            stop_token_ids=None,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            allowed_token_ids=None,
        )

    def _truncated(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        if not prompt.token_ids:
            raise empty_prompt()
        keep = params.truncate_prompt_tokens
        if keep == -1:
            keep = self._max_model_len - (1 if params.max_tokens is None else params.max_tokens)
            if keep < 1:
                raise ValidationError(
                    f"The model's maximum context length is {self._max_model_len} tokens, so "
                    f"max_tokens ({params.max_tokens}) leaves none for the prompt. Lower it.",
                    parameter="max_tokens",
                )
        if prompt.media and keep is not None and keep < len(prompt.token_ids):
            raise ValidationError(
                f"A prompt with images, video or audio cannot be cut, and this one has "
                f"{len(prompt.token_ids)} tokens. Shorten it to {keep}.",
                parameter="truncate_prompt_tokens",
            )
        return truncated(self._prompts, prompt, keep, params.truncation_side or "left")

    def _output_length(self, prompt_len: int, params: SamplingParams, strict: bool) -> int:
        room = self._max_model_len - prompt_len
        if room < (0 if params.max_tokens == 0 else 1):
            raise too_long(prompt_len, self._max_model_len)
        check_fan_out(params.n, prompt_len)
        wanted = room if params.max_tokens is None else params.max_tokens
        for name, count in (
            ("max_tokens", wanted if strict else 0),
            ("min_tokens", params.min_tokens),
        ):
            if count > room:
                raise ValidationError(
                    f"The model's maximum context length is {self._max_model_len} tokens, but the "
                    f"prompt's {prompt_len} and {name} of {count} make {prompt_len + count}. "
                    f"Shorten the prompt, or lower {name} to {room}.",
                    parameter=name,
                )
        return min(wanted, room)

    def _ids(self, name: str, ids: list[int] | None) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self._prompts.check_ids(name, ids))) if ids else ()

    def _logit_bias(self, biases: dict[int, float] | None) -> dict[int, float] | None:
        if not biases:
            return None
        self._ids("logit_bias", list(biases))
        return {i: min(max(bias, -_LARGE), _LARGE) for i, bias in biases.items()}

    def _logprob_count(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count, limit = self._vocab_size if asked == -1 else asked, self._args.max_logprobs
        if limit != -1 and count > limit:
            raise ValidationError(
                f"{name} asks for {count} tokens, but the limit is {limit}. "
                "Ask for fewer, or start the engine with a higher max_logprobs.",
                parameter=name,
            )
        return min(count, self._vocab_size)

    def _bad_words(self, words: list[str] | None) -> tuple[tuple[int, ...], ...]:
        """Each word as it starts a text, and after a space."""
        banned: list[list[int]] = []
        for word in words or ():
            forms = [word.lstrip() or word, " " + word.lstrip()]
            bare, spaced = self._prompts.tokenizer_for("bad_words").encode_batch(forms, False)
            banned.append(bare)
            if word.strip():
                banned.append(spaced)
            if sum(map(len, banned)) > MAX_BAD_WORD_TOKENS:
                raise ValidationError(
                    f"bad_words are over the limit of {MAX_BAD_WORD_TOKENS} tokens in all. "
                    "Send fewer, or shorter ones.",
                    parameter="bad_words",
                )
        checked = (tuple(self._prompts.check_ids("bad_words", ids)) for ids in banned if ids)
        return tuple(dict.fromkeys(checked))


def check_fan_out(n: int, num_prompt_tokens: int) -> None:
    if n > 1 and n * num_prompt_tokens > MAX_FANNED_OUT_TOKENS:
        raise ValidationError(
            f"n ({n}) times the {num_prompt_tokens} prompt tokens is over the limit of "
            f"{MAX_FANNED_OUT_TOKENS}. Ask for fewer samples in each request.",
            parameter="n",
        )


def check_priority(given: Any, args: EngineArgs) -> int:
    priority = checks.integer("priority", given, -(2**63))
    if priority and args.scheduling_policy != "priority":
        raise ValidationError(
            "priority needs an engine started with scheduling_policy='priority'. "
            "Leave it at 0, or set that option.",
            parameter="priority",
        )
    return priority


def _check_a_token_remains(spec: SamplingSpec) -> None:
    if not spec.allowed_token_ids:
        return
    banned = {word[0] for word in spec.bad_words if len(word) == 1}
    if spec.min_tokens:
        banned.update(spec.eos_token_ids, spec.stop_token_ids)
    if banned.issuperset(spec.allowed_token_ids):
        raise ValidationError(
            "Every id in allowed_token_ids is banned by bad_words, or is a stop token that "
            "min_tokens holds back. Allow another id.",
            parameter="allowed_token_ids",
        )


def _extra_args(given: dict[str, Any] | None) -> dict[str, Any] | None:
    """A copy, made the way that it would cross to another process."""
    if not given:
        return None
    try:
        packed = msgspec.msgpack.encode(given)
        if len(packed) <= MAX_EXTRA_ARGS_BYTES:
            copied = msgspec.msgpack.decode(packed, type=dict[str, Any])
            if _is_shallow(copied, MAX_EXTRA_ARGS_DEPTH):
                return copied
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        pass
    expected = (
        f"plain data with string keys, within {MAX_EXTRA_ARGS_BYTES} bytes "
        f"and {MAX_EXTRA_ARGS_DEPTH} levels"
    )
    raise checks.wrong("extra_args", expected, given)


def _is_shallow(value: Any, levels: int) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if not isinstance(value, list | tuple):
        return True
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in value)
