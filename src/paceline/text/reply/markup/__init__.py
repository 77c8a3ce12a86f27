"""The tool-call formats by name, and how each shows in a chat template."""

import re

from paceline.text.reply.markup.base import Markup
from paceline.text.reply.markup.granite import Granite
from paceline.text.reply.markup.hermes import Hermes
from paceline.text.reply.markup.llama3_json import Llama3Json
from paceline.text.reply.markup.mistral import Mistral
from paceline.text.reply.markup.pythonic import Pythonic
from paceline.text.reply.markup.qwen3_coder import Qwen3Coder

TOOL_PARSERS: dict[str, Markup] = {
    "granite": Granite(),
    "hermes": Hermes(),
    "llama3_json": Llama3Json(),
    "mistral": Mistral(),
    "pythonic": Pythonic(),
    "qwen3_coder": Qwen3Coder(),
    "qwen3_xml": Qwen3Coder(),
}

# The first format whose patterns are all in a template is chosen. Other formats than Hermes use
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
    "pythonic": (r"\[func_name1\(|(?i:python list)", "tool_calls"),
    "llama3_json": (r"<\|start_header_id\|>", r'"parameters\\?":', "tool_calls"),
}


def tool_parser_for(template: str) -> str | None:
    for name, signs in _SIGNS.items():
        if all(re.search(sign, template) for sign in signs):
            return name
    return None
