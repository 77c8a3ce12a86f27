"""Responses, through the official client."""

import openai
import psutil
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.launch import HELLO, wait_for

QUESTION = HELLO[0]["content"]


@pytest.fixture(scope="module")
def stored(tight):
    with openai.OpenAI(base_url=f"{tight.url}/v1", api_key=tight.key, max_retries=0) as client:
        yield client.responses


def test_whole_and_streamed(client, smollm):
    request = {"model": smollm, "input": QUESTION, "temperature": 0, "top_logprobs": 2}
    whole = client.responses.create(**request)
    Response.model_validate(whole.to_dict())
    assert (whole.status, whole.output_text) == ("completed", "The capital of France is Paris.")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (37, 8)
    assert [len(token.top_logprobs) for token in whole.output[0].content[0].logprobs] == [2] * 8

    events = list(client.responses.create(**request, stream=True))
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == events[-1].response.output_text == whole.output_text
    with client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_text == whole.output_text


def test_a_cut_response_is_incomplete(client, smollm):
    cut = client.responses.create(model=smollm, input=QUESTION, max_output_tokens=2, temperature=0)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_items_count_as_their_chat_equivalent(client, server, smollm):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {"type": "reasoning", "id": "r1", "summary": []},
        {"type": "function_call", "call_id": "c1", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "Paris"},
    ]
    as_chat = [{"role": "system", "content": "Be brief."}, *HELLO]
    as_chat += [{"role": "assistant", "content": ""}, {"role": "tool", "content": "Paris"}]
    response = client.responses.create(
        model=smollm, input=items, instructions="Be brief.", max_output_tokens=1
    )
    assert response.usage.input_tokens == server.post("/tokenize", messages=as_chat)["count"]


@pytest.mark.parametrize(
    "field", [{"store": True}, {"background": True}, {"previous_response_id": "x"}]
)
def test_storage_is_refused_unless_enabled(server, field):
    error = server.refusal("/v1/responses", input="Hi", **field)
    assert error["param"] in field and "--enable-responses-store" in error["message"]


def test_a_stored_response_can_be_fetched_and_continued(stored, tight):
    first = stored.create(model="tight", input=QUESTION, temperature=0)
    assert stored.retrieve(first.id) == first
    second = stored.create(
        model="tight",
        input="And Spain?",
        previous_response_id=first.id,
        max_output_tokens=1,
        store=False,
    )
    history = [*HELLO, {"role": "assistant", "content": first.output_text}]
    history += [{"role": "user", "content": "And Spain?"}]
    assert second.usage.input_tokens == tight.post("/tokenize", messages=history)["count"]
    with pytest.raises(openai.NotFoundError):
        stored.retrieve(second.id)


def test_background_responses_finish_or_are_cancelled(stored, tight):
    request = {"model": "tight", "input": QUESTION, "temperature": 0, "background": True}
    short = stored.create(**request)
    long = stored.create(**request, extra_body={"ignore_eos": True})
    assert (short.status, stored.cancel(long.id).status) == ("in_progress", "cancelled")
    wait_for(lambda: stored.retrieve(short.id).status == "completed")
    assert "Paris" in stored.retrieve(short.id).output_text
    wait_for(tight.is_idle)
    assert stored.retrieve(long.id).status == "cancelled"
    error = tight.refusal("/v1/responses", input="Go on", previous_response_id=long.id)
    assert error["param"] == "previous_response_id" and "cancelled" in error["message"]


def test_old_responses_make_way_for_new_ones(toy):
    padding = {"metadata": {"padding": "x" * 15 * 2**20}, "max_output_tokens": 1}
    ids = [toy.post("/v1/responses", input="Hi", **padding)["id"] for _ in range(5)]
    assert [toy.http.get(f"/v1/responses/{id}").status_code for id in ids[:2]] == [404, 200]


def test_stored_responses_take_about_their_size_as_json(toy):
    """Parsed, these would take 13 MB each."""
    tool = {"type": "function", "name": "f", "parameters": {"examples": [[]] * 190_000}}
    body = {"input": "Hi", "tools": [tool], "tool_choice": "none", "max_output_tokens": 1}

    def memory_after(count):
        for _ in range(count):
            assert toy.http.post("/v1/responses", json=body).status_code == 200
        return psutil.Process(toy.process.pid).memory_info().rss

    before = memory_after(3)
    assert memory_after(10) - before < 60e6
