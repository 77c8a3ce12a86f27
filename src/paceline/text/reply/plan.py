"""What one request's reply may hold: the constraint that keeps it so, and its parser."""

import json
from functools import lru_cache
from typing import Any

from paceline.exceptions import ValidationError
from paceline.text.reply import tags
from paceline.text.reply.format import ReplyFormat
from paceline.text.reply.markup import TOOL_PARSERS, plain
from paceline.text.reply.markup.base import Arguments, Markup
from paceline.text.reply.parser import ReplyParser
from paceline.text.reply.schemas import Copier, Schema, Unenforceable
from paceline.text.reply.tags import Format
from paceline.text.reply.tools import read_tool_use

_ANY_ARGUMENTS = {"type": "object"}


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
                "shows none that paceline knows. Set tool_choice to 'required', 'none' or one "
                f"function, or start with --tool-call-parser ({', '.join(TOOL_PARSERS)}).",
                parameter="tool_choice",
            )
        self._constrained = markup if structural_tags else None
        is_plain = use.is_forced and not structural_tags
        self._syntax = plain.PlainJson(use, markup) if markup is None or is_plain else markup

    @property
    def is_verbatim(self) -> bool:
        """Whether all text is content, so that no parser is needed."""
        return self._format.reasoning is None and not self.use.tools

    @property
    def keeps_special_tokens(self) -> bool:
        """Whether the parser needs `skip_special_tokens` off to see its markers."""
        markers = self._syntax.markers if isinstance(self._syntax, Markup) else ()
        needed = (*(self._format.reasoning or ()), *(markers if self.use.tools else ()))
        return any(token in marker for token in self._format.special_tokens for marker in needed)

    def parser(self, prompt: str) -> ReplyParser:
        """`prompt` is the rendered text, special tokens included. Its last turn is enough."""
        state = self._reasoning_state(prompt)
        return ReplyParser(self._format.reasoning, state, self._syntax, self.use)

    def constraint(
        self, only_strict: bool = False, answer: Schema | None = None
    ) -> dict[str, Any] | None:
        """The fields of a `StructuredOutputsParams`, or None if the reply is free.

        With `only_strict`, a tool not marked strict takes any object as its arguments. With
        `answer`, a reply that is free to call is either calls or JSON of that schema.
        """
        if not self.use.tools:
            return None
        try:
            if self._constrained is None:
                return self._without_tags(answer)
            reply = self._reply(self._constrained, only_strict, answer)
        except Unenforceable as error:
            raise _refusal("the schemas", error) from None
        return {"structural_tag": json.dumps({"type": "structural_tag", "format": reply})}

    def _reply(self, markup: Markup, only_strict: bool, answer: Schema | None) -> Format:
        arguments, parallel = self._arguments(markup, only_strict), self.use.parallel
        if self.use.is_forced:
            reply = markup.forced(arguments, parallel)
        elif answer is not None:
            reply = markup.calls_or_answer(arguments, parallel, answer)
        else:
            return markup.free(arguments, parallel)
        if self._format.reasoning is None:
            return reply
        return tags.sequence(tags.regex(r"\n{0,2}"), reply)  # a blank line follows reasoning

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

    def _arguments(self, markup: Markup, only_strict: bool) -> Arguments:
        copier = Copier()
        arguments = {}
        for name, tool in self.use.tools.items():
            schema = _ANY_ARGUMENTS if only_strict and not tool.strict else tool.schema
            try:
                arguments[name] = markup.arguments(schema, copier)
            except Unenforceable as error:
                if tool.strict or self.use.is_forced:
                    raise _refusal(f"the tool {name!r}", error) from None
                arguments[name] = markup.arguments(_ANY_ARGUMENTS, Copier())
        return arguments


def _refusal(subject: str, error: Unenforceable) -> ValidationError:
    return ValidationError(
        f"Calls in this model's format cannot be held to {error} in {subject}. Simplify the "
        "schema, or use tool_choice 'auto' without strict.",
        parameter="tools",
    )
