"""Reasoning in the three conversation APIs. The model never ends it, so a budget does."""

import pytest
from anthropic.types import Message
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.launch import HELLO

CHAT = "/v1/chat/completions"
BUDGET = 4
ANSWER = {"structured_outputs": {"choice": ["It is Paris."]}}
THINKING = {"reasoning_effort": "low", "thinking_token_budget": BUDGET, "max_tokens": 40, **ANSWER}


@pytest.fixture(scope="module")
def thought(agent):
    """The first tokens that the model writes after <think>, from a route that parses nothing."""
    prompt = agent.post("/tokenize", messages=HELLO, reasoning_effort="low")["tokens"]
    assert agent.post("/detokenize", tokens=prompt)["prompt"].endswith("<think>\n")
    text = agent.complete(prompt, max_tokens=BUDGET - 1)["text"]  # the line break counts
    assert text.strip()
    return text.strip("\n")


def deltas(server, **request):
    events = server.events(CHAT, **{"messages": HELLO} | request)
    return [event["choices"][0]["delta"] for event in events]


def joined(deltas, field):
    return "".join(delta.get(field, "") for delta in deltas)


def test_the_parsers_are_chosen_from_the_template(agent, server):
    assert "'<think>' and '</think>'" in agent.log() and "hermes" in agent.log()
    assert "<think>" not in server.log()


def test_chat(agent, agent_openai, thought):
    message = agent.chat(**THINKING)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (thought, "It is Paris.")
    streamed = deltas(agent, **THINKING)
    assert (joined(streamed, "reasoning"), joined(streamed, "content")) == (thought, "It is Paris.")
    request = {"model": "agent", "messages": HELLO, "extra_body": THINKING}
    with agent_openai.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.reasoning == thought


def test_reasoning_can_be_left_out(agent):
    hidden = THINKING | {"include_reasoning": False}
    message = agent.chat(**hidden)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (None, "It is Paris.")
    streamed = deltas(agent, **hidden)
    assert (joined(streamed, "reasoning"), joined(streamed, "content")) == ("", "It is Paris.")
    hidden |= {"logprobs": True, "return_token_ids": True}
    chunks = agent.events("/v1/chat/completions", messages=HELLO, **hidden)
    for (choice,) in (reply["choices"] for reply in [agent.chat(**hidden), *chunks]):
        assert choice["logprobs"] is None and choice.get("token_ids") is None


def test_a_reply_cut_while_reasoning_has_no_content(agent, thought):
    (choice,) = agent.chat(reasoning_effort="low", max_tokens=BUDGET - 1)["choices"]
    assert (choice["message"]["content"], choice["message"]["reasoning"]) == (None, thought)
    assert "tool_calls" not in choice["message"]
    assert choice["finish_reason"] == "length"


def test_a_reply_that_never_reasons_is_all_content(agent):
    message = agent.chat()["choices"][0]["message"]
    assert "Paris" in message["content"] and message["reasoning"] is None


def test_no_effort_ends_reasoning_that_a_template_always_opens(agent):
    template = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    fields = {"chat_template": template + "<think>{# </think> #}", "max_tokens": 8}
    assert agent.chat(**fields)["choices"][0]["message"]["reasoning"]
    message = agent.chat(reasoning_effort="none", **fields, **ANSWER)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (None, "It is Paris.")


def test_responses(agent, agent_openai, thought):
    request = {"model": "agent", "input": HELLO, "reasoning": {"effort": "low"}, "top_logprobs": 1}
    request["extra_body"] = {"thinking_token_budget": BUDGET, **ANSWER}
    whole = agent_openai.responses.create(**request)
    Response.model_validate(whole.to_dict())
    events = list(agent_openai.responses.create(**request, stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    with agent_openai.responses.stream(**request) as stream:
        accumulated = stream.get_final_response()
    for response in (whole, events[-1].response, accumulated):
        reasoning, message = response.output
        assert (reasoning.content[0].text, response.output_text) == (thought, "It is Paris.")
        scored = [entry.token for entry in message.content[0].logprobs]
        assert "".join(scored) == "It is Paris.<|im_end|>"
        usage = response.usage
        assert usage.output_tokens_details.reasoning_tokens == usage.output_tokens - len(scored)
    assert thought == "".join(e.delta for e in events if e.type == "response.reasoning_text.delta")

    agent_openai.responses.create(
        model="agent", input="Sure?", previous_response_id=whole.id, max_output_tokens=1
    )
    assert repr(f"<think>{thought}</think>\nIt is Paris.<|im_end|>")[1:-1] in agent.log()


def test_messages(agent_anthropic, thought):
    schema = {"type": "json_schema", "schema": {"const": "Paris"}}
    thinking = {"type": "enabled", "budget_tokens": BUDGET}
    request = {"model": "agent", "messages": HELLO, "max_tokens": 40, "thinking": thinking}
    request["output_config"] = {"format": schema}
    whole = agent_anthropic.messages.create(**request)
    Message.model_validate(whole.to_dict())
    with agent_anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        reasoning, answer = message.content
        assert (reasoning.thinking, answer.text) == (thought, '"Paris"')
        assert message.stop_reason == "end_turn"
    thinking["display"] = "omitted"
    assert [block.type for block in agent_anthropic.messages.create(**request).content] == ["text"]
