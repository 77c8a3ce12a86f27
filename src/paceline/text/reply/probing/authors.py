"""Sample replies, written as a model would write them, by its chat template."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

# Words that no template has. The keys are in order, since some templates sort them.
QUESTION, ANSWER, THOUGHT = "PqQuestion", "PqAnswer", "PqThought"
NAMES = ("pq_first", "pq_second")
KEYS = ("pq_a", "pq_b")
VALUES = ("PqOne", "PqTwo")
IDS = ("pqId0AaAa", "pqId1BbBb")
NUMBER = 73519
TEXTS: dict[str, Any] = dict(zip(KEYS, VALUES, strict=True))
OTHERS: dict[str, Any] = {
    "pq_c": NUMBER,
    "pq_d": True,
    "pq_e": [VALUES[0], VALUES[1]],
    "pq_f": {"pq_g": VALUES[0], "pq_h": 0.5},
}
_TYPES = {"pq_c": "integer", "pq_d": "boolean", "pq_e": "array", "pq_f": "object"}

Call = tuple[str, dict[str, Any]]
# From messages, whether to open a reply, and variables. None if the template fails on them.
Render = Callable[[list[dict[str, Any]], bool, dict[str, Any]], str | None]


def _tool(name: str) -> dict[str, Any]:
    properties: dict[str, Any] = {
        key: {"type": _TYPES.get(key, "string"), "description": "A value."}
        for key in (*KEYS, *OTHERS)
    }
    properties["pq_e"]["items"] = {"type": "string"}
    inner = {"pq_g": properties[KEYS[0]], "pq_h": {"type": "number", "description": "A value."}}
    properties["pq_f"] |= {"properties": inner, "additionalProperties": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [_tool(name) for name in NAMES]


class Author(ABC):
    """Each text begins where the question ends, and is "" if it cannot be written."""

    prompt = ""  # all that comes before the model's first token
    ids = "long"  # as in `Markup`
    is_exact = True  # whether its whitespace is the model's own

    @abstractmethod
    def write(self, content: str = "", reasoning: str = "", calls: Sequence[Call] = ()) -> str: ...

    @cached_property
    def plain(self) -> str:
        return self.write(ANSWER)

    @cached_property
    def writes_calls(self) -> bool:
        return _has_call(self.write(calls=[(NAMES[0], TEXTS)]))


class _Habits(NamedTuple):
    """The form in which a template wants a message with calls."""

    is_followed: bool = False  # some treat a last message as a reply to be continued
    names_ids: bool = False
    empty_content: str | None = ""
    arguments_as_text: bool = False


class TemplateAuthor(Author):
    def __init__(self, render: Render, source: str) -> None:
        self._render = render
        for has_tools, needs_system in product((True, False), (False, True)):
            self._variables = {"tools": TOOLS} if has_tools else {}
            self._system = [{"role": "system", "content": "Help."}] * needs_system
            self.prompt = self._after_question([], opens_reply=True)
            if self.prompt:
                break
        self.refuses_tools = bool(self.prompt) and not has_tools
        self._habits = _Habits()
        if "call" not in source:
            self.writes_calls = False
            return
        for habits in product((False, True), (False, True), ("", None), (False, True)):
            self._habits = _Habits(*habits)
            if _has_call(self.write(calls=[(NAMES[0], TEXTS)])):
                break
        else:
            self._habits, self.writes_calls = _Habits(), False
            return
        self.writes_calls = True
        if self._habits.names_ids:
            self.ids = "named"
        elif not self._write("", "", [(NAMES[0], TEXTS)], id_suffix="_and_more"):
            self.ids = "short"

    def write(self, content: str = "", reasoning: str = "", calls: Sequence[Call] = ()) -> str:
        return self._write(content, reasoning, calls, "")

    def _write(self, content: str, reasoning: str, calls: Sequence[Call], id_suffix: str) -> str:
        habits = self._habits
        message: dict[str, Any] = {"role": "assistant", "content": content or habits.empty_content}
        if reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)
        for index, (name, arguments) in enumerate(calls):
            call_id = f"functions.{name}:{index}" if habits.names_ids else IDS[index] + id_suffix
            given = json.dumps(arguments, ensure_ascii=False) if habits.arguments_as_text else None
            function = {"name": name, "arguments": given or arguments}
            call = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        following = [{"role": "user", "content": QUESTION}] * habits.is_followed
        return self._after_question([message, *following], opens_reply=False)

    def _after_question(self, messages: list[dict[str, Any]], opens_reply: bool) -> str:
        asked = [*self._system, {"role": "user", "content": QUESTION}]
        text = self._render([*asked, *messages], opens_reply, self._variables) or ""
        return "".join(text.split(QUESTION)[1:2])


def _has_call(text: str) -> bool:
    return VALUES[0] in text and NAMES[0] in text
