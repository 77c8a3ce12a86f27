"""The items of a response's input, and the conversation that they stand for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import encode

from paceline.server.errors import ApiError
from paceline.server.fields import Effort, given
from paceline.server.notes import note_once
from paceline.server.routes.responses_tools import SEARCH, ResponsesTool, flat_name
from paceline.server.tools import placeholder_for, read_as, tool_call
from paceline.server.turn import ContentPart, MediaUrl, Message, Parts, content_of, image_part
from paceline.text.conversation import CUSTOM_INPUT

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")
_CIPHERTEXT = re.compile(r"gAAAA[\w=-]{32,}")
_UNREADABLE = "[This part of the conversation is encrypted, and cannot be read.]"
# Items that say nothing to the model.
_SILENT = (
    *("additional_tools", "configuration_update", "reasoning_deadline"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)


class InputPart(Struct, omit_defaults=True):
    """A refusal has `refusal`, and other text `text`. An image's `detail` has no effect."""

    type: str
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | MediaUrl | None = None
    detail: str | None = None

    @property
    def url(self) -> str | None:
        return self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url

    def for_chat(self) -> ContentPart | str:
        if self.type != "input_image":
            return self.words()
        if not self.url:
            problem = "An `input_image` part needs `image_url`, since the server keeps no files"
            raise ApiError(400, f"{problem}. Send a URL or a data: URL.", "input")
        return image_part(self.url)

    def words(self) -> str:
        if self.type == "encrypted_content":
            return _unless_encrypted(self.encrypted_content or "")
        if self.type not in _TEXT_PARTS:
            problem = f"`input` has a part of type {self.type!r}, where paceline reads only text"
            raise ApiError(400, f"{problem}. Leave it out.", "input")
        name = "refusal" if self.type == "refusal" else "text"
        if (words := getattr(self, name)) is None:
            raise ApiError(400, f"A `{self.type}` part of `input` needs `{name}`.", "input")
        return str(words)


class ReasoningSettings(Struct, omit_defaults=True):
    effort: Effort | None = None


class InputItem(Struct, omit_defaults=True):
    """A message needs `role`, a call `call_id`, and a reference to a stored item only its `id`."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None  # stands in for reasoning that has no `content`
    encrypted_content: str | None = None
    author: str | None = None  # of an agent's message
    # Of calls and their outputs.
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | dict[str, Any] | list[dict[str, Any]] | None = None
    tools: list[ResponsesTool] | dict[str, Any] | None = None  # an object only in an update
    # Of the calls of a vendor's own tools, some of which hold their results too.
    action: str | dict[str, Any] | None = None
    operation: dict[str, Any] | None = None
    queries: list[str] | None = None
    code: str | None = None
    results: list[dict[str, Any]] | None = None
    outputs: list[dict[str, Any]] | None = None
    result: str | None = None
    error: str | dict[str, Any] | None = None
    # Of the vendor's notices.
    current_time: str | None = None
    reasoning: ReasoningSettings | None = None
    text: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        is_reference = self.id is not None and self.role is None and self.content is None
        return self.type or ("item_reference" if is_reference else "message")

    def new_tools(self) -> list[ResponsesTool]:
        brings_tools = self.kind in ("additional_tools", f"{SEARCH}_output")
        return self.tools if brings_tools and isinstance(self.tools, list) else []


@dataclass
class _Reply:
    """An assistant's reasoning, text and calls are separate items, and one chat message.

    The texts are joined once, at the end: a reply may be made of thousands of items.
    """

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)

    @property
    def has_answered(self) -> bool:
        """If so, further text or reasoning starts another reply."""
        return bool(self.texts) and not self.calls

    def message(self) -> Message:
        message = Message(role="assistant", content="".join(self.texts))
        if self.thoughts:
            message["reasoning"] = "\n".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


_Turns = list[Message | _Reply]


def as_messages(items: Sequence[InputItem]) -> list[Message]:
    """References must have been replaced by their items."""
    turns: _Turns = []
    for item in items:
        if item.kind == "reasoning":
            _add_reasoning(item, turns)
        elif _is_call(item):
            _add_call(item, turns)
        elif _is_output(item):
            _add_output(item, turns)
        elif item.kind == "message" and item.role == "assistant":
            _open_reply(turns).texts.extend(filter(None, [_text(item.content)]))
        elif item.kind not in _SILENT:
            turns.append(_said(item))
    return [turn.message() if isinstance(turn, _Reply) else turn for turn in turns]


def cuts(items: Sequence[InputItem], step_chars: int) -> list[int]:
    """Places from which a shortened conversation may start. None parts a call from its output.

    They are about `step_chars` apart, counted from the first item, and the latest is among them.
    So a conversation that grows is cut at one place for several turns, and its prefix stays cached.
    """
    places: list[int] = []
    latest: list[int] = []
    chars = 0
    for index in range(_count_instructions(items) + 1, len(items)):
        before, item = items[index - 1], items[index]
        chars += len(encode(before))
        if _is_question(item) or (_is_assistants(item) and not _is_assistants(before)):
            latest = [index]
            if chars >= step_chars:
                places.append(index)
                latest, chars = [], 0
    return places + latest


def shortened(items: list[InputItem], cut: int) -> list[InputItem]:
    """The leading instructions and the added tools stay, as does the question at the cut."""
    count = _count_instructions(items)
    question = max((i for i in range(cut + 1) if _is_question(items[i])), default=None)
    return [
        item
        for index, item in enumerate(items)
        if not count <= index < cut or index == question or item.kind == "additional_tools"
    ]


def _count_instructions(items: Sequence[InputItem]) -> int:
    others = (index for index, item in enumerate(items) if item.role not in ("system", "developer"))
    return next(others, len(items))


def _is_question(item: InputItem) -> bool:
    return item.role == "user" or item.kind == "agent_message"


def _is_call(item: InputItem) -> bool:
    return item.kind.endswith("_call") or item.kind == "program"


def _is_output(item: InputItem) -> bool:
    return item.kind.endswith("_output")


def _is_assistants(item: InputItem) -> bool:
    return item.role == "assistant" or item.kind == "reasoning" or _is_call(item)


def _open_reply(turns: _Turns, *, for_call: bool = False) -> _Reply:
    """The reply that the assistant's next item belongs to, which may be a new one."""
    last = turns[-1] if turns else None
    if not isinstance(last, _Reply) or (last.has_answered and not for_call):
        turns.append(last := _Reply())
    return last


def _add_reasoning(item: InputItem, turns: _Turns) -> None:
    if reasoning := _text(item.content or item.summary):
        _open_reply(turns).thoughts.append(reasoning)
    elif item.encrypted_content:
        note_once("Reasoning that has only `encrypted_content` is left out of the prompt.")


def _add_call(item: InputItem, turns: _Turns) -> None:
    is_own = item.kind in ("function_call", "custom_tool_call")
    if (call_id := item.call_id or (None if is_own else item.id or item.kind)) is None:
        raise _lacks(item, "call_id")
    name = flat_name(item.namespace, item.name or item.kind.removesuffix("_call"))
    _open_reply(turns, for_call=True).calls.append(tool_call(call_id, name, _arguments(item)))
    if item.call_id is None and item.kind != f"{SEARCH}_call":  # the vendor ran it
        turns.append(Message(role="tool", tool_call_id=call_id, content=_result(item)))


def _add_output(item: InputItem, turns: _Turns) -> None:
    """One with no `call_id` answers the call just before it. If there is none, it is a notice."""
    call_id = item.call_id or (item.id if item.kind == "local_shell_call_output" else None)
    if call_id is None and turns and isinstance(last := turns[-1], _Reply) and last.calls:
        call_id = last.calls[-1]["id"]
    role = "user" if call_id is None else "tool"
    turns.append(Message(role=role, tool_call_id=call_id, content=_result(item)))


def _arguments(item: InputItem) -> object:
    if item.kind == "custom_tool_call":
        return {CUSTOM_INPUT: item.input or ""}
    if item.arguments is not None:
        return item.arguments
    described = item.action if isinstance(item.action, dict) else item.operation
    return described or given(action=item.action, queries=item.queries, code=item.code)


def _result(item: InputItem) -> str | Parts:
    if item.kind == f"{SEARCH}_output":
        names = ", ".join(str(tool.get("name") or tool.get("type")) for tool in item.new_tools())
        return f"These tools can now be called: {names}" if names else "No tool was found."
    if item.kind == "image_generation_call":
        return placeholder_for("image")
    found = (item.output, item.results, item.outputs, item.result, item.error, item.status)
    value = next((value for value in found if value is not None), "")
    if isinstance(value, str):
        return value
    return content_of(list(map(_result_part, value if isinstance(value, list) else [value])))


def _result_part(part: dict[str, Any]) -> ContentPart | str:
    kind = str(part.get("type", "video" if "frames" in part else ""))
    if kind in (*_TEXT_PARTS, "encrypted_content"):
        return read_as(InputPart, part, "input").words()
    if kind in ("input_image", "computer_screenshot") and (
        url := read_as(InputPart, part, "input").url
    ):
        return image_part(url, is_result=True)
    if re.search(r"image|file$|audio|video|screenshot", kind):
        return placeholder_for(kind)
    return encode(part).decode()


def _said(item: InputItem) -> Message:
    match item.kind:
        case "message":
            if item.role is None:
                raise _lacks(item, "role")
            if isinstance(item.content, list):
                parts = [part.for_chat() for part in item.content]
                return Message(role=item.role, content=content_of(parts))
            return Message(role=item.role, content=_text(item.content))
        case "agent_message":
            sender = f"Message from the agent {item.author}:\n" if item.author else ""
            return Message(role="user", content=sender + _text(item.content))
        case "compaction":
            return Message(
                role="user", content=_unless_encrypted(item.encrypted_content or "", True)
            )
        case "current_time_reminder":
            return Message(role="developer", content=f"The time is {item.current_time}.")
    problem = f"`input` has an item of type {item.kind!r}, which is not supported"
    raise ApiError(400, f"{problem}. Leave it out.", "input")


def _unless_encrypted(text: str, is_encrypted: bool = False) -> str:
    """The text, or a placeholder. Codex labels even plain messages between agents as encrypted."""
    if not (is_encrypted or _CIPHERTEXT.fullmatch(text)):
        return text
    note_once("A request's history has encrypted content, which the model is told it cannot read.")
    return _UNREADABLE


def _text(content: str | list[InputPart] | None) -> str:
    return content if isinstance(content, str) else "\n".join(map(InputPart.words, content or ()))


def _lacks(item: InputItem, name: str) -> ApiError:
    return ApiError(400, f"A `{item.kind}` item of `input` needs `{name}`.", "input")
