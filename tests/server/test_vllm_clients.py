"""What clients that were written for vLLM read from replies, and the routes that only it has."""

import json

import pytest

from tests.server.launch import HELLO, run, together, wait_for

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"


def test_null_fields_can_be_read(client, smollm):
    reply = client.completions.create(model=smollm, prompt="Hi", max_tokens=1)
    [choice] = reply.choices
    assert choice.prompt_logprobs is choice.token_ids is choice.prompt_token_ids is None
    assert reply.kv_transfer_params is None and reply.system_fingerprint.startswith("paceline-")
    chat = {"model": smollm, "messages": HELLO, "max_tokens": 1}
    reply = client.chat.completions.create(**chat)
    assert reply.prompt_logprobs is reply.prompt_text is reply.choices[0].token_ids is None
    first, *_, last = client.chat.completions.create(**chat, stream=True)
    assert first.prompt_token_ids is last.choices[0].stop_reason is None
    assert last.system_fingerprint == reply.system_fingerprint


def test_a_response_states_the_settings_that_it_had(client, smollm):
    reply = client.responses.create(model=smollm, input="Hi", max_output_tokens=1, top_p=0.5)
    assert (reply.temperature, reply.top_p, reply.presence_penalty) == (1, 0.5, 0)
    assert (
        reply.input_messages is None and reply.usage.output_tokens_details.tool_output_tokens == 0
    )


def test_the_drawn_token_heads_the_alternatives(server):
    likeliest = server.chat(max_tokens=1, logprobs=True, top_logprobs=3)
    forced = server.chat(max_tokens=1, logprobs=True, top_logprobs=3, allowed_token_ids=[900])
    [top], [drawn] = (reply["choices"][0]["logprobs"]["content"] for reply in (likeliest, forced))
    names = [[one["token"] for one in entry["top_logprobs"]] for entry in (top, drawn)]
    assert names[1] == [drawn["token"], *names[0][:2]] and drawn["token"] not in names[0]


def test_an_echo_beside_token_ids_is_only_those(server):
    fields = {"max_tokens": 2, "logprobs": 0, "return_token_ids": True}
    plain, echoed = (server.complete("One two", echo=echo, **fields) for echo in (False, True))
    assert echoed["text"] == plain["text"] and len(echoed["logprobs"]["tokens"]) == 2
    assert len(echoed["prompt_logprobs"]) == len(echoed["prompt_token_ids"]) == 2


def test_a_batch_of_chats_and_an_invocation(server):
    chats = [HELLO, [{"role": "user", "content": "Name a colour."}]]
    fields = {"temperature": 0, "max_tokens": 6}
    alone = [server.post("/invocations", messages=chat, **fields) for chat in chats]
    batch = server.post(f"{CHAT}/batch", messages=chats, **fields)
    assert batch["choices"] == [one["choices"][0] | {"index": i} for i, one in enumerate(alone)]
    assert batch["usage"]["total_tokens"] == sum(one["usage"]["total_tokens"] for one in alone)
    assert "`prompt`" in server.refusal("/invocations", input="Hi")["message"]


def test_what_a_batch_repeats_for_each_chat_is_bounded(toy):
    shared = {"chat_template_kwargs": {"notes": "x" * 2**20}, "max_tokens": 1}
    error = toy.refusal(f"{CHAT}/batch", messages=[HELLO] * 17, **shared)
    assert "once for each conversation" in error["message"]


def test_a_streamed_response_repeats_its_format(toy):
    """Clients parse the text of a stream by the format that its last event states."""
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"const": 1}, "strict": True}}
    body = {"input": "Hi", "text": text, "stream": True}
    last = toy.http.post("/v1/responses", json=body).text.rpartition("data: ")[2]
    assert json.loads(last)["response"]["text"] == text


def test_a_rendered_request_generates_the_same(tight):
    fields = {"max_tokens": 6, "seed": 3, "return_token_ids": True, "cache_salt": "mine"}
    fields["structured_outputs"] = {"regex": "[0-9]+"}
    prompts = {"prompt": ["One", "Two three"], "truncate_prompt_tokens": 2}
    for path, body in (CHAT, {"messages": HELLO}), (COMPLETIONS, prompts):
        rendered = tight.post(f"{path}/render", **body, **fields)
        rendered = rendered if isinstance(rendered, list) else [rendered]
        expected = [one["token_ids"] for one in tight.post(path, **body, **fields)["choices"]]
        assert [
            tight.post(GENERATE, **one)["choices"][0]["token_ids"] for one in rendered
        ] == expected
        assert rendered[0]["cache_salt"] == "mine"
    wait_for(tight.is_idle)


@pytest.mark.parametrize("fields", [{}, {"use_beam_search": True}])
def test_only_its_own_key_aborts_a_request(tight, fields):
    def abort():
        path, body = "/inference/v1/abort_requests", {"request_ids": ["cmpl-mine"]}
        wait_for(lambda: tight.http.get("/load").json()["server_load"])
        assert tight.http.post(
            path, json=body, headers={"authorization": "Bearer other"}
        ).is_success
        count = tight.metric("generation_tokens_total")
        wait_for(lambda: tight.metric("generation_tokens_total") > count + 2, 30)
        assert tight.http.post(path, json=body).is_success

    fields = fields | {"max_tokens": 400, "ignore_eos": True, "request_id": "mine"}
    choice, _ = together(lambda: tight.complete("Hi", **fields), abort)
    assert choice["finish_reason"] == "abort"
    wait_for(tight.is_idle)


def test_beam_search(server):
    fields = {"use_beam_search": True, "max_tokens": 3, "temperature": 0}
    assert server.complete("One, two,", **fields) == server.complete("One, two,", max_tokens=3)
    reply = server.chat(n=2, **fields)
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert texts[0] == "The capital of" != texts[1] and reply["usage"]["completion_tokens"] == 6
    for name, value in ("n", 11), ("stop", "."), ("logprobs", 0):
        assert server.refusal(COMPLETIONS, prompt="Hi", **fields, **{name: value})["param"] == name
    wait_for(server.is_idle)


def test_bench_serve_saves_what_it_measured(server, smollm, tmp_path):
    def bench(*flags):
        common = "--base-url", server.url, "--num-prompts=3", "--result-dir", tmp_path / "new"
        done = run("bench", "serve", *common, "--result-filename=r.json", "--save-detailed", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads((tmp_path / "new" / "r.json").read_text())

    (tmp_path / "mine.jsonl").write_text(json.dumps({"prompt": HELLO[0]["content"]}))
    saved = bench(
        *("--dataset-name=custom", "--dataset-path", tmp_path / "mine.jsonl", "--api-key=hidden"),
        *("--percentile-metrics=e2el", "--metadata", "gpu=none", "--custom-output-len=3"),
        *("--extra-body", '{"temperature": 0}'),
    )
    assert saved["generated_texts"] == ["The capital of"] * 3
    assert (saved["model_id"], saved["gpu"], saved["request_rate"]) == (smollm, "none", "inf")
    assert "p99_e2el_ms" in saved and "mean_ttft_ms" not in saved and "hidden" not in str(saved)

    hits = server.metric("prefix_cache_hits_total")
    sizes = {"prefix-len": 80, "suffix-len": 4, "num-prefixes": 1, "output-len": 1}
    flags = [f"--prefix-repetition-{name}={size}" for name, size in sizes.items()]
    assert bench("--dataset-name=prefix_repetition", *flags)["input_lens"] == [84] * 3
    assert server.metric("prefix_cache_hits_total") >= hits + 2 * 64
