"""Recognizing a format by the words of a template that writes no sample of it.

Such a template describes calls in its system prompt, or only strips reasoning from a history.
"""

import re

from paceline.text.reply.markup.catalog import FORMATS
from paceline.text.reply.markup.layout import TAG
from paceline.text.reply.reasoning import STYLES, ReasoningStyle

# The first format whose patterns are all in the text is chosen. Other formats than Hermes use
# its tags, so the keys of its object are looked for too.
_SIGNS = {
    "mistral": (r"\[TOOL_CALLS\]",),
    "qwen3_coder": ("<tool_call>", "<function=", "<parameter="),
    "hermes": (
        "<tool_call>",
        "</tool_call>",
        r"""["']name\\?["']:""",
        r"""["']arguments\\?["']:""",
    ),
    "granite": (r"<\|tool_call\|>|<\|start_of_role\|>(available_)?tools", r"<\|start_of_role\|>"),
    "lfm2": (r"<\|tool_(list|call)_start\|>",),
    "pythonic": (r"\[func_name1\(|(?i:python list)", "tool_calls"),
    "llama3_json": (r"<\|start_header_id\|>", r'"parameters\\?":', "tool_calls"),
}
_LEAST_TAGS = 4  # fewer do not tell one format from another


def tool_parser_for(template: str, added_tokens: tuple[str, ...]) -> str | None:
    if "tools" in template and "<|tool_call_start|>" in added_tokens:
        return "lfm2"
    for name, signs in _SIGNS.items():
        if all(re.search(sign, template) for sign in signs):
            return name
    tags = {name: {*TAG.findall(" ".join(markup.markers))} for name, markup in FORMATS.items()}
    shown = [name for name in tags if all(tag in template for tag in tags[name])]
    best = max(shown, key=lambda name: len(tags[name]), default=None)
    return best if best and len(tags[best]) >= _LEAST_TAGS else None


def style_for(template: str) -> ReasoningStyle | None:
    for style in STYLES.values():
        start, end, *_ = style.markers or ("", "")
        if (TAG.search(start) and start in template) or (
            "think" in end.lower() and end in template
        ):
            return style
    return None
