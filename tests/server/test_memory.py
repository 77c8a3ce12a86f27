"""Heavy requests to a server whose processes may each have 2 GiB of data."""

import json
import resource

import pytest

from tests.server.launch import HELLO, TOY_FLAGS, serving, together, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RARE = "\U00020000"  # four bytes, and as many tokens


@pytest.fixture(scope="module")
def capped(smollm, tmp_path_factory):
    flags = [*TOY_FLAGS, "--kv-cache-memory-bytes=64M", "--max-engine-restarts=0"]
    usual = resource.getrlimit(resource.RLIMIT_DATA)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, usual[1]))

    with serving(tmp_path_factory.mktemp("capped"), smollm, *flags, preexec_fn=cap) as server:
        yield server
        assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("fields", "num_choices"),
    [
        ({"n": 1024, "vllm_xargs": {"x": "x" * 10**6}}, 1024),
        ({"n": 128, "vllm_xargs": {"x": [[300]] * 190_000}}, 128),
        ({"prompt": ["Hi"] * 256, "vllm_xargs": {"x": [[300]] * 190_000}}, 256),
    ],
    ids=["long text", "long list", "many prompts"],
)
def test_samples_and_prompts_share_their_settings(capped, fields, num_choices):
    reply = capped.post(COMPLETIONS, **{"prompt": "Hi", "max_tokens": 1} | fields)
    assert [choice["index"] for choice in reply["choices"]] == list(range(num_choices))


def test_shared_settings_reach_every_sample(capped):
    fields = {"prompt": ["Hi", "Ho"], "n": 3, "max_tokens": 1, "return_token_ids": True}
    fields |= {"allowed_token_ids": [70, 71], "logit_bias": {"71": 100}}
    choices = capped.post(COMPLETIONS, **fields)["choices"]
    assert [choice["token_ids"] for choice in choices] == [[71]] * 6
    prompts = [capped.tokens("Hi")] * 3 + [capped.tokens("Ho")] * 3
    assert [choice["prompt_token_ids"] for choice in choices] == prompts


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        (
            {"prompt": ["Hi"] * 1024, "structured_outputs": {"regex": "a" * 70_000}},
            "structured_outputs",
            "1024 sequences",
        ),
        ({"n": 512, "prompt": [[5] * 8000] * 2, "max_tokens": 100}, "max_tokens", "memory"),
        ({"n": 1024, "max_tokens": 8000, "logprobs": 20}, "max_tokens", "memory"),
        ({"bad_words": [RARE * 200 + str(i) for i in range(128)]}, "bad_words", "16384"),
        ({"prompt": ["1" * 8000] * 24, "prompt_logprobs": 20}, "prompt_logprobs", "4,032,000"),
        ({"prompt": RARE * 10**6, "truncate_prompt_tokens": 5}, "prompt", "memory"),
    ],
    ids=["grammar", "prompts", "logprobs", "bad words", "prompt logprobs", "tokenizing"],
)
def test_limits_count_prompts_samples_and_lists_together(capped, fields, param, complaint):
    error = capped.refusal(COMPLETIONS, **{"prompt": "Hi", "max_tokens": 1} | fields)
    assert error["param"] == param and complaint in error["message"]


def test_an_echo_counts_once_for_each_sample(capped):
    messages = [*HELLO, {"role": "assistant", "content": "word " * 20_000}]
    fields = {"n": 1024, "max_tokens": 1, "truncate_prompt_tokens": 5, "echo": True}
    error = capped.refusal(CHAT, messages=messages, continue_final_message=True, **fields)
    assert "memory" in error["message"]


def test_the_limit_on_prompt_logprobs_counts_tokens(capped):
    """Counted in characters, these would be 21 * 24 * 8,192 scores."""
    fields = {"prompt": ["word " * 2000] * 24, "truncate_prompt_tokens": 3, "max_tokens": 1}
    choices = capped.post(COMPLETIONS, prompt_logprobs=20, **fields)["choices"]
    assert [len(choice["prompt_logprobs"]) for choice in choices] == [3] * 24


def test_oversize_prompts_are_refused_without_being_tokenized(capped):
    text = RARE * 10**6
    calls = [lambda: capped.refusal(COMPLETIONS, prompt=text)] * 4
    calls += [lambda: capped.refusal(CHAT, messages=[{"role": "user", "content": text}])] * 2
    assert all("maximum context length" in error["message"] for error in together(*calls))


def test_a_large_request_waits_for_memory_and_small_ones_pass_it(capped):
    # Each reserves 115 MB of the 201 that large requests share.
    large = {"prompt": "Hi", "n": 36, "max_tokens": 8000, "logprobs": 20}

    def load():
        return capped.http.get("/load").json()["server_load"]

    def second():
        return capped.post(COMPLETIONS, **large, logit_bias={"2": 100})  # which ends at once

    def leave_first():
        wait_for(lambda: load() == 2)
        capped.complete("Hi", max_tokens=1)
        assert load() == 2 and capped.metric("request_params_n_sum") == samples_before + 1
        first.close()

    samples_before = capped.metric("request_params_n_sum")
    endless = large | {"ignore_eos": True, "stream": True}
    with capped.http.stream("POST", COMPLETIONS, json=endless) as first:
        assert first.status_code == 200
        reply, _ = together(second, leave_first)
    assert len(reply["choices"]) == 36
    wait_for(capped.is_idle)


@pytest.mark.parametrize("path", [CHAT, "/v1/responses"])
def test_a_reply_in_many_parts_is_the_same_as_its_stream(capped, path):
    fields = {"top_logprobs": 20, "max_tokens": 200, "ignore_eos": True, "seed": 1}
    fields |= {"messages": HELLO, "logprobs": True} if path == CHAT else {"input": "Hi \0"}
    reply = capped.http.post(path, json=fields)
    assert "content-length" not in reply.headers
    lines = capped.http.post(path, json=fields | {"stream": True}).text.split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    if path == CHAT:
        whole = reply.json()["choices"][0]["logprobs"]["content"]
        streamed = [t for e in events[1:] for t in e["choices"][0]["logprobs"]["content"]]
    else:
        whole = reply.json()["output"][0]["content"][0]["logprobs"]
        streamed = [t for e in events if e["type"].endswith("text.delta") for t in e["logprobs"]]
    assert [len(token["top_logprobs"]) for token in whole] == [20] * 200
    assert whole == streamed
