"""What one request's reply may hold: the constraint that keeps it so, and its parser."""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from paceline.exceptions import ValidationError
from paceline.text.reply.format import ReplyFormat
from paceline.text.reply.markup import plain
from paceline.text.reply.markup.constraint import ANY_ARGUMENTS, CallGrammar, ToolRefused
from paceline.text.reply.markup.layout import Markup
from paceline.text.reply.markup.reading import MarkupSyntax
from paceline.text.reply.parser import ReplyParser
from paceline.text.reply.reasoning import ReasoningMarkers, markers_after
from paceline.text.reply.schemas import Schema, Unenforceable
from paceline.text.reply.tags import Format
from paceline.text.reply.tools import read_tool_use

_FORCED_SPACE = r"[ \t]{1,2}|(\r?\n){1,2}[ \t]{0,64}"  # a space, or a new line with its indent


class ReplyPlan:
    """`tools` and `tool_choice` are as in chat completions, and are checked here.

    Without `structural_tags`, for a backend that has none, forced calls are plain JSON.
    """

    def __init__(
        self,
        reply_format: ReplyFormat,
        tools: Any = None,
        tool_choice: Any = None,
        parallel: bool = True,
        structural_tags: bool = True,
    ) -> None:
        self._format = reply_format
        self._reasoning_state = lru_cache(1)(reply_format.reasoning_state)  # samples share it
        self.use = use = read_tool_use(tools, tool_choice, parallel)
        markup = reply_format.markup
        if use.mode == "auto" and markup is None:
            raise ValidationError(
                "tool_choice 'auto' needs the model's tool-call format, and its chat template "
                "shows none. Set tool_choice to 'required', 'none' or one function, or name the "
                "format with --tool-call-parser.",
                parameter="tool_choice",
            )
        self._constrained = markup if structural_tags else None
        self._written = None if use.is_forced and not structural_tags else markup
        self._syntax = MarkupSyntax(self._written) if self._written else plain.syntax(use)

    @property
    def is_verbatim(self) -> bool:
        """Whether all text is content, so that no parser is needed."""
        return not (self._format.reasoning or self._format.framing.markers or self.use.tools)

    @property
    def keeps_special_tokens(self) -> bool:
        """Whether the parser needs `skip_special_tokens` off to see its markers."""
        return bool(self._special_tokens())

    def reasoning(self, prompt: str, for_calls: bool = True) -> ReasoningMarkers | None:
        """For the engine. `for_calls` says whether the reply's constraint is this plan's own."""
        if self._format.reasoning is None:
            return None
        start, end, *_ = markers_after(prompt, self._format.reasoning)
        if for_calls and self.use.tools and self._constrained is not None:
            lead = ""  # the constraint has room for it
        else:
            lead = self._format.framing.turn + "".join(self._format.framing.starts[:1])
        # No constraint holds inside reasoning, so only a call that needs none is read there.
        is_free = self.use.mode == "auto" and not any(t.strict for t in self.use.tools.values())
        return ReasoningMarkers(start, end, lead, is_free)

    def parser(self, prompt: str) -> ReplyParser:
        """`prompt` is the rendered text, special tokens included. Its last turn is enough."""
        markers, state = self.reasoning(prompt), self._reasoning_state(prompt)
        new_id = (self._format.markup or plain.ARRAY).new_id
        return ReplyParser(markers, state, self._format.framing, self._syntax, self.use, new_id)

    def constraint(
        self, only_strict: bool = False, answer: Schema | None = None
    ) -> dict[str, Any] | None:
        """The fields of a `StructuredOutputsParams`, or None if the reply is free.

        With `only_strict`, a tool not marked strict is held less: in a forced call to the rules
        that can be enforced, and otherwise to any object. With `answer`, a reply that is free to
        call is either calls or JSON of that schema.
        """
        if not self.use.tools:
            return None
        try:
            if self._constrained is None:
                return self._without_tags(answer)
            reply = self._reply(self._constrained, only_strict, answer)
        except ToolRefused as error:
            name, cause = error.args
            raise _refusal(f"the tool {name!r}", cause) from None
        except Unenforceable as error:
            raise _refusal("the schemas", error) from None
        tag = {"type": "structural_tag", "format": reply, "special_tokens": self._special_tokens()}
        fields = {"structural_tag": json.dumps(tag, separators=(",", ":"))}
        # A model that is made to call may pad for ever.
        return fields | {"whitespace_pattern": _FORCED_SPACE} if self.use.is_forced else fields

    def _special_tokens(self) -> list[str]:
        needed = [*(self._format.reasoning or ())[:2], *self._format.framing.markers]
        needed += self._written.markers if self._written and self.use.tools else ()
        text = "\n".join(needed)
        return sorted(token for token in self._format.special_tokens if token in text)

    def _reply(self, markup: Markup, only_strict: bool, answer: Schema | None) -> Format:
        is_forced = self.use.is_forced
        drops_schemas = only_strict and not is_forced
        tools = [
            replace(tool, schema=ANY_ARGUMENTS) if drops_schemas and not tool.strict else tool
            for tool in self.use.tools.values()
        ]
        framing = self._format.framing
        grammar = CallGrammar(markup, self.use, tools, framing.turn, is_forced and not only_strict)
        if is_forced:
            return grammar.forced()
        if answer is not None:
            return grammar.calls_or(answer, "".join(framing.starts[:1]).lstrip())
        return grammar.free()

    def _without_tags(self, answer: Schema | None) -> dict[str, Schema] | None:
        if self.use.is_forced:
            return {"json": plain.schema(self.use)}
        if answer is not None or any(tool.strict for tool in self.use.tools.values()):
            raise ValidationError(
                "tool_choice 'auto' with a strict tool or a response format needs structural "
                "tags, which this structured-output backend lacks. Use the backend auto.",
                parameter="tools",
            )
        return None


def _refusal(subject: str, error: Unenforceable) -> ValidationError:
    return ValidationError(
        f"Calls in this model's format cannot be held to {error} in {subject}. Simplify the "
        "schema, or leave out strict.",
        parameter="tools",
    )
