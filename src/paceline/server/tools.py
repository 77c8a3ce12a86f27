"""The kinds of tool that a request may list, as the functions that templates and parsers know.

A custom tool takes free text, and is a function of one string. A vendor tool is one that only
OpenAI or Anthropic defines, such as a web search. It is accepted, but never shown to the model.
"""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import msgspec
from msgspec import Meta, Struct

from paceline.server import lark_regex, limits
from paceline.server.errors import ApiError, SchemaError
from paceline.server.fields import given
from paceline.server.notes import note_once
from paceline.text.conversation import CUSTOM_INPUT
from paceline.text.reply.tools import MAX_NAME_CHARS

T = TypeVar("T")
Tool = dict[str, Any]  # in the form of OpenAI's chat completions

# Functions reach the template as they were sent, and `ReplyPlan` checks them. These describe them.
_NAME = {"pattern": r"^[A-Za-z0-9_.:/@-]+$", "maxLength": MAX_NAME_CHARS}
TOOL_FIELDS = {
    "name": {"type": "string", **_NAME},
    "description": {"type": ["string", "null"]},
    "parameters": {"type": ["object", "null"]},
    "strict": {"type": ["boolean", "null"]},
}
_NAMED = {"type": "object", "required": ["name"], "properties": TOOL_FIELDS}
_TOOL = {"properties": {"type": {"type": "string"}, "function": _NAMED, "custom": _NAMED}}
ToolName = Annotated[str, Meta(extra_json_schema=_NAME)]
ChatTool = Annotated[dict[str, Any], Meta(extra_json_schema=_TOOL)]

PROGRAMMATIC = "programmatic"  # in the log, the type of a tool that only hosted code may call
_DEFINING_KEYS = ("function", "custom", "parameters", "input_schema")


class Grammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class _Format(Struct):
    type: Literal["text", "grammar"]
    grammar: Grammar | None = None


class _Custom(Struct):
    name: str
    description: str | None = None
    format: _Format | None = None

    def grammar(self) -> Grammar | None:
        if self.format is None or self.format.type == "text":
            return None
        if self.format.grammar is None:
            raise ApiError(400, f"The format of the tool {self.name!r} needs a grammar.", "tools")
        return self.format.grammar

    def as_function(self, description: str, rules: dict[str, str], **flags: bool) -> Tool:
        text = {"type": "string", "description": "The tool's whole input, as plain text.", **rules}
        schema = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        return function_tool(self.name, description, schema, **flags)


def function_tool(name: str, description: str | None, schema: Any, **flags: bool | None) -> Tool:
    function = {"name": name, "description": description or "", "parameters": schema or {}}
    return {"type": "function", "function": function | given(**flags)}


def named_choice(name: str | None) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def tool_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    """`arguments` is an object, or JSON text."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_as(shape: type[T], value: object, field: str) -> T:
    """A part of a request whose shape only its `type` tells."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        raise SchemaError(f"A part of `{field}` is malformed: {error}", field) from None


def is_vendor_tool(tool: Mapping[str, Any]) -> bool:
    """Any unknown type counts, unless it has a schema: that is a function with a mistyped type."""
    kind = tool.get("type")
    is_other = isinstance(kind, str) and kind not in ("function", "custom")
    return is_other and all(tool.get(key) is None for key in _DEFINING_KEYS)


def note_hidden_tool(kind: str) -> None:
    note_once("A request offers a tool of type {}, which the model is not shown.", kind)


def placeholder_for(kind: str) -> str:
    """For a part of a tool's result that is not text. A refusal would end the conversation."""
    note_once("A tool's result has a part of type {}, which the model is not shown.", kind)
    return "[This part of the result is not text, and cannot be shown.]"


def refuse_forced(kind: str) -> NoReturn:
    problem = f"`tool_choice` forces a tool of type {kind!r}, which only its vendor's API has"
    raise ApiError(400, f"{problem}. Let the model choose, or name a function.", "tool_choice")


def tools_for_template(tools: list[Tool] | None) -> list[Tool]:
    """A custom tool's grammar goes in its description, where it reads better than as a regex."""
    shown = []
    for tool in _callable(tools):
        if isinstance(tool, _Custom):
            words = [tool.description]
            if grammar := tool.grammar():
                kind = "regex" if grammar.syntax == "regex" else "Lark grammar"
                words.append(f"`{CUSTOM_INPUT}` must match this {kind}:\n{grammar.definition}")
            tool = tool.as_function("\n\n".join(filter(None, words)), {})
        shown.append(tool)
    return shown


def tools_for_constraint(tools: list[Tool] | None) -> list[Tool]:
    """A custom tool's grammar becomes a strict `pattern`, so it is either enforced or refused."""
    if len(tools_with_grammars(tools)) > limits.MAX_TOOL_GRAMMARS:
        raise ApiError(400, f"At most {limits.MAX_TOOL_GRAMMARS} tools may have grammars.", "tools")
    held = []
    for tool in _callable(tools):
        if isinstance(tool, _Custom):
            grammar = tool.grammar()
            rules = {"pattern": _pattern(tool.name, grammar)} if grammar else {}
            tool = tool.as_function("", rules, strict=bool(grammar), has_grammar=bool(grammar))
        held.append(tool)
    return held


def custom_names(tools: list[Tool] | None) -> set[str]:
    return {tool.name for tool in _callable(tools) if isinstance(tool, _Custom)}


def tools_with_grammars(tools: list[Tool] | None) -> set[str]:
    return {tool.name for tool in _callable(tools) if isinstance(tool, _Custom) and tool.grammar()}


def function_choice(choice: Any) -> Any:
    """A chat's `tool_choice`, naming only functions. `ReplyPlan` refuses what is malformed."""
    match choice:
        case {"custom": {"name": name}}:
            return named_choice(name)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as listed}}:
            own = [tool for tool in listed if not (isinstance(tool, dict) and is_vendor_tool(tool))]
            if not own:
                return "none" if mode == "auto" else refuse_forced(listed[0]["type"])
            allowed = {"mode": mode, "tools": list(map(function_choice, own))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case {"type": str(kind)} if kind != "allowed_tools" and is_vendor_tool(choice):
            refuse_forced(kind)
    return choice


def _callable(tools: list[Tool] | None) -> list[Tool | _Custom]:
    kept: list[Tool | _Custom] = []
    for tool in tools or ():
        if tool.get("type") == "custom":
            kept.append(read_as(_Custom, tool.get("custom"), "tools"))
        elif is_vendor_tool(tool):
            note_hidden_tool(tool["type"])
        else:
            kept.append(tool)
    return kept


def _pattern(name: str, grammar: Grammar) -> str:
    read = lark_regex.from_lark if grammar.syntax == "lark" else lark_regex.from_regex
    try:
        regex, nesting = read(grammar.definition)
    except lark_regex.GrammarRefused as error:
        raise ApiError(400, f"The grammar of the tool {name!r} {error}.", "tools") from None
    if nesting is not None:
        note_once(f"The grammar of the tool {{}} is held to {nesting} levels of nesting.", name)
    return regex


_INPUT_START = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_HIGH = r"\\u[dD][89abAB]\w\w"  # the first half of a character, which waits for what follows
_WHOLE_CHARACTERS = re.compile(
    rf'(?:[^"\\]+|\\["\\/bfnrt]|{_HIGH}(?:\\u\w{{4}}|(?=[^\\]|\\[^u]))|(?!{_HIGH})\\u\w{{4}})*+'
)


class InputReader:
    """A custom tool's input, out of its function's arguments as they are written."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_begun:
            if not (start := _INPUT_START.match(self._unread)):
                return ""
            self._unread, self._has_begun = self._unread[start.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text.encode(errors="replace").decode()

    def finish(self, arguments: dict[str, Any] | None) -> str:
        """What is left to send. An unconstrained model may have named its argument otherwise."""
        if self._has_begun or not arguments:
            return ""
        first = arguments.get(CUSTOM_INPUT, next(iter(arguments.values())))
        return first if isinstance(first, str) else self._unread


def custom_input(text: str, arguments: dict[str, Any] | None) -> str:
    """For a call that has ended: its arguments as text, and parsed if they are whole."""
    reader = InputReader()
    return reader.feed(text) + reader.finish(arguments)
