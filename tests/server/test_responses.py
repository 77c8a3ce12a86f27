"""Responses, through the official client."""

import openai
import psutil
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.launch import HELLO, TOY_FLAGS, serving, wait_for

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


def test_with_the_store_off_only_what_needs_it_is_refused(smollm, tmp_path):
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "0"}
    with serving(tmp_path, smollm, *TOY_FLAGS, "--max-model-len=64", env=env) as server:
        response = server.post("/v1/responses", input="Hi", store=True, max_output_tokens=1)
        assert response["store"] is False and "`store` has no effect" in server.log()
        assert server.http.get(f"/v1/responses/{response['id']}").status_code == 404
        for field in {"background": True}, {"previous_response_id": "x"}, {"input": [{"id": "x"}]}:
            error = server.refusal("/v1/responses", **{"input": "Hi"} | field)
            assert error["param"] in field and "--enable-responses-store" in error["message"]


def test_with_no_key_an_id_that_others_could_guess_is_stored_only_on_request(server):
    def is_stored(**fields):
        response = server.post("/v1/responses", input="Hi", max_output_tokens=1, **fields)
        return server.http.get(f"/v1/responses/{response['id']}").status_code == 200

    assert is_stored() and not is_stored(request_id="1") and is_stored(request_id="2", store=True)


def test_items_are_referred_to_counted_listed_and_deleted(stored, tight):
    request = {"model": "tight", "max_output_tokens": 2, "temperature": 0}
    first = stored.create(input=QUESTION, **request)
    spelled = [*HELLO, {"role": "assistant", "content": first.output_text}, *HELLO]
    referring = [*HELLO, {"type": "item_reference", "id": first.output[0].id}, *HELLO]
    second = stored.create(input=referring, **request)
    counts = [
        stored.input_tokens.count(input=spelled).input_tokens,
        stored.input_tokens.count(input=[*HELLO, {"id": first.output[0].id}, *HELLO]).input_tokens,
        stored.input_tokens.count(input=QUESTION, previous_response_id=first.id).input_tokens,
    ]
    assert counts == [second.usage.input_tokens] * 3

    ResponseItemList.model_validate(stored.input_items.list(second.id).to_dict())
    listed = stored.input_items.list(second.id, limit=2, order="asc")
    assert [item.content[0].text for item in listed] == [m["content"] for m in spelled]

    other = {"authorization": "Bearer other"}
    assert (
        tight.http.post("/v1/responses", json={"input": referring}, headers=other).status_code
        == 404
    )
    assert tight.http.delete(f"/v1/responses/{first.id}", headers=other).status_code == 404
    stored.delete(first.id)
    for use in stored.retrieve, stored.delete, lambda _: stored.create(input=referring, **request):
        with pytest.raises(openai.NotFoundError):
            use(first.id)


def test_any_item_that_was_taken_can_be_listed(toy):
    items = [{"type": "reasoning", "role": "assistant", "content": "Hm"}, *HELLO]
    name = toy.post("/v1/responses", input=items)["id"]
    listed = toy.http.get(f"/v1/responses/{name}/input_items").json()["data"]
    assert [item["type"] for item in listed] == ["message", "reasoning"]


def test_a_deleted_background_response_ends_and_stays_gone(stored, tight):
    response = stored.create(input="Hi", background=True, extra_body={"ignore_eos": True})
    stored.delete(response.id)
    wait_for(tight.is_idle)
    assert tight.http.get(f"/v1/responses/{response.id}").status_code == 404


def test_a_short_request_cannot_name_more_than_a_body_holds(toy):
    padding = [{"type": "reasoning", "encrypted_content": "x" * 9 * 2**20}, *HELLO]
    request = {"input": padding, "max_output_tokens": 1}
    first = toy.post("/v1/responses", **request)
    second = toy.post("/v1/responses", **request, previous_response_id=first["id"])
    error = toy.refusal("/v1/responses", input="Hi", previous_response_id=second["id"])
    assert "16,777,216 bytes" in error["message"]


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
    first = toy.post("/v1/responses", input="Hi", **padding)
    referring = [*HELLO, {"id": first["output"][0]["id"]}]
    ids = [first["id"]]
    ids += [toy.post("/v1/responses", input=referring, **padding)["id"] for _ in range(4)]
    assert [toy.http.get(f"/v1/responses/{id}").status_code for id in ids[:2]] == [404, 200]
    toy.post("/v1/responses/input_tokens", input=referring)  # an item that is in use stays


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
