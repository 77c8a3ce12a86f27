"""Checking OpenAI-style messages, and putting them in the form that chat templates expect."""

from collections.abc import Mapping
from typing import Any

import msgspec

from paceline import checks
from paceline.exceptions import ValidationError

MAX_MESSAGES = 65536
CUSTOM_INPUT = "input"  # the one argument of the function that stands for a custom tool
_UNPARSED = "unparsed_arguments"
_TEXT_PARTS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}  # a part's type: the key that holds its text


def read_messages(messages: Any, knows_developer: bool) -> list[dict[str, Any]]:
    """Copies of the messages, each with a string as its content. Other keys pass through."""
    if not isinstance(messages, list | tuple) or not messages:
        raise checks.wrong("messages", "a list of at least one message", messages)
    checks.at_most("messages", len(messages), MAX_MESSAGES)
    return [_message(f"messages[{i}]", m, knows_developer) for i, m in enumerate(messages)]


def read_objects(name: str, value: Any) -> list[dict[str, Any]] | None:
    """Tools or documents. Templates take an empty list for some, so it becomes None."""
    if value is None:
        return None
    if not isinstance(value, list | tuple) or not all(isinstance(v, dict) for v in value):
        raise checks.wrong(name, "a list of objects", value)
    return list(value) or None


def check_ending(add_generation_prompt: bool, continue_final_message: bool) -> None:
    if add_generation_prompt and continue_final_message:
        raise ValidationError(
            "continue_final_message and add_generation_prompt cannot both be true. "
            "Set add_generation_prompt to false.",
            parameter="continue_final_message",
        )


def _message(where: str, given: Any, knows_developer: bool) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise _wrong(where, "an object with a role and content", given)
    message = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or not role:
        raise _wrong(f"{where}.role", "a role such as 'user'", role)
    if role == "developer" and not knows_developer:
        message["role"] = "system"
    if role == "function":  # the older form of a tool's result, as `function_call` is of a call
        role = message["role"] = "tool"
        message.setdefault("tool_call_id", message.get("name", ""))
    if isinstance(older := message.pop("function_call", None), Mapping):
        call = {"id": older.get("name"), "type": "function", "function": older}
        message.setdefault("tool_calls", [call])
    if "content" not in message and role not in ("assistant", "tool"):
        raise _wrong(f"{where}.content", "text", None)
    message["content"] = _content(f"{where}.content", message.get("content", ""))
    if role == "assistant" and (refusal := message.pop("refusal", None)):
        parts = message["content"], _content(f"{where}.refusal", refusal)
        message["content"] = "\n".join(filter(None, parts))
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise _wrong(f"{where}.tool_calls", "a list", calls)
        message["tool_calls"] = [_tool_call(f"{where}.tool_calls", call) for call in calls]
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    return message


def _content(where: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _wrong(where, "text, or a list of text parts", content)
    return "\n".join(_part(where, part) for part in content)


def _part(where: str, part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(kind, str) and kind not in _TEXT_PARTS:
        raise ValidationError(
            f"{where} has a part of type {checks.shown(kind)}, which paceline does not read. "
            "Leave it out.",
            parameter="messages",
        )
    text = part.get(_TEXT_PARTS[kind]) if isinstance(kind, str) else None
    if not isinstance(text, str):
        raise _wrong(f"Each part of {where}", "like {'type': 'text', 'text': ...}", part)
    return text


def _tool_call(where: str, call: Any) -> dict[str, Any]:
    """A call of a custom tool becomes one of a function, which is all that templates know."""
    match call:
        case {"custom": {"name": str(name), "input": str(text)}}:
            function = {"name": name, "arguments": {CUSTOM_INPUT: text}}
            return {"id": call.get("id"), "type": "function", "function": function}
        case {"function": {"name": str()} as function}:
            arguments = _arguments(function.get("arguments"))
            return {**call, "function": {**function, "arguments": arguments}}
    raise _wrong(f"Each of {where}", "an object with a function that has a name", call)


def _arguments(given: Any) -> Any:
    """OpenAI sends JSON text, and templates expect the object. A call that was cut has none."""
    if not isinstance(given, str):
        return given or {}
    try:
        return msgspec.json.decode(given.strip() or "{}", type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return {_UNPARSED: given}


def _wrong(subject: str, expected: str, value: object) -> ValidationError:
    return checks.wrong("messages", expected, value, subject)
