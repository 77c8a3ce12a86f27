"""How a model writes reasoning and calls, named by option or learned from its templates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from paceline import checks
from paceline.exceptions import ConfigError, ValidationError
from paceline.text.reply import reasoning as styles
from paceline.text.reply.markup import catalog
from paceline.text.reply.markup.layout import Markup
from paceline.text.reply.probing import signs
from paceline.text.reply.probing.authors import Render, TemplateAuthor
from paceline.text.reply.probing.layouts import Samples
from paceline.text.reply.probing.markups import find_markup, fits_loosely
from paceline.text.reply.probing.response_template import ResponseTemplateAuthor
from paceline.text.reply.probing.styles import find_style
from paceline.text.reply.probing.thinking import Thinking, find_thinking
from paceline.text.reply.reasoning import (
    Framing,
    ReasoningMarkers,
    ReasoningState,
    ReasoningStyle,
    markers_after,
    state_after,
)
from paceline.text.template import time_limit
from paceline.text.tokenizer import Tokenizer

NO_PARSER = "none"  # as a parser's name, keeps the template from choosing one
MAX_PROBE_SECONDS = 1  # of processor time, for all of a template's samples
_MAX_PROBE_CHARS = 2**18
_MAX_DEFAULTS = 8
_UNDEFINED = re.compile(r"'(\w+)' is undefined$")


class _Shown(NamedTuple):
    """What a checkpoint shows of its replies."""

    style: ReasoningStyle = ReasoningStyle(None)
    calls: tuple[str, Markup] | None = None


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningMarkers | None = None
    tool_parser: str | None = None
    markup: Markup | None = None
    special_tokens: frozenset[str] = frozenset()  # those that detokenizing drops by default
    turn_marks: tuple[str, ...] = ()  # tokens that a template may put between turns
    framing: Framing = field(default_factory=Framing)
    thinking: Thinking = field(default_factory=Thinking)

    @classmethod
    def choose(
        cls,
        tokenizer: Tokenizer | None,
        chat_template: str | None = None,
        reasoning_parser: str | None = None,
        reasoning_config: Mapping[str, Any] | None = None,
        tool_call_parser: str | None = None,
    ) -> "ReplyFormat":
        """`chat_template` is a request's own. The tokenizer has the model's, or the option's."""
        with checks.of_options():
            for option, name, names in (
                ("reasoning_parser", reasoning_parser, styles.REASONING_PARSERS),
                ("tool_call_parser", tool_call_parser, catalog.TOOL_PARSERS),
            ):
                checks.choice(option, name or NO_PARSER, (*names, NO_PARSER))
        options = reasoning_parser, reasoning_config, tool_call_parser
        if tokenizer is None:
            return cls._of(_Shown(), *options, "")
        source = tokenizer.chat_markup(chat_template)
        added = tuple(tokenizer.get_added_vocab())
        render = template_renderer(tokenizer, source)
        with time_limit(MAX_PROBE_SECONDS):
            own = None if chat_template else tokenizer.response_template
            chosen = cls._of(_probe(render, source, own, added), *options, source + "".join(added))
            in_replies = {
                *(chosen.reasoning or ()),
                *(chosen.markup.markers if chosen.markup else ()),
            }
            chosen = replace(
                chosen,
                special_tokens=frozenset(tokenizer.all_special_tokens),
                turn_marks=tuple(t for t in added if t.strip() and t not in in_replies),
            )
            thinking = find_thinking(render, source, chosen.reasoning_state)
        return replace(chosen, thinking=thinking)

    @classmethod
    def _of(
        cls,
        shown: _Shown,
        reasoning_parser: str | None,
        reasoning_config: Mapping[str, Any] | None,
        tool_call_parser: str | None,
        words: str,
    ) -> "ReplyFormat":
        markers, framing = _style(reasoning_parser, shown.style)
        name, markup = _calls(tool_call_parser, shown.calls, words) or (None, None)
        return cls(_configured(markers, reasoning_config), name, markup, framing=framing)

    def reasoning_state(self, prompt: str) -> ReasoningState:
        if self.reasoning is None:
            return ReasoningState.CLOSED
        return state_after(prompt, markers_after(prompt, self.reasoning), self.turn_marks)


def template_renderer(tokenizer: Tokenizer, source: str) -> Render:
    """A variable that only the model's own client would give is taken to be empty."""
    is_jinja = bool(source)
    defaults: dict[str, Any] = {"tools": None, "documents": None}

    def render(messages: list[Any], opens_reply: bool, variables: dict[str, Any]) -> str | None:
        nonlocal is_jinja
        given = defaults | variables
        try:
            text = is_jinja and tokenizer.render(source, messages, opens_reply, False, given)
        except ValidationError as error:
            is_jinja = error.parameter != "chat_template"  # or it would be compiled each time
            missing = _UNDEFINED.search(str(error))
            if not missing or missing[1] in defaults or len(defaults) > _MAX_DEFAULTS:
                return None
            defaults[missing[1]] = ""
            return render(messages, opens_reply, variables)
        return text if text and len(text) <= _MAX_PROBE_CHARS else None

    return render


def _probe(render: Render, source: str, response_template: Any, added: tuple[str, ...]) -> _Shown:
    """The chat template's samples come first, since only they have the model's whitespace."""
    author = TemplateAuthor(render, source)
    described = ResponseTemplateAuthor(response_template)
    style = find_style(author, None)
    if style.markers is None:
        other = find_style(described, None)
        style = find_style(author, other if other.markers else signs.style_for(source))
        style = style if style.framing.markers else style._replace(framing=other.framing)
    samples = Samples(author, style)
    judge = samples if author.writes_calls else None
    calls = find_markup(samples) or find_markup(Samples(described, style), judge)
    if not calls and not author.refuses_tools:
        name = signs.tool_parser_for(source, added)
        if author.writes_calls:
            calls = fits_loosely(samples, [name] if name else [])
        else:
            calls = _calls(name, None, source + "".join(added))
    return _Shown(style, calls)


def _style(name: str | None, shown: ReasoningStyle) -> ReasoningStyle:
    if not name or (name in styles.BY_CHECKPOINT and shown.markers):
        return shown
    markers, framing = styles.STYLES.get(name, ReasoningStyle(None))
    if markers == shown.markers and not framing.markers:
        return shown
    return ReasoningStyle(markers, framing)


def _calls(
    name: str | None, shown: tuple[str, Markup] | None, words: str
) -> tuple[str, Markup] | None:
    """`words` are those of the template and the vocabulary."""
    if not name:
        return shown
    markup = catalog.FORMATS.get(name)
    if shown and (name in catalog.BY_CHECKPOINT or catalog.FORMATS.get(shown[0], ()) is markup):
        return name, shown[1]
    if name == "mistral" and "[ARGS]" not in words:
        markup = catalog.MISTRAL_ARRAY
    if markup is None and name != NO_PARSER:
        raise ConfigError(
            f"tool_call_parser {name!r} takes the format from the checkpoint's response_template "
            "or chat template, and neither shows one. Name the format itself."
        )
    return (name, markup) if markup else None


def _configured(
    known: ReasoningMarkers | None, config: Mapping[str, Any] | None
) -> ReasoningMarkers | None:
    start, end = ((config or {}).get(f"reasoning_{side}_str") for side in ("start", "end"))
    if not start and not end:
        return known
    if known is not None:
        start, end = start or known.start, end or known.end
        # A longer end, such as "Time to answer.</think>", is what a spent budget forces. The
        # model by itself still writes only the marker.
        end = known.end if known.end in end else end
    if not start or not end:
        raise ConfigError(
            "reasoning_config needs both reasoning_start_str and reasoning_end_str. "
            "Give the other, or name a reasoning_parser."
        )
    return ReasoningMarkers(start, end)
