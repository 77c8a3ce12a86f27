"""Fitting a valid conversation to a chat template that would refuse it, or drop a part of it.

Each repair comes with a probe: a short conversation of the shape that it removes. A repair is made
only if the template does not show all of the probe's text, and does show it once it is repaired.
So a template gets unchanged whatever it can render.
"""

import hashlib
import json
import re
from collections.abc import Callable
from functools import cache, cached_property
from itertools import combinations, groupby
from typing import Any

from paceline.exceptions import ValidationError
from paceline.text.conversation import read_messages

Message = dict[str, Any]
Messages = list[Message]
Repair = Callable[[Messages], Messages]

_CALL_ID_CHARS = 9
_INSTRUCTING = ("system", "developer")
_NOT_RUN = "The call was not run."
_ACKNOWLEDGED = "OK."


class HistoryFitter:
    """For one template. `render` gives its text for messages, or raises ValidationError."""

    def __init__(self, render: Callable[[Messages], str], knows_developer: bool) -> None:
        self._render = render
        self._knows_developer = knows_developer
        self._helps = cache(self._probe)

    def fit(self, messages: Any) -> Messages:
        return self._repaired(read_messages(messages, self._knows_developer), 0)

    def _repaired(self, messages: Messages, first: int) -> Messages:
        for index in range(first, len(_REPAIRS)):
            changed = _REPAIRS[index][0](messages)
            if changed != messages and self._helps(index):
                messages = changed
        return _respelled(messages, self._spellings) if any(map(_calls, messages)) else messages

    def _probe(self, index: int) -> bool:
        """Later repairs are made on both sides, since one may leave work for them."""
        repair, given = _REPAIRS[index]
        probe = read_messages(given, self._knows_developer)
        if self._shows(probe, self._repaired(probe, index + 1)):
            return False
        return self._shows(probe, self._repaired(repair(probe), index + 1))

    @cached_property
    def _spellings(self) -> tuple[Repair, ...]:
        """The fewest with which the template shows a call. It may need several together."""
        probe = read_messages(_calling("call_of_another_model"), self._knows_developer)
        for count in range(len(_SPELLINGS) + 1):
            for spellings in combinations(_SPELLINGS, count):
                if self._shows(probe, _respelled(probe, spellings)):
                    return spellings
        return ()

    def _shows(self, probe: Messages, fitted: Messages) -> bool:
        try:
            text = self._render(fitted)
        except ValidationError:
            return False
        marks = _MARK.findall(json.dumps(probe))
        return all(mark in text for mark in marks) and _PRINTED_DICT not in text


def _respelled(messages: Messages, spellings: tuple[Repair, ...]) -> Messages:
    for spelling in spellings:
        messages = spelling(messages)
    return messages


def short_call_id(given: Any) -> str:
    """In the form that Mistral demands. One id always gives the same, so a result still pairs."""
    text = str(given)
    if len(text) == _CALL_ID_CHARS and text.isascii() and text.isalnum():
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_CALL_ID_CHARS]


def _developer_as_system(messages: Messages) -> Messages:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def _join_leading_instructions(messages: Messages) -> Messages:
    count = _count_leading_instructions(messages)
    return [_joined(messages[:count]), *messages[count:]] if count > 1 else messages


def _late_instructions_as_user(messages: Messages) -> Messages:
    """They stay in place: at the top, they would change the prefix that earlier turns cached."""
    count = _count_leading_instructions(messages)
    return messages[:count] + _instructions_as_user(messages[count:])


def _instructions_as_user(messages: Messages) -> Messages:
    return [m | {"role": "user"} if m["role"] in _INSTRUCTING else m for m in messages]


def _count_leading_instructions(messages: Messages) -> int:
    others = (index for index, m in enumerate(messages) if m["role"] not in _INSTRUCTING)
    return next(others, len(messages))


def _drop_empty_replies(messages: Messages) -> Messages:
    """Such as one that was cut while it reasoned. The last message may be one to continue."""
    kept = [m for m in messages[:-1] if m["role"] != "assistant" or m["content"] or _calls(m)]
    return kept + messages[-1:]


def _answer_open_calls(messages: Messages) -> Messages:
    """Such as one that was cut, which the client could not run."""
    fitted: Messages = []
    unanswered: dict[str, Any] = {}  # calls by their ids
    for message in messages:
        if message["role"] == "tool":
            if unanswered.pop(str(message.get("tool_call_id")), None) is None:
                unanswered.clear()  # the client does not pair them by id
        else:
            fitted += [_result(call, _NOT_RUN) for call in unanswered.values()]
            unanswered = {str(call.get("id")): call for call in _calls(message)}
        fitted.append(message)
    return fitted


def _reply_to_results(messages: Messages) -> Messages:
    fitted: Messages = []
    for message in messages:
        if fitted and (fitted[-1]["role"], message["role"]) == ("tool", "user"):
            fitted.append({"role": "assistant", "content": _ACKNOWLEDGED})
        fitted.append(message)
    return fitted


def _join_runs(messages: Messages) -> Messages:
    fitted: Messages = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        fitted += [_joined(run)] if role in ("user", "assistant") else run
    return fitted


def _one_call_at_a_time(messages: Messages) -> Messages:
    """Each of a message's calls becomes a message, followed by its result."""
    fitted: Messages = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if len(calls := _calls(message)) < 2:
            fitted.append(message)
            continue
        start = position
        while position < len(messages) and messages[position]["role"] == "tool":
            position += 1
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        turns = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [message | {"tool_calls": calls[:1]}]
        for order, result in enumerate(messages[start:position]):
            place = places.get(str(result.get("tool_call_id", "")), min(order, len(calls) - 1))
            turns[place].append(result)
        fitted += [part for turn in turns for part in turn]
    return fitted


def _reasoning_as_thinking(messages: Messages) -> Messages:
    """The key that gpt-oss's template reads. It takes that or text beside a call, but not both."""
    return [
        {"thinking": m["reasoning_content"]} | m
        if m.get("reasoning_content") and not (m["content"] and _calls(m))
        else m
        for m in messages
    ]


def _name_results(messages: Messages) -> Messages:
    names: dict[str, str] = {}
    fitted = []
    for message in messages:
        names |= {str(call.get("id")): call["function"]["name"] for call in _calls(message)}
        name = names.get(str(message.get("tool_call_id", "")))
        fitted.append({"name": name} | message if name else message)
    return fitted


def _shorten_call_ids(messages: Messages) -> Messages:
    fitted = []
    for message in messages:
        if calls := _calls(message):
            shortened = [call | {"id": short_call_id(call.get("id"))} for call in calls]
            message = message | {"tool_calls": shortened}
        if "tool_call_id" in message:
            message = message | {"tool_call_id": short_call_id(message["tool_call_id"])}
        fitted.append(message)
    return fitted


def _arguments_as_json(messages: Messages) -> Messages:
    def written(call: Any) -> Any:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": text}}

    return [m | {"tool_calls": list(map(written, _calls(m)))} if _calls(m) else m for m in messages]


def _no_text_beside_calls(messages: Messages) -> Messages:
    return [m | {"content": None} if _calls(m) else m for m in messages]


def _calls(message: Message) -> list[Any]:
    return message.get("tool_calls") or []


def _result(call: Any, text: str) -> Message:
    return {"role": "tool", "tool_call_id": call.get("id", ""), "content": text}


def _joined(run: Messages) -> Message:
    if len(run) == 1:
        return run[0]
    joined = {key: value for message in reversed(run) for key, value in message.items()}
    joined["content"] = "\n\n".join(filter(None, (message["content"] for message in run)))
    if calls := [call for message in run for call in _calls(message)]:
        joined["tool_calls"] = calls
    return joined


_MARK = re.compile(r"Probe\d+")  # text that the template must show
_PRINTED_DICT = "{'word': 'Probe"  # the template took the arguments for JSON text

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}


def _says(*roles: str) -> Messages:
    return [{"role": role, "content": f"Probe{number}"} for number, role in enumerate(roles)]


def _calling(*call_ids: str, **more: str) -> Messages:
    """A question, a message with these calls, and their results."""
    calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": "look_up", "arguments": {"word": f"Probe5{number}"}},
        }
        for number, call_id in enumerate(call_ids)
    ]
    results = [_result(call, f"Probe6{number}") for number, call in enumerate(calls)]
    return [*_says("user"), {"role": "assistant", "tool_calls": calls, **more}, *results]


def probe_with(role: str, content: Any) -> Messages:
    """The shortest conversation that ends in a user's message or a tool's result."""
    *before, last = read_messages(_calling("call00001") if role == "tool" else _says(role), False)
    return [*before, last | {"content": content}]


_FOLLOW_UP = {"role": "user", "content": "Probe9"}

# In the order in which they are made.
_REPAIRS: tuple[tuple[Repair, Messages], ...] = (
    (_developer_as_system, _says("developer", "user")),
    (_join_leading_instructions, _says("system", "developer", "user")),
    (_late_instructions_as_user, _says("system", "user", "assistant", "system", "user")),
    (_instructions_as_user, _says("system", "user")),
    (_drop_empty_replies, [*_says("user"), {"role": "assistant"}, _FOLLOW_UP]),
    (_answer_open_calls, [*_calling("call00001")[:-1], _FOLLOW_UP]),
    (_reply_to_results, [*_calling("call00001"), _FOLLOW_UP]),
    (_join_runs, _says("user", "user", "assistant", "assistant", "user")),
    (_one_call_at_a_time, _calling("call00001", "call00002")),
    (_reasoning_as_thinking, _calling("call00001", reasoning="Probe8")),
)
# Of calls and their results. These are made last.
_SPELLINGS = (_arguments_as_json, _shorten_call_ids, _name_results, _no_text_beside_calls)
