"""Checking a request's tools and tool_choice, in the form of OpenAI's chat completions."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from paceline import checks
from paceline.checks import did_you_mean
from paceline.exceptions import ValidationError
from paceline.text.reply.schemas import Copier, Schema, Unenforceable, check_depth

MAX_TOOLS = 1024
MAX_NAME_CHARS = 128
NAME = re.compile(r"[\w.:/@-]*")

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# In a schema's repr: a reference to the root or to one of its options, and a keyword that negates.
_SELF_REFERENCE = re.compile(r"'\$ref': '(#(/anyOf/\d+)*)?'")
_NEGATION = re.compile(r"'(oneOf|not|if)': ")

Mode = Literal["none", "auto", "required", "named"]


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema
    strict: bool
    has_grammar: bool = False  # then a call counts only where the constraint has held it


@dataclass(frozen=True)
class ToolUse:
    mode: Mode
    tools: dict[str, Tool]  # those that the reply may call
    parallel: bool

    @property
    def is_forced(self) -> bool:
        return self.mode in ("required", "named")

    def needs_head(self, name: str) -> bool:
        """Whether a call with no marker must begin with the text that starts its constraint."""
        return self.mode == "auto" and name in self.tools and self.tools[name].has_grammar


def read_tool_use(tools: Any, tool_choice: Any, parallel: bool) -> ToolUse:
    offered = _read_tools(tools)
    if tool_choice == "none" or (not offered and tool_choice in (None, "auto")):
        return ToolUse("none", {}, parallel)
    if not offered:
        raise ValidationError(
            "tool_choice asks for a call, but there are no tools. Send some, or leave it out.",
            parameter="tool_choice",
        )
    match tool_choice:
        case None | "auto" | "required":
            return ToolUse(tool_choice or "auto", offered, parallel)
        case {"function": _}:
            return ToolUse("named", _chosen([tool_choice], offered), parallel=False)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
            return ToolUse(mode, _chosen(allowed, offered), parallel)
    expected = "'none', 'auto', 'required' or {'type': 'function', 'function': {'name': ...}}"
    raise checks.wrong("tool_choice", expected, tool_choice)


def _read_tools(tools: Any) -> dict[str, Tool]:
    offered: dict[str, Tool] = {}
    for index, given in enumerate(checks.items("tools", tools or [], MAX_TOOLS)):
        tool = _read_tool(f"tools[{index}]", given)
        if offered.setdefault(tool.name, tool) is not tool:
            raise ValidationError(
                f"Two tools are named {tool.name!r}. Give each its own name.", parameter="tools"
            )
    return offered


def _read_tool(where: str, given: Any) -> Tool:
    function = _function(given)
    if function is None:
        raise checks.wrong("tools", "like {'type': 'function', 'function': {...}}", given, where)
    name, schema = function.get("name"), function.get("parameters")
    if not isinstance(name, str) or not is_name(name):
        expected = f"1 to {MAX_NAME_CHARS} letters, digits or characters of _-.:/@"
        raise checks.wrong("tools", expected, name, f"The name of {where}")
    if schema is None or schema == {}:
        schema = _NO_PARAMETERS
    if not isinstance(schema, dict) or not _allows_object(schema.get("type", "object")):
        expected = "the JSON schema of an object"
        raise checks.wrong("tools", expected, schema, f"The parameters of {name!r}")
    check_depth(name, schema)
    flags = (function.get(flag) is True for flag in ("strict", "has_grammar"))
    return Tool(name, _objects_only(_unshared(schema)), *flags)


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME_CHARS and NAME.fullmatch(text) is not None


def _unshared(schema: Schema) -> Schema:
    """With references to a copy of the root: narrowing what is negated would let more in."""
    text = repr(schema)
    if _SELF_REFERENCE.search(text) and _NEGATION.search(text):
        with suppress(Unenforceable):
            return Copier().standalone(schema, schema)
    return schema


def _objects_only(schema: Schema) -> Schema:
    """Some backends refuse a type beside anyOf, so where it can it goes into the options."""
    options = schema.get("anyOf")
    if isinstance(options, list) and all(
        isinstance(option, dict) and _allows_object(option.get("type", "object"))
        for option in options
    ):
        rest = {key: value for key, value in schema.items() if key != "type"}
        return rest | {"anyOf": [_objects_only(option) for option in options]}
    return schema | {"type": "object"}


def _allows_object(kind: Any) -> bool:
    return kind == "object" or (isinstance(kind, list) and "object" in kind)


def _function(given: Any) -> Mapping[str, Any] | None:
    if not isinstance(given, Mapping) or given.get("type", "function") != "function":
        return None
    function = given.get("function")
    return function if isinstance(function, Mapping) else None


def _chosen(choices: Any, offered: dict[str, Tool]) -> dict[str, Tool]:
    chosen = {}
    for choice in choices:
        name = (_function(choice) or {}).get("name")
        if not isinstance(name, str) or name not in offered:
            raise ValidationError(
                f"tool_choice names the function {checks.shown(name)}, which is not in tools."
                + (did_you_mean(name, offered) or " Name one that is."),
                parameter="tool_choice",
            )
        chosen[name] = offered[name]
    return chosen
