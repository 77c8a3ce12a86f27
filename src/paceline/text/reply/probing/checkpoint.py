"""What a checkpoint's templates show of its replies, from the surest source to the least."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.exceptions import ValidationError
from paceline.text.reply.markup import catalog
from paceline.text.reply.markup.layout import Markup
from paceline.text.reply.probing import signs
from paceline.text.reply.probing.authors import Render, TemplateAuthor
from paceline.text.reply.probing.layouts import Samples
from paceline.text.reply.probing.markups import find_markup, fits_loosely
from paceline.text.reply.probing.response_template import ResponseTemplateAuthor
from paceline.text.reply.probing.styles import find_style
from paceline.text.reply.reasoning import ReasoningStyle
from paceline.text.tokenizer import Tokenizer

_MAX_SAMPLE_CHARS = 2**18
_MAX_UNDEFINED = 6
_UNDEFINED = re.compile(r"'(\w+)' is undefined$")


class Shown(NamedTuple):
    style: ReasoningStyle = ReasoningStyle(None)
    calls: tuple[str, Markup] | None = None  # with the format's name


def template_renderer(
    tokenizer: Tokenizer, source: str, defaults: Mapping[str, Any] | None = None
) -> Render:
    """A variable that only the model's own client would give is taken to be empty."""
    is_jinja = bool(source)
    undefined: dict[str, str] = {}

    def render(messages: list[Any], opens_reply: bool, variables: dict[str, Any]) -> str | None:
        nonlocal is_jinja
        given = {"tools": None, "documents": None, **undefined, **(defaults or {}), **variables}
        try:
            text = is_jinja and tokenizer.render(source, messages, opens_reply, False, given)
        except ValidationError as error:
            is_jinja = error.parameter != "chat_template"  # or it would be compiled each time
            missing = _UNDEFINED.search(str(error))
            if not missing or missing[1] in given or len(undefined) == _MAX_UNDEFINED:
                return None
            undefined[missing[1]] = ""
            return render(messages, opens_reply, variables)
        return text if text and len(text) <= _MAX_SAMPLE_CHARS else None

    return render


def probe(render: Render, source: str, response_template: Any, added: tuple[str, ...]) -> Shown:
    """The chat template's samples come first, since only they have the model's whitespace."""
    author = TemplateAuthor(render, source)
    described = ResponseTemplateAuthor(response_template)
    style = find_style(author, None)
    if style.markers is None:
        other = find_style(described, None)
        style = find_style(author, other if other.markers else signs.style_for(source))
        style = style if style.framing.markers else style._replace(framing=other.framing)
    samples = Samples(author, style)
    from_chat_template = samples if author.writes_calls else None
    calls = find_markup(samples) or find_markup(Samples(described, style), from_chat_template)
    if calls or author.refuses_tools:
        return Shown(style, calls)
    name = signs.tool_parser_for(source, added)
    if author.writes_calls:
        return Shown(style, fits_loosely(samples, [name] if name else []))
    markup = catalog.named(name, source + "".join(added)) if name else None
    return Shown(style, (name, markup) if name and markup else None)
