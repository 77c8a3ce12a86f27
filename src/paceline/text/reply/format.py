"""How a model writes reasoning and calls, named by option or learned from its templates."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from paceline import checks
from paceline.exceptions import ConfigError
from paceline.text.reply import reasoning as styles
from paceline.text.reply.markup import catalog
from paceline.text.reply.markup.layout import Markup
from paceline.text.reply.probing.checkpoint import Shown, probe, template_renderer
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

logger = logging.getLogger(__name__)

NO_PARSER = "none"  # as a parser's name, keeps the template from choosing one
MAX_PROBE_SECONDS = 1  # of processor time, for all of a template's samples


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
        chat_template_kwargs: Mapping[str, Any] | None = None,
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
            return cls._of(Shown(), *options, "")
        source = tokenizer.chat_markup(chat_template)
        added = tuple(tokenizer.get_added_vocab())
        render = template_renderer(tokenizer, source, chat_template_kwargs)
        with time_limit(MAX_PROBE_SECONDS):
            try:
                own = None if chat_template else tokenizer.response_template
                shown = probe(render, source, own, added)
            except Exception as error:  # the samples are a stranger's text, of any shape
                logger.warning("The chat template's format could not be derived: %r", error)
                shown = Shown()
            chosen = cls._of(shown, *options, source + "".join(added))
            in_replies = set(chosen.markup.markers if chosen.markup else ())
            in_replies.update((chosen.reasoning or ())[:2])
            chosen = replace(
                chosen,
                special_tokens=frozenset(tokenizer.all_special_tokens),
                turn_marks=tuple(t for t in added if t.strip() and t not in in_replies),
            )
            return replace(chosen, thinking=find_thinking(render, source, chosen.reasoning_state))

    @classmethod
    def _of(
        cls,
        shown: Shown,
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
    is_same = shown and catalog.FORMATS.get(shown[0], ()) is catalog.FORMATS.get(name)
    if shown and (is_same or name in catalog.BY_CHECKPOINT):
        return name, shown[1]
    markup = catalog.named(name, words)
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
