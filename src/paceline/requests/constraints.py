"""Admission's part in structured output: from a caller's params and prompt to plain specs.

A grammar's content is judged where it is compiled, in the engine's grammar processes.
"""

import json
from bisect import bisect_right
from itertools import accumulate
from typing import Any, Literal

from paceline import checks
from paceline.config import EngineArgs
from paceline.exceptions import ValidationError
from paceline.messages import GrammarSpec, ReasoningSpec, grammar_form
from paceline.requests.prompts import PromptReader
from paceline.sampling_params import SamplingParams
from paceline.structured_params import FIELD, StructuredOutputsParams
from paceline.text.reply.format import ReplyFormat
from paceline.text.reply.reasoning import ReasoningMarkers, ReasoningState, state_after
from paceline.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARS = 2**22  # a call to any of 1,024 tools needs a few thousand for each
MAX_FANNED_OUT_CHARS = 2**26  # a grammar's length times a request's sequences, which each match it
MAX_JSON_DEPTH = 64
MAX_MARKER_CHARS = 1024


class ConstraintReader:
    def __init__(self, args: EngineArgs, prompts: PromptReader, has_eos: bool) -> None:
        self._config = args.structured_outputs
        self._prompts = prompts
        self._markers = configured_markers(args)
        self._configured_end: str = (args.reasoning_config or {}).get("reasoning_end_str", "")
        self._has_eos = has_eos

    def grammar(self, params: SamplingParams, num_prompts: int = 1) -> GrammarSpec | None:
        given, config = params.structured_outputs, self._config
        if given is None:
            return None
        self._prompts.tokenizer_for(FIELD)
        if not self._has_eos:
            raise refusal(
                "The model has no end-of-sequence token, so a grammar could never end. "
                "Name one as eos_token_id in override_generation_config."
            )
        form, source = _form_and_source(given)
        _check_size(len(source), num_prompts * params.n)
        is_compact = given.disable_any_whitespace or config.disable_any_whitespace
        closed = given.disable_additional_properties
        return GrammarSpec(
            form,
            checks.unicode_text(FIELD, source),
            whitespace="" if is_compact else given.whitespace_pattern,
            closed_objects=config.disable_additional_properties if closed is None else closed,
            any_spelling=bool(params.allowed_token_ids or params.bad_words),
            may_fall_back=not (given.disable_fallback or config.disable_fallback),
        )

    def reasoning(
        self, params: SamplingParams, prompt_ids: list[int], markers: ReasoningMarkers | None
    ) -> ReasoningSpec | None:
        """None if reasoning makes no difference to which tokens are allowed."""
        budget = None if params.thinking_token_budget == -1 else params.thinking_token_budget
        defers = params.structured_outputs is not None and not self._config.enable_in_reasoning
        markers = markers or self._markers
        if budget is not None and markers is None:
            raise ValidationError(
                "thinking_token_budget needs to know how the model marks its reasoning. Start "
                "the engine with reasoning_parser or reasoning_config, or leave the budget out.",
                parameter="thinking_token_budget",
            )
        if markers is None or (budget is None and not defers):
            return None
        start, end, lead = (
            checks.short_text("reasoning", text, MAX_MARKER_CHARS, "Each reasoning marker")
            for text in (markers.start, markers.end, markers.lead or " ")
        )
        # A configured end such as "Time to answer.</think>" is forced with its lead-in.
        lead_in, found, _ = self._configured_end.partition(end)
        forced_end = lead_in + end if found else end
        tokenizer = self._prompts.tokenizer_for("thinking_token_budget")
        phase, num_tokens = _reasoning_in(prompt_ids, tokenizer, ReasoningMarkers(start, end))
        spec = start, end, forced_end, phase, num_tokens, budget, not defers
        return ReasoningSpec(*spec, lead if markers.lead and defers else "", markers.may_hold_calls)


def configured_markers(args: EngineArgs) -> ReasoningMarkers | None:
    """Those that the options name. A chat template chooses none here."""
    return ReplyFormat.choose(None, None, args.reasoning_parser, args.reasoning_config).reasoning


def refusal(reason: str) -> ValidationError:
    return ValidationError(f"{FIELD} was refused. {reason}", parameter=FIELD)


def _form_and_source(given: StructuredOutputsParams) -> tuple[Any, str]:
    form = given.form
    value = getattr(given, form)
    if form == "json_object":
        return "json", '{"type":"object"}'
    if form == "regex":
        return form, value
    if form == "grammar":
        source = value.removeprefix("\ufeff").replace("\r\n", "\n")
        return grammar_form(source), source
    return form, _json_text(form, value)


def _json_text(name: str, value: Any) -> str:
    """One spelling for the cache. The order of keys is kept: it is the output's order."""
    try:
        if hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        elif isinstance(value, str):
            _check_size(len(value), 1)
            value = json.loads(value.removeprefix("\ufeff"))
        _check_shape(name, value)
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValidationError:
        raise
    except Exception as error:  # Pydantic has errors of its own
        raise refusal(f"Its {name} is not valid JSON: {str(error)[:300]}.") from None


def _check_shape(name: str, value: Any) -> None:
    level, count = [value], 0
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        count += sum(map(len, containers))
        _check_size(2 * count, 1)  # each item is at least a character and a comma
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    raise refusal(f"Its {name} is nested more than {MAX_JSON_DEPTH} levels deep. Use $ref.")


def _check_size(num_chars: int, num_sequences: int) -> None:
    if num_chars > MAX_GRAMMAR_CHARS:
        raise refusal(f"It is over the limit of {MAX_GRAMMAR_CHARS} characters. Shorten it.")
    if num_sequences * num_chars > MAX_FANNED_OUT_CHARS:
        raise refusal(
            f"Its {num_chars} characters times {num_sequences} sequences (prompts times n) are "
            f"over the limit of {MAX_FANNED_OUT_CHARS}. Ask for fewer in each request."
        )


def _reasoning_in(
    prompt_ids: list[int], tokenizer: Tokenizer, markers: ReasoningMarkers
) -> tuple[Literal["before", "inside", "after"], int]:
    """Where the prompt leaves reasoning, by the parsers' rule, and how many tokens of it it has."""
    pieces = list(map(tokenizer.pieces.all.__getitem__, prompt_ids))
    text = b"".join(pieces)
    turn_marks = (t for t in tokenizer.get_added_vocab() if t.strip() and t not in markers[:2])
    state = state_after(text.decode(errors="replace"), markers, turn_marks)
    if state in (ReasoningState.MAY_OPEN, ReasoningState.CLOSED):
        return "before" if state is ReasoningState.MAY_OPEN else "after", 0
    num_bytes = len(text.rpartition(markers.start.encode())[2])
    return "inside", bisect_right(list(accumulate(map(len, reversed(pieces)))), num_bytes)
