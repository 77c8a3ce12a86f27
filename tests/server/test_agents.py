"""What coding agents send: preferences, offers, other kinds of tool, and vendors' histories."""

import ast
import json
import logging
import re

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from paceline.server import notes
from paceline.server.routes.responses_input import InputItem, as_messages
from paceline.server.routes.responses_tools import ChosenTools, Toolbox
from tests.server.launch import HELLO, together
from tests.server.test_tools import last_prompt, markup

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
LEAST = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    RESPONSES: {"input": HELLO, "max_output_tokens": 1},
    MESSAGES: {"model": "", "messages": HELLO, "max_tokens": 1},
}
GRAMMAR = r"""
start: "Begin" LF line~2 "End"
line: "+" /"[a-c]\\"/ LF
%import common.LF
"""
MATCH = r'Begin\n(\+"[a-c]\\"\n){2}End'
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR},
}


def prompt(agent, path, **fields):
    agent.post(path, **LEAST[path] | fields)
    return ast.literal_eval(
        re.search(r"Request '\w+': (.*), SamplingParams", last_prompt(agent))[1]
    )


def only(name, value):
    properties = {name: {"const": value}}
    return {"properties": properties, "required": [name], "additionalProperties": False}


def has_in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text, re.DOTALL) is not None


@pytest.mark.parametrize(
    ("path", "fields", "logged"),
    [
        (CHAT, {"verbosity": "low", "store": True}, "`verbosity` has no effect"),
        (CHAT, {"reasoning_effort": "high"}, "asks for reasoning"),
        (RESPONSES, {"reasoning": {"effort": "low", "summary": "auto"}}, "`reasoning.summary`"),
        (RESPONSES, {"text": {"verbosity": "low"}, "max_tool_calls": 1}, "`text.verbosity`"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "'web_search'"),
        (MESSAGES, {"output_config": {"effort": "high"}}, "asks for reasoning"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "asks for reasoning"),
        (MESSAGES, {"tools": [{"type": "web_fetch_20250910", "name": "w"}]}, "'web_fetch_"),
        (
            MESSAGES,
            {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
            "`context_management`",
        ),
    ],
)
def test_a_preference_changes_nothing_and_is_logged_once(server, path, fields, logged):
    usages = [server.post(path, **LEAST[path] | more)["usage"] for more in ({}, fields, fields)]
    assert len({usage.get("input_tokens") or usage["prompt_tokens"] for usage in usages}) == 1
    assert server.log().count(logged) == 1


def test_notes_are_bounded_and_a_clients_text_stays_text(monkeypatch):
    lines = []
    monkeypatch.setattr(notes, "_logged", set())
    monkeypatch.setattr(notes, "logger", logging.Logger("notes"))
    notes.logger.addFilter(lambda record: lines.append(record.getMessage()))
    for number in range(2 * notes.MAX_NOTES):
        notes.note_once("A tool {}.", f"{number}\n\x1b[2J%s{{0}}" + "x" * 10_000)
    assert len(lines) == notes.MAX_NOTES and "No more" in lines[-1]
    assert all(line.isprintable() and "%s{0}" in line and len(line) < 200 for line in lines)


def test_one_model(client, smollm):
    assert client.models.retrieve(smollm) == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def respond(client, **request):
    """The output, which must be the same whole and streamed, and the events."""
    request = {"model": "agent", "input": HELLO, "max_output_tokens": 200} | request
    whole, events = together(
        lambda: client.responses.create(**request),
        lambda: list(client.responses.create(**request, stream=True)),
    )
    Response.model_validate(whole.to_dict())
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    outputs = [
        [item.model_dump(exclude={"id", "call_id"}) for item in response.output]
        for response in (whole, events[-1].response)
    ]
    assert outputs[0] == outputs[1] and whole.status == "completed"
    return whole.output, events


def test_a_custom_tool_is_held_to_its_grammar(agent, agent_openai):
    choice = {"type": "custom", "name": "patch"}
    (call,), events = respond(agent_openai, tools=[PATCH], tool_choice=choice)
    assert (call.type, call.name) == ("custom_tool_call", "patch")
    assert re.fullmatch(MATCH, call.input)
    pieces = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert len(pieces) > 1 and "".join(pieces) == call.input

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied"}
    text = prompt(agent, RESPONSES, tools=[PATCH], input=[*HELLO, call.to_dict(), result])
    assert has_in_order(text, "line~2", markup("patch", {"input": call.input}), "tool\nApplied")


def test_a_custom_tool_in_chat_with_no_known_format(client, server, smollm):
    grammar = {"syntax": "regex", "definition": r'^"[a-c]\n\\$'}
    custom = {"name": "say", "format": {"type": "grammar", "grammar": grammar}}
    request = {"model": smollm, "messages": HELLO, "temperature": 0, "max_tokens": 100}
    request["tools"] = [{"type": "custom", "custom": custom}]
    request["tool_choice"] = {"type": "custom", "custom": {"name": "say"}}
    whole = client.chat.completions.create(**request)
    ChatCompletion.model_validate(whole.to_dict())
    message = whole.choices[0].message
    assert re.fullmatch(grammar["definition"], text := message.tool_calls[0].custom.input)
    deltas = [event["choices"][0]["delta"] for event in server.events(CHAT, **request)]
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert (calls[0]["type"], calls[0]["custom"]["name"]) == ("custom", "say")
    assert "".join(call["custom"]["input"] for call in calls) == text
    server.chat([*HELLO, message.to_dict(), {"role": "tool", "content": "Said"}], max_tokens=1)


@pytest.mark.parametrize(
    ("syntax", "definition", "more"),
    [
        ("lark", "start: missing", {}),
        ("regex", r"(a)\1", {}),
        ("regex", "a", {"structured_outputs": {"regex": ".*"}}),
    ],
)
def test_a_grammar_that_would_not_be_enforced_is_refused(agent, syntax, definition, more):
    tool = PATCH | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    error = agent.refusal(RESPONSES, input="Hi", tools=[tool], **more)
    assert error["param"] == next(iter(more), "tools")


def test_a_call_names_its_namespace(agent, agent_openai):
    clock = {"type": "function", "name": "now"}
    tools = [{"type": "namespace", "name": n, "description": "D", "tools": [clock]} for n in "ab"]
    choice = {"type": "function", "name": "now", "namespace": "b"}
    (call,), _ = respond(agent_openai, tools=tools, tool_choice=choice)
    assert (call.namespace, call.name) == ("b", "now")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "5", "name": None}
    text = prompt(agent, RESPONSES, tools=tools, input=[*HELLO, call.to_dict(), result])
    assert has_in_order(text, '"a__now"', "About a: D", '"b__now"', markup("b__now", {}), "tool\n5")


def test_namespaces_do_not_multiply_a_request(toy):
    tools = [{"type": "function", "name": f"f{i}"} for i in range(50)]
    long = [{"type": "namespace", "name": "n" * 129, "tools": tools}]
    error = toy.refusal(f"{RESPONSES}/input_tokens", input="Hi", tools=long)
    assert error["param"] == "tools" and "128" in error["message"]

    box = Toolbox([{"type": "namespace", "name": "n", "tools": tools}], [])
    again = [ChosenTools("namespace", "n"), ChosenTools("function", "f7")] * 100
    choice = box.chat_choice(ChosenTools("allowed_tools", mode="auto", tools=again))
    names = [one["function"]["name"] for one in choice["allowed_tools"]["tools"]]
    assert names == [*(f"n__f{i}" for i in range(50)), "n__f7"]


def test_an_assistants_items_join_until_its_text_has_ended_a_reply():
    def thought(text):
        return InputItem("reasoning", content=text)

    def said(text):
        return InputItem(role="assistant", content=text)

    call = InputItem("function_call", call_id="c", name="f", arguments="{}")
    items = [thought("a"), thought(""), thought("b"), said("c"), thought("d"), call, said("e")]
    first, second = as_messages([*items, said("f"), thought("g")])
    assert first == {"role": "assistant", "content": "c", "reasoning": "a\nb"}
    assert (second["content"], second["reasoning"], len(second["tool_calls"])) == ("ef", "d\ng", 1)
    assert [message["content"] for message in as_messages([said("a"), said("b")])] == ["a", "b"]


def test_a_client_searches_for_tools_and_they_can_be_called(agent_openai):
    schema = only("query", "time")
    search = {"type": "tool_search", "execution": "client", "parameters": schema}
    (call,), _ = respond(
        agent_openai, tools=[search], tool_choice="required", parallel_tool_calls=False
    )
    assert (call.type, call.arguments["query"]) == ("tool_search_call", "time")
    clock = {"type": "function", "name": "now"}
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [clock]}
    history = [*HELLO, call.to_dict(), found]
    (call,), _ = respond(agent_openai, tools=[search], tool_choice=clock, input=history)
    assert call.name == "now"


def test_a_call_that_was_cut_can_be_sent_back(agent, agent_openai):
    schema = only("text", "word " * 50)
    tools = [{"type": "function", "name": "say", "parameters": schema}]
    cut = agent_openai.responses.create(
        model="agent", input=HELLO, tools=tools, tool_choice="required", max_output_tokens=30
    )
    (call,) = cut.output
    assert call.status == "incomplete" and call.arguments.startswith("{")
    kept = json.dumps(call.arguments)
    assert kept in prompt(agent, RESPONSES, input=[*HELLO, call.to_dict(), *HELLO])
    assert kept in prompt(agent, RESPONSES, previous_response_id=cut.id)


def test_items_that_openai_returned(agent):
    secret = "gAAAA" + "B" * 40
    parts = [{"type": "encrypted_content", "encrypted_content": text} for text in ("Go", secret)]
    picture = [{"type": "input_image", "image_url": "data:x"}]
    items = [
        {"type": "compaction", "encrypted_content": secret},
        {"type": "agent_message", "author": "/root", "recipient": "/a", "content": parts},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": secret},
        {"type": "web_search_call", "id": "w", "action": {"query": "cats"}, "status": "failed"},
        {"type": "shell_call", "call_id": "s", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "a.txt"}]},
        {"type": "function_call", "call_id": "v", "name": "view", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "v", "output": picture},
    ]
    text = prompt(agent, RESPONSES, input=items)
    assert secret not in text
    assert has_in_order(
        text,
        *("cannot be read", "user\nMessage from the agent /root:\nGo\n", "cannot be read"),
        *(markup("web_search", {"query": "cats"}), "tool\nfailed"),
        *(markup("shell", {"commands": ["ls"]}), "a.txt", '"view"', "cannot be shown"),
    )


def test_blocks_that_anthropic_returned(agent):
    hit = {"type": "web_search_result", "title": "Cats", "encrypted_content": "SECRET"}
    reply = [
        {"type": "redacted_thinking", "data": "SECRET"},
        {"type": "server_tool_use", "id": "w", "name": "web_search", "input": {"query": "cats"}},
        {"type": "web_search_tool_result", "tool_use_id": "w", "content": [hit]},
        {"type": "tool_use", "id": "t", "name": "find", "input": {}},
    ]
    found = [{"type": "tool_reference", "tool_name": "now"}, {"type": "image", "source": {}}]
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "Words"}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": found}
    history = [
        *HELLO,
        {"role": "system", "content": "FLEETING", "clear_at": "next_user_message"},
        {"role": "assistant", "content": reply},
        {"role": "user", "content": [result, document]},
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"name": "GONE"}}]},
    ]
    tools = [{"name": "now", "defer_loading": True, "input_examples": [{}]}, {"name": "GONE"}]
    text = prompt(agent, MESSAGES, messages=history, tools=tools)
    assert not re.search("SECRET|FLEETING|GONE|defer_loading", text)
    assert has_in_order(
        text,
        *("Example: {}", markup("web_search", {"query": "cats"}), "tool\n", "Cats", '"find"'),
        *("The tool now can", "cannot be shown", "user\nT\nWords"),
    )


def test_the_billing_header_is_no_part_of_the_prompt(agent):
    header = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"
    blocks = [{"type": "text", "text": text} for text in (header, "Be brief.")]
    plain = prompt(agent, MESSAGES, system="Be brief.")
    assert prompt(agent, MESSAGES, system=blocks) == plain
    assert prompt(agent, MESSAGES, system=f"{header}\nBe brief.") == plain
    assert prompt(agent, MESSAGES, system=blocks[:1]) == prompt(agent, MESSAGES)
    assert header in prompt(agent, MESSAGES, system=blocks[::-1])


def test_truncation_drops_the_oldest_exchanges_only_when_it_must(agent):
    def history(count):
        items = [{"role": "developer", "content": "RULES"}, {"role": "user", "content": "TASK"}]
        for number in range(count):
            items.append({"type": "function_call", "call_id": str(number), "name": f"f{number}"})
            items.append({"type": "function_call_output", "call_id": str(number), "output": "r"})
        return items

    def kept(count):
        """From the stored input, since the log cuts a long prompt."""
        fields = {"input": history(count), "truncation": "auto", "max_output_tokens": 2}
        path = f"{RESPONSES}/{agent.post(RESPONSES, **fields)['id']}/input_items"
        items = agent.http.get(path, params={"order": "asc", "limit": 100}).json()["data"]
        assert [item["content"][0]["text"] for item in items[:2]] == ["RULES", "TASK"]
        first = int(items[2]["call_id"])
        assert [int(i["call_id"]) for i in items[2:]] == sorted([*range(first, count)] * 2)
        return first

    assert "maximum context length" in agent.refusal(RESPONSES, input=history(40))["message"]
    assert kept(3) == 0
    firsts = [kept(count) for count in (40, 41, 42)]
    assert 0 < min(firsts) < 35 and len(set(firsts)) < 3  # a prefix lasts for several turns
    error = agent.refusal(RESPONSES, input="word " * 1000, truncation="auto")
    assert "maximum context length" in error["message"]
