"""Messages, through the official client."""

import anthropic
import pytest
from anthropic.types import Message

from tests.server.launch import HELLO

GREEDY = {"extra_body": {"temperature": 0}}
REQUEST = {"model": "tight", "messages": HELLO, "max_tokens": 20, **GREEDY}
SEARCH = {"name": "web_search", "type": "web_search_20250305"}


@pytest.fixture(scope="module")
def messages(tight):
    with anthropic.Anthropic(base_url=tight.url, api_key=tight.key, max_retries=0) as client:
        yield client.messages


def all_input(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_whole_and_streamed(messages):
    whole = messages.create(**REQUEST)
    Message.model_validate(whole.to_dict())
    with messages.stream(**REQUEST) as stream:
        text = "".join(stream.text_stream)
        streamed = stream.get_final_message()
    assert whole.content[0].text == text == "The capital of France is Paris."
    for message in (whole, streamed):
        usage = message.usage
        assert (message.stop_reason, usage.output_tokens) == ("end_turn", 8)
        assert all_input(usage) == 37


def test_stop_reasons(messages):
    stopped = messages.create(**REQUEST, stop_sequences=[" France"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " France")
    assert stopped.content[0].text == "The capital of"
    assert messages.create(**REQUEST | {"max_tokens": 2}).stop_reason == "max_tokens"


def test_a_final_assistant_message_is_continued(messages):
    prefilled = [*HELLO, {"role": "assistant", "content": "The capital of"}]
    assert (
        messages.create(**REQUEST | {"messages": prefilled}).content[0].text == " France is Paris."
    )


def test_a_history_counts_as_its_chat_equivalent(messages, tight):
    call = {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Paris"}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "Sunny"}
    history = [
        *HELLO,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result, {"type": "text", "text": "Thanks"}]},
    ]
    as_chat = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": ""},
        {"role": "tool", "content": "Sunny"},
        {"role": "user", "content": "Thanks"},
    ]
    request = {
        "model": "tight",
        "messages": history,
        "system": [{"type": "text", "text": "Be brief."}],
    }
    count = messages.count_tokens(**request).input_tokens
    assert count == tight.post("/tokenize", messages=as_chat)["count"]
    usage = messages.create(**request, max_tokens=1, thinking={"type": "disabled"}).usage
    assert all_input(usage) == count


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "web_search_20250305"),
        ({"extra_body": {"thread": {"type": "continue", "previous_message_id": "m"}}}, "thread"),
        ({"container": "c"}, "container"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ({"messages": [], "system": "Hi"}, "messages"),
        ({"max_tokens": 1000}, "maximum context length"),
    ],
)
def test_refusals_have_anthropics_shape(messages, change, named):
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**REQUEST | change)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert named in body["error"]["message"]
