"""How a model writes reasoning and calls, chosen by option or from its chat template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline import checks
from paceline.exceptions import ConfigError
from paceline.text.reply.markup import TOOL_PARSERS, tool_parser_for
from paceline.text.reply.markup.base import Markup
from paceline.text.reply.markup.mistral import ARGS, Mistral, MistralArray
from paceline.text.reply.reasoning import (
    REASONING_PARSERS,
    ReasoningMarkers,
    ReasoningState,
    state_after,
)
from paceline.text.tokenizer import Tokenizer

NO_PARSER = "none"  # as a parser's name, keeps the template from choosing one


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: ReasoningMarkers | None = None
    tool_parser: str | None = None
    markup: Markup | None = None
    special_tokens: frozenset[str] = frozenset()  # those that detokenizing drops by default
    turn_marks: tuple[str, ...] = ()  # tokens that a template may put between turns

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
        template = tokenizer.chat_markup(chat_template) if tokenizer else ""
        added = tuple(tokenizer.get_added_vocab()) if tokenizer else ()
        reasoning = _markers(reasoning_parser, reasoning_config, template)
        name = tool_call_parser or tool_parser_for(template) or NO_PARSER
        with checks.of_options():
            checks.choice("tool_call_parser", name, (*TOOL_PARSERS, NO_PARSER))
        markup = TOOL_PARSERS.get(name)
        if isinstance(markup, Mistral) and ARGS not in template and ARGS not in added:
            markup = MistralArray()
        in_replies = {*(reasoning or ()), *(markup.markers if markup else ())}
        return cls(
            reasoning,
            name if markup else None,
            markup,
            frozenset(tokenizer.all_special_tokens if tokenizer else ()),
            tuple(token for token in added if token.strip() and token not in in_replies),
        )

    def reasoning_state(self, prompt: str) -> ReasoningState:
        if self.reasoning is None:
            return ReasoningState.CLOSED
        return state_after(prompt, self.reasoning, self.turn_marks)


def _markers(
    name: str | None, config: Mapping[str, Any] | None, template: str
) -> ReasoningMarkers | None:
    if name:
        with checks.of_options():
            checks.choice("reasoning_parser", name, (*REASONING_PARSERS, NO_PARSER))
        known = REASONING_PARSERS.get(name)
    else:
        known = next((p for p in REASONING_PARSERS.values() if any(m in template for m in p)), None)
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
