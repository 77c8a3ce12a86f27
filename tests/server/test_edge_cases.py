"""Kinds of input that have broken other engines. A stream runs alongside all of them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.server.launch import HELLO, wait_for

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
COUNTING = "one two three one two three one two three"


@pytest.fixture(scope="module", autouse=True)
def neighbour(server):
    """Repeats one request until the module is done, and checks that its text never changes."""

    def ask():
        events = server.events(COMPLETIONS, prompt="Once upon a time", max_tokens=24, seed=1)
        return "".join(event["choices"][0]["text"] for event in events)

    def repeat():
        texts = {ask()}
        while not done.is_set():
            texts.add(ask())
        return texts

    alone, done = ask(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        texts = pool.submit(repeat)
        yield
        done.set()
    assert texts.result() == {alone} == {ask()}


def both_ways(server, prompt, **body):
    """The text and finish reason, which must be the same streamed and whole."""
    whole = server.complete(prompt, **body)
    chunks = [
        e["choices"][0] for e in server.events(COMPLETIONS, prompt=prompt, temperature=0, **body)
    ]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert chunks[-1]["finish_reason"] == whole["finish_reason"]
    return whole["text"], whole["finish_reason"]


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-30},
        {"top_p": 1e-4},
        {"top_p": 5e-324},
        {"temperature": 0, "top_k": 2**62},
    ],
)
def test_extreme_numbers_give_the_greedy_text(server, extreme):
    greedy = server.complete("The sea is", max_tokens=4)["text"]
    assert (
        server.complete("The sea is", max_tokens=4, **{"temperature": 1} | extreme)["text"]
        == greedy
    )


@pytest.mark.parametrize("value", ["1e999", "NaN", '"nan"', '"-inf"', "9" * 400, "-" + "9" * 30])
def test_numbers_that_no_field_can_hold(server, value):
    names = "temperature top_p top_k min_p seed n max_tokens min_tokens logprobs prompt_logprobs "
    names += "presence_penalty frequency_penalty repetition_penalty priority truncate_prompt_tokens"
    for name in names.split():
        reply = server.http.post(COMPLETIONS, content=f'{{"prompt": "Hi", "{name}": {value}}}')
        assert reply.status_code == 400, name


@pytest.mark.parametrize("bad", [-1, 49152, 2**70])
def test_ids_outside_the_vocabulary(server, bad):
    for name in ("logit_bias", "logprob_token_ids", "allowed_token_ids", "stop_token_ids"):
        field = {name: {str(bad): 1} if name == "logit_bias" else [5, bad]}
        assert server.refusal(COMPLETIONS, prompt="Hi", logprobs=1, **field)["param"] == name
        assert server.refusal(CHAT, messages=HELLO, logprobs=True, **field)["param"] == name
        assert server.refusal(GENERATE, token_ids=[5], sampling_params=field)["param"] == name
    assert server.refusal(COMPLETIONS, prompt=[5, bad])["param"] == "prompt"
    assert server.refusal(COMPLETIONS, prompt=[[5], [bad]], stream=True)["param"] == "prompt"
    assert server.refusal(GENERATE, token_ids=[bad])["param"] == "token_ids"
    assert server.refusal("/detokenize", tokens=[bad])["param"] == "tokens"


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        *[(COMPLETIONS, "prompt", value) for value in ("", [""], [], [[]], ["Hi", ""], None)],
        (CHAT, "messages", []),
        (GENERATE, "token_ids", []),
        ("/v1/responses", "input", ""),
    ],
)
def test_empty_input(server, path, name, value):
    assert server.refusal(path, **{name: value})["param"] == name


@pytest.mark.parametrize(
    ("prompt", "text"),
    [(COUNTING, " one t"), (f"{COUNTING} one", " t"), (f"{COUNTING} one two", " three one t")],
)
def test_a_stop_string_across_token_borders(server, prompt, text):
    forced = {"allowed_token_ids": server.tokens(" one two three")}
    assert both_ways(server, prompt, stop="wo th", **forced) == (text, "stop")


def test_max_tokens_ends_inside_an_emoji(server):
    pieces = server.tokens("🦙")
    assert len(pieces) > 1
    forced = {"prompt": pieces * 8, "allowed_token_ids": pieces}
    assert both_ways(server, max_tokens=len(pieces), **forced) == ("🦙", "length")
    text, reason = both_ways(server, max_tokens=len(pieces) + 1, logprobs=1, **forced)
    assert (text.rstrip("\ufffd"), reason) == ("🦙", "length")


@pytest.mark.parametrize("mode", ["server", "tight", "toy"])  # raw logits: in test_lifecycle
def test_infinite_logprobs_are_finite_in_json(request, mode):
    server = request.getfixturevalue(mode)
    choice = server.complete(
        "Hi there", echo=True, logprobs=5, top_k=1, temperature=1, max_tokens=2
    )
    lowest = min(choice["logprobs"]["top_logprobs"][-1].values())
    assert lowest > -9999 if mode == "server" else lowest == -9999
    server.chat(logprobs=True, top_logprobs=5, top_k=1, temperature=1, max_tokens=2)


def test_scoring_only(server):
    reply = server.post(COMPLETIONS, prompt="The sea is blue", echo=True, logprobs=1, max_tokens=0)
    (choice,) = reply["choices"]
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == ("The sea is blue", 0)
    assert first is None and len(rest) == 3 and all(value < 0 for value in rest)
    assert both_ways(server, "The sea", echo=True, max_tokens=0) == ("The sea", "length")


@pytest.mark.parametrize("grammar", [None, {"regex": "( [a-m]+[,.]?)+"}])
def test_features_together_give_what_each_gives_alone(server, tight, grammar):
    """A prefix hit, chunked prefill, preemption, n, logprobs and streaming, all at once."""
    prompt = server.tokens(
        "Write a long story about the sea, and about a ship that sails on it. " * 2
    )
    request = {"prompt": prompt, "max_tokens": 16, "ignore_eos": True, "temperature": 1}
    request["structured_outputs"] = grammar
    reference = tight if grammar else server  # their logprobs modes differ under a mask
    alone = [reference.complete(seed=7 + i, logprobs=0, **request) for i in (0, 19)]
    tight.complete(prompt, max_tokens=1)
    counters = ("num_preemptions_total", "prefix_cache_hits_total")
    before = [tight.metric(name) for name in counters]
    events = tight.events(COMPLETIONS, n=20, seed=7, logprobs=0, **request)
    assert all(tight.metric(name) > count for name, count in zip(counters, before, strict=True))
    for index, expected in zip((0, 19), alone, strict=True):
        chunks = [e["choices"][0] for e in events if e["choices"][0]["index"] == index]
        assert "".join(chunk["text"] for chunk in chunks) == expected["text"]
        values = [value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]]
        assert values == pytest.approx(expected["logprobs"]["token_logprobs"], abs=1e-3)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/v1/responses"])
def test_a_client_that_goes_away_frees_its_slot(tight, path, stream):
    body = {"prompt": ["Hi", "Ho"]} if path == COMPLETIONS else {"messages": HELLO, "input": "Hi"}
    body |= {"max_tokens": 400, "ignore_eos": True, "stream": stream}
    request = tight.http.build_request("POST", path, json=body)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    aborted = tight.metric("request_success_total", finished_reason="abort")
    with tight.connect() as sock:
        sock.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + request.content)
        wait_for(lambda: tight.metric("num_requests_running") == len(body.get("prompt", "1")))
    wait_for(tight.is_idle)
    now_aborted = tight.metric("request_success_total", finished_reason="abort")
    assert now_aborted - aborted == len(body.get("prompt", "1"))


def test_closing_a_stream_of_4000_tokens(server):
    aborted = server.metric("request_success_total", finished_reason="abort")
    body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", server.url + COMPLETIONS, json=body, trust_env=False) as reply:
        next(reply.iter_lines())
    wait_for(lambda: server.metric("request_success_total", finished_reason="abort") > aborted)


def test_a_chat_past_the_context_is_told_both_lengths(server):
    messages = [{"role": "user", "content": "word " * 9000}]
    length = server.post("/tokenize", messages=messages)["count"]
    error = server.refusal(CHAT, messages=messages)
    assert all(part in error["message"] for part in ("maximum context length", "8192", str(length)))
    assert error["param"] == "messages"
    assert (
        "maximum context length" in server.refusal(CHAT, messages=HELLO, max_tokens=8190)["message"]
    )


def test_a_prompt_that_can_never_fit_blocks_nothing(tight):
    assert "1000" in tight.refusal(COMPLETIONS, prompt=[500] * 1000)["message"]
    assert tight.complete("Hi", max_tokens=1)["finish_reason"] == "length"


def test_a_history_with_tool_calls_and_no_content(server):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "c1", "content": "Paris"}]
    assert server.chat(history, max_tokens=1)["usage"]["completion_tokens"] == 1


def test_one_bos_when_tokenizer_and_template_both_add_it(server, tight):
    assert tight.post("/tokenize", prompt="Hi")["tokens"][0] == 1
    expected = server.post("/tokenize", messages=HELLO)["tokens"]
    assert expected[0] == 1 != expected[1]
    text = server.post("/detokenize", tokens=expected)["prompt"]
    assert tight.complete(text, max_tokens=1, return_token_ids=True)["prompt_token_ids"] == expected
    for special in (False, True):
        reply = tight.chat(max_tokens=1, add_special_tokens=special, return_token_ids=True)
        assert reply["prompt_token_ids"] == expected


def test_another_folder_layout_gives_the_same_reply(server, tight):
    original, other = (each.chat()["choices"][0] for each in (server, tight))
    assert (other["message"], other["finish_reason"]) == (original["message"], "stop")
