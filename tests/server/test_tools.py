"""Tool calls in the three conversation APIs, through the official clients.

A small model calls a tool by itself only after examples, so the conversations begin with some.
"""

import json
from typing import Literal

import openai
import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.launch import HELLO, together
from tests.text.replies import named

CHAT = "/v1/chat/completions"


class Weather(BaseModel):
    city: Literal["Oslo", "Rome", "Paris", "Lima"]


SCHEMA = Weather.model_json_schema() | {"additionalProperties": False}
FUNCTIONS = [{"name": "weather", "parameters": SCHEMA}, {"name": "clock"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
EXAMPLES = [("Oslo", "Rome"), ("Lima", "Oslo"), ("Rome", "Lima")]
ASKED = ("Paris", "Oslo")
BOTH = [("weather", {"city": city}) for city in ASKED]


def question(cities):
    return {"role": "user", "content": f"Weather in {' and '.join(cities)}?"}


def markup(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def conversation():
    """As plain text, which all three APIs take."""
    messages = []
    for cities in EXAMPLES:
        calls = "\n".join(markup("weather", {"city": city}) for city in cities)
        messages += [question(cities), {"role": "assistant", "content": calls}]
    return [*messages, question(ASKED)]


def choices(client, **fields):
    """Their text and calls must be the same whole, streamed and accumulated."""
    request = {"model": "agent", "messages": conversation(), "tools": TOOLS, "max_tokens": 120}
    request |= fields

    def accumulate():
        with client.chat.completions.stream(**request) as stream:
            for event in stream:
                if event.type == "chunk":
                    ChatCompletionChunk.model_validate(event.chunk.to_dict())
            return stream.current_completion_snapshot

    whole, streamed = together(lambda: client.chat.completions.create(**request), accumulate)
    ChatCompletion.model_validate(whole.to_dict())

    def summary(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        return choice.message.content or "", calls, choice.finish_reason

    assert list(map(summary, whole.choices)) == list(map(summary, streamed.choices))
    return whole.choices


def chat(client, **fields):
    (choice,) = choices(client, **fields)
    return choice


def calls_of(choice):
    calls = choice.message.tool_calls or ()
    assert len({call.id for call in calls}) == len(calls)
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def last_prompt(server):
    return [line for line in server.log().splitlines() if "Request '" in line][-1]


@pytest.mark.parametrize(
    ("fields", "calls", "reason"),
    [
        ({}, BOTH, "tool_calls"),
        ({"tool_choice": "required"}, BOTH, "tool_calls"),
        ({"parallel_tool_calls": False}, BOTH[:1], "tool_calls"),
        ({"tool_choice": named("weather")}, BOTH[:1], "stop"),
        ({"tool_choice": named("clock")}, [("clock", {})], "stop"),
    ],
)
def test_chat(agent_openai, fields, calls, reason):
    choice = chat(agent_openai, **fields)
    assert (calls_of(choice), choice.finish_reason, choice.message.content) == (calls, reason, None)


def test_with_no_call_allowed_the_markup_is_text(agent, agent_openai):
    choice = chat(agent_openai, tool_choice="none", max_tokens=12)
    assert choice.message.content.startswith("<tool_call>") and not choice.message.tool_calls
    assert "The tools:" not in last_prompt(agent)


def test_the_model_may_answer_without_a_call(agent_openai):
    choice = chat(agent_openai, messages=HELLO)
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"


def test_a_call_that_has_begun_is_held_to_its_schema(agent_openai):
    only_lima = {"type": "object", "properties": {"town": {"const": "Lima"}}, "required": ["town"]}
    function = {"name": "weather", "parameters": only_lima | {"additionalProperties": False}}
    choice = chat(agent_openai, tools=[{"type": "function", "function": function}])
    assert calls_of(choice)[0] == ("weather", {"town": "Lima"})


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_must_be(agent, agent_openai):
    odd = SCHEMA | {"not": {"properties": {"city": {"pattern": "^(a|b)+c"}}}}
    function = {"name": "weather", "parameters": odd}
    tools = [{"type": "function", "function": function}]
    assert calls_of(chat(agent_openai, tools=tools))[0] == BOTH[0]
    request = {"messages": HELLO, "tools": tools, "stream": True}
    assert calls_of(chat(agent_openai, tools=tools, tool_choice=named("weather"))) == BOTH[:1]
    function["strict"] = True
    assert agent.refusal(CHAT, tool_choice="required", **request)["param"] == "tools"
    assert agent.refusal(CHAT, **request)["param"] == "tools"


@pytest.mark.parametrize("arguments", [{}, {"days": 12}, {"at": {"x": [1.5, {"y": "}"}]}}])
def test_streamed_arguments_join_to_the_whole(agent_openai, arguments):
    text = f"Let me look.\n{markup('clock', arguments)}"
    choice = chat(agent_openai, extra_body={"structured_outputs": {"choice": [text]}})
    assert (choice.message.content, calls_of(choice)) == ("Let me look.", [("clock", arguments)])


def test_each_sample_has_its_own_calls(agent_openai):
    samples = choices(agent_openai, n=2, temperature=1.5, seed=1, tool_choice=named("weather"))
    (first,), (second,) = (sample.message.tool_calls for sample in samples)
    assert first.id != second.id
    for call in first, second:
        Weather.model_validate_json(call.function.arguments)


@pytest.mark.parametrize(
    ("cut", "reason"), [({"max_tokens": 19}, "length"), ({"stop": "ris"}, "stop")]
)
def test_a_cut_call_is_not_offered_to_be_run(agent_openai, cut, reason):
    choice = chat(agent_openai, **cut)
    assert choice.finish_reason == reason
    with pytest.raises(json.JSONDecodeError):
        calls_of(choice)


def test_a_response_format_leaves_the_model_free_to_call(agent_openai):
    request = {"model": "agent", "response_format": Weather, "max_tokens": 120}
    request["tools"] = [openai.pydantic_function_tool(Weather, name="weather")]
    parse = agent_openai.chat.completions.parse
    calls = parse(messages=conversation(), **request).choices[0].message.tool_calls
    assert [call.function.parsed_arguments.city for call in calls] == list(ASKED)
    example = [question(["Rome"]), {"role": "assistant", "content": '{"city": "Rome"}'}]
    answer = parse(messages=[*example, question(["Lima"])], **request).choices[0].message
    assert (answer.parsed, answer.tool_calls) == (Weather(city="Lima"), None)


def test_a_call_follows_reasoning(agent_openai):
    thinking = {"reasoning_effort": "low", "extra_body": {"thinking_token_budget": 4}}
    choice = chat(agent_openai, messages=HELLO, tool_choice=named("clock"), **thinking)
    assert choice.message.reasoning and calls_of(choice) == [("clock", {})]


def test_a_result_is_fed_back(agent, agent_openai):
    message = chat(agent_openai, messages=HELLO, tool_choice=named("clock")).message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Noon"}
    chat(agent_openai, messages=[*HELLO, message, result], max_tokens=1)
    assert fed_back("Noon") in last_prompt(agent)


def fed_back(result):
    return repr(f"{markup('clock', {})}<|im_end|>\n<|im_start|>tool\n{result}<|im_end|>")[1:-1]


def test_forced_calls_need_no_known_format(client, smollm):
    fields = {"model": smollm, "messages": [question(["Paris"])], "temperature": 0}
    assert calls_of(chat(client, tool_choice=named("weather"), **fields)) == BOTH[:1]
    choice = chat(client, tool_choice="required", parallel_tool_calls=False, **fields)
    assert (len(calls_of(choice)), choice.finish_reason) == (1, "tool_calls")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": named("calendar")}, "tool_choice"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tool_choice": "required", "structured_outputs": {"regex": "a"}}, "structured_outputs"),
    ],
)
def test_refusals(agent, fields, param):
    request = {"messages": HELLO, "tools": TOOLS, "stream": True} | fields
    assert agent.refusal(CHAT, **request)["param"] == param


FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
CLOCK = {"type": "function", "name": "clock"}


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        ({}, BOTH),
        ({"tool_choice": "required", "parallel_tool_calls": False}, BOTH[:1]),
        ({"tool_choice": CLOCK}, [("clock", {})]),
        (
            {
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [CLOCK]},
                "parallel_tool_calls": False,
            },
            [("clock", {})],
        ),
    ],
)
def test_responses(agent_openai, fields, calls):
    request = {"model": "agent", "input": conversation(), "tools": FLAT_TOOLS, **fields}
    create = agent_openai.responses.create

    def accumulate():
        with agent_openai.responses.stream(**request) as stream:
            return stream.get_final_response()

    whole, events, accumulated = together(
        lambda: create(**request), lambda: list(create(**request, stream=True)), accumulate
    )
    Response.model_validate(whole.to_dict())
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    for response in (whole, accumulated):
        assert [(item.name, json.loads(item.arguments)) for item in response.output] == calls
        assert {response.status, *(item.status for item in response.output)} == {"completed"}
    pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(pieces) == "".join(item.arguments for item in whole.output)


def test_responses_take_a_result_by_id_or_with_the_items(agent, agent_openai):
    create, request = agent_openai.responses.create, {"model": "agent", "tools": FLAT_TOOLS}
    first = create(input=HELLO, tool_choice=CLOCK, **request)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id}
    request["max_output_tokens"] = 1
    create(input=[result | {"output": "Noon"}], previous_response_id=first.id, **request)
    assert fed_back("Noon") in last_prompt(agent)
    create(input=[*HELLO, *first.output, result | {"output": "Dusk"}], **request)
    assert fed_back("Dusk") in last_prompt(agent)


MESSAGES = {
    "model": "agent",
    "max_tokens": 120,
    "tools": [{"name": "weather", "input_schema": SCHEMA}, {"name": "clock", "input_schema": {}}],
}


@pytest.mark.parametrize(
    ("choice", "calls"),
    [
        ({"type": "auto"}, BOTH),
        ({"type": "any", "disable_parallel_tool_use": True}, BOTH[:1]),
        ({"type": "tool", "name": "clock"}, [("clock", {})]),
    ],
)
def test_messages(agent_anthropic, choice, calls):
    request = MESSAGES | {"messages": conversation(), "tool_choice": choice}

    def accumulate():
        with agent_anthropic.messages.stream(**request) as stream:
            return stream.get_final_message()

    whole, streamed = together(lambda: agent_anthropic.messages.create(**request), accumulate)
    Message.model_validate(whole.to_dict())
    for message in (whole, streamed):
        assert [(block.name, block.input) for block in message.content] == calls
        assert message.stop_reason == "tool_use"


def test_messages_with_a_cut_call_or_none(agent_anthropic):
    request = MESSAGES | {"messages": conversation(), "max_tokens": 19}
    cut = agent_anthropic.messages.create(**request)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    (block,) = agent_anthropic.messages.create(**request, tool_choice={"type": "none"}).content
    assert block.type == "text"


@pytest.mark.parametrize(
    ("stop", "ending"), [("</tool_call>", ("tool_use", None)), ("ris", ("stop_sequence", "ris"))]
)
def test_a_stop_sequence_keeps_only_a_cut_call_from_being_run(agent_anthropic, stop, ending):
    request = MESSAGES | {"messages": conversation(), "stop_sequences": [stop]}
    message = agent_anthropic.messages.create(**request)
    assert (message.stop_reason, message.stop_sequence) == ending


def test_messages_take_a_result(agent, agent_anthropic):
    create = agent_anthropic.messages.create
    blocks = create(
        **MESSAGES, messages=HELLO, tool_choice={"type": "tool", "name": "clock"}
    ).content
    result = {"type": "tool_result", "tool_use_id": blocks[0].id, "content": "No", "is_error": True}
    history = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    create(**MESSAGES | {"max_tokens": 1}, messages=HELLO + history)
    assert fed_back("Error: No") in last_prompt(agent)
