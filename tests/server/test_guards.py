"""The API key, the limits, and fields that are refused."""

import json
import select
import socket
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.server.launch import HELLO, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
INPUTS = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/inference/v1/generate": {"token_ids": [5]},
}


def test_the_key_guards_every_route_but_probes_and_metrics(tight):
    paths = tight.http.get("/openapi.json").json()["paths"]
    assert len(paths) == 41
    with httpx.Client(base_url=tight.url, trust_env=False) as stranger:
        for path, operations in paths.items():
            for method, operation in operations.items():
                is_public = path in (
                    "/health",
                    "/ready",
                    "/live",
                    "/ping",
                    "/metrics",
                    "/api/hello",
                )
                assert ("security" in operation) != is_public
                for headers in ({}, {"authorization": "Bearer s3cre"}, {"x-api-key": b"\xff"}):
                    reply = stranger.request(method, path, headers=headers)
                    assert reply.status_code == (200 if is_public else 401), path
                    assert is_public or reply.json() == {"error": "Unauthorized"}
    assert tight.key not in tight.log()


def test_only_loopback_is_bound_and_torch_is_never_loaded(server):
    process = psutil.Process(server.process.pid)
    listening = [c for each in (process, *server.children) for c in each.net_connections()]
    assert [c.laddr.ip for c in listening if c.status == psutil.CONN_LISTEN] == ["127.0.0.1"]

    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    assert has_torch(server.children[0]) and not has_torch(process)


@pytest.mark.parametrize(
    ("path", "field"),
    [
        (CHAT, {"tool_choice": "auto", "tools": [TOOL]}),  # the template shows no format
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"functions": [TOOL["function"]]}),
        (CHAT, {"thinking_token_budget": 5}),
        (CHAT, {"stream_options": {"include_usage": True}}),
        (CHAT, {"top_logprobs": 2}),
        (CHAT, {"priority": 1}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
        (COMPLETIONS, {"suffix": "end"}),
        (COMPLETIONS, {"length_penalty": 2}),
        (COMPLETIONS, {"best_of": 2}),
        (COMPLETIONS, {"logprob_token_ids": [5]}),
        (COMPLETIONS, {"prompt_logprobs": 1, "stream": True}),
        (COMPLETIONS, {"prompt": ["Hi", 5]}),
        ("/v1/responses", {"tool_choice": {"type": "web_search"}}),
        ("/v1/responses", {"tools": [{"type": "functoin", "name": "f", "parameters": {}}]}),
        ("/v1/responses", {"conversation": "conv_1"}),
        ("/inference/v1/generate", {"sampling_params": {"use_beam_search": True}}),
        ("/inference/v1/generate", {"output_mode": "derender"}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, path, field):
    error = server.refusal(path, **INPUTS[path] | field)
    name = next(iter(field))
    assert error["param"].startswith(name) and name in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}},
        {"tools": [TOOL], "tool_choice": "none", "use_beam_search": False},
        {"stream": None, "n": None, "stop": None, "logprobs": None, "response_format": None},
        {"user": "someone", "no_such_field": 1, "top_k": 5.0},
    ],
)
def test_fields_that_ask_for_nothing_are_accepted(server, fields):
    assert server.chat(max_tokens=1, **fields)["choices"][0]["message"]["content"] == "The"


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"prompt": 5}']
)
def test_a_malformed_body_is_a_400(server, body):
    reply = server.http.post(COMPLETIONS, content=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "Bad Request")


def test_unknown_routes_and_methods(server):
    server.refusal("/v1/audio/speech", 404)
    assert "does not transcribe speech" in server.refusal("/v1/audio/transcriptions")["message"]
    server.refusal("/reset_prefix_cache", 404)
    server.refusal("/v1/models", 405)


def test_a_large_body_is_refused_before_it_is_sent(server):
    with server.connect() as sock:
        sock.sendall(f"POST {CHAT} HTTP/1.1\r\ncontent-length: {2**24 + 1}\r\n\r\n".encode())
        assert sock.recv(12) == b"HTTP/1.1 413"


def test_endless_headers(server):
    with server.connect() as sock:
        sock.sendall(b"GET /health HTTP/1.1\r\nx: " + b"x" * (2**16 - 24))
        assert sock.recv(12) == b"HTTP/1.1 400"


def test_large_bodies_together_are_bounded_and_small_ones_still_served(server):
    head = f"POST {CHAT} HTTP/1.1\r\ncontent-length: {2**24}\r\n\r\n".encode()
    large = {"prompt": "Hi", "padding": " " * 2**21}
    with ExitStack() as stack:
        uploads = [stack.enter_context(server.connect()) for _ in range(33)]
        for upload in uploads:
            upload.sendall(head + b" " * (2**24 - 1))
        (refused,), _, _ = select.select(uploads, [], [], 120)
        assert refused.recv(12) == b"HTTP/1.1 503"
        server.post("/tokenize", prompt="Hi", padding=" " * 2**19)
        smaller = [stack.enter_context(server.connect()) for _ in range(100)]
        for upload in smaller:
            upload.sendall(head + b" " * 2**20)
        (refused, *_), _, _ = select.select(smaller, [], [], 120)
        assert refused.recv(12) == b"HTTP/1.1 503"
        server.post("/tokenize", prompt="Hi")
    wait_for(lambda: server.http.post("/tokenize", json=large).status_code == 200)


def test_a_route_without_a_key_holds_no_body(tight):
    with tight.connect() as sock:
        sock.sendall(b"POST /ping HTTP/1.1\r\ncontent-length: 9999\r\n\r\n{")
        assert sock.recv(12) == b"HTTP/1.1 200"


def test_a_large_body_of_unstated_length(server):
    assert server.http.post(CHAT, content=iter([b" " * 2**20] * 17)).status_code == 413


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        ("[" * 199 + "]" * 199, None),
        ("[" * 200 + "]" * 200, "200 levels"),
        ("[" * 100_000, "200 levels"),
        (json.dumps([[]] * 200_000), "200,000 strings, arrays"),
        (json.dumps([0] * 2_000_000), "2,000,000 values"),
        (json.dumps(['\\"[{' * 300, "\\", "[" * 300]), None),
    ],
    ids=["deep", "too deep", "unclosed", "many arrays", "many numbers", "brackets in text"],
)
def test_limits_on_the_shape_of_json(server, extra, complaint):
    reply = server.http.post("/tokenize", content=f'\ufeff{{"prompt": "Hi", "extra": {extra}}}')
    assert reply.status_code == (400 if complaint else 200)
    assert (complaint or "tokens") in reply.text


@pytest.mark.parametrize(
    ("path", "field", "limit"),
    [
        (COMPLETIONS, {"n": 1025}, "1024"),
        (COMPLETIONS, {"prompt": ["Hi"] * 1025}, "1024"),
        (COMPLETIONS, {"prompt": "x" * (2**20 + 1)}, "1048576"),
        (COMPLETIONS, {"stop": ["x"] * 65}, "64"),
        (COMPLETIONS, {"request_id": "x" * 257}, "256"),
        (COMPLETIONS, {"prompt_logprobs": 20, "n": 200, "prompt": [5] * 1000}, "4,000,000"),
        (CHAT, {"messages": HELLO * 10_001}, "10000"),
    ],
)
def test_limits_on_counts(server, path, field, limit):
    error = server.refusal(path, **INPUTS[path] | field)
    assert error["param"] == next(iter(field)) and limit in error["message"]


def test_a_full_queue_says_when_to_retry(tight):
    body = {"prompt": "Hi", "n": 24, "max_tokens": 400, "ignore_eos": True, "stream": True}
    with tight.http.stream("POST", COMPLETIONS, json=body):
        reply = tight.http.post(CHAT, json={"messages": HELLO})
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert tight.http.get("/load").json() == {"server_load": 1}
        assert tight.http.get("/health").status_code == 200
    wait_for(tight.is_idle)
    tight.chat(max_tokens=1)


def test_a_slow_reader_gets_merged_chunks_and_every_token(toy):
    body = {"prompt": "Hi", "n": 96, "max_tokens": 90, "ignore_eos": True, "stream": True}
    body |= {"logprobs": 20, "return_token_ids": True, "return_tokens_as_token_ids": True}
    body |= {"request_id": "x" * 256}
    small_buffer = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)]
    transport = httpx.HTTPTransport(socket_options=small_buffer)
    finished = toy.metric("request_success_total", finished_reason="length")
    with (
        httpx.Client(transport=transport, headers=toy.http.headers, timeout=120) as slow,
        slow.stream("POST", toy.url + COMPLETIONS, json=body) as reply,
    ):
        wait_for(
            lambda: toy.metric("request_success_total", finished_reason="length") == finished + 96
        )
        events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    sizes = [len(event["choices"][0]["token_ids"]) for event in events]
    assert sum(sizes) == 96 * 90 and max(sizes) > 10


def test_logged_requests_stay_on_one_line(tight):
    tight.complete("first\nforged \x1b[2J", max_tokens=1, request_id="id\nforged")
    assert r"'id\nforged': 'first\nforged \x1b[2J'" in tight.log()
