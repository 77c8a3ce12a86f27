"""What an operator sees: the log, HTTP metrics and traces, on servers and collectors of our own."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from paceline.process import child_environment
from tests.server.launch import HELLO, TOY_FLAGS, run, serving, wait_for

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
SECRET = 'xyzzy\' `plugh` must be "frobozz"\nWARNING quendor \x1b[2J 4111111111111111 Ёж'
LEAK = re.compile(r"xyzzy|plugh|frobozz|quendor|of a user|4111 ?1111|Ёж|\x1b")
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
COLLECTING = {"OTEL_BSP_SCHEDULE_DELAY": "50", "no_proxy": "127.0.0.1"}
LOG_CONFIG = {
    "version": 1,
    "formatters": {
        "own": {
            "class": "vllm.logging_utils.NewLineFormatter",
            "format": "<%(process)d %(fileinfo)s> %(message)s",
        }
    },
    "handlers": {"out": {"class": "logging.StreamHandler", "formatter": "own"}},
    "loggers": {"vllm": {"handlers": ["out", "file"], "level": "INFO", "propagate": False}},
}


class Collector(otlp_grpc.TraceServiceServicer):
    def __init__(self):
        self.batches = []

    def Export(self, request, context=None):
        self.batches += request.resource_spans
        return otlp.ExportTraceServiceResponse()

    def spans(self, request_id):
        spans = [s for batch in self.batches for scope in batch.scope_spans for s in scope.spans]
        return [span for span in spans if values(span)["gen_ai.request.id"] == request_id]


def values(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


@pytest.fixture(scope="module")
def collector():
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, listener)
    collector.port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    yield collector
    listener.stop(None)


@pytest.fixture(scope="module")
def watched(smollm, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    file = {"class": "logging.FileHandler", "filename": str(folder / "own.log"), "mode": "w"}
    handlers = LOG_CONFIG["handlers"] | {"file": file | {"formatter": "own"}}
    (folder / "log.json").write_text(json.dumps(LOG_CONFIG | {"handlers": handlers}))
    flags = [*TOY_FLAGS, "--max-model-len=256", "--api-key=k3y", "--root-path=/llm"]
    flags += ["--log-config-file", folder / "log.json", "--trust-request-chat-template"]
    flags += ["--disable-access-log-for-endpoints", "/health, /metrics"]
    flags += [f"--otlp-traces-endpoint=grpc://127.0.0.1:{collector.port}"]
    with serving(folder, smollm, *flags, env=COLLECTING, key="k3y") as server:
        server.own_log = folder / "own.log"
        yield server


def reason_for(server, path, method="POST", **request):
    """The reply's text, and the line that the log has for it."""
    before = len(server.log())
    reply = server.http.request(method, path, **request)
    assert 400 <= reply.status_code < 500, reply.text
    pattern = rf"{method} .* was refused with {reply.status_code}.*"
    return reply.text, wait_for(lambda: re.search(pattern, server.log()[before:]))[0]


def test_the_log_says_why_a_request_was_refused(watched):
    def reason(path=COMPLETE, **body):
        body = {"prompt": "Hi"} | body
        return reason_for(watched, path, json=body, headers={"x-request-id": "r1"})[1]

    assert reason(top_p=7) == (
        "POST '/v1/completions' was refused with 400 (field top_p, request 'r1'): "
        "top_p must be a number above 0 and at most 1, but got 7.0."
    )
    assert "context length is 256 tokens, but the prompt's 1 and max_tokens of 999" in reason(
        max_tokens=999
    )
    assert "Expected `int | null`, got `str` - at `$.n`" in reason(n="many")
    assert "missing required field `messages`" in reason(CHAT)
    assert "The model `…` does not exist" in reason(model="frobnicator")
    assert "404: Not Found" in reason("/nowhere")
    _, line = reason_for(watched, "/v1/models", "GET", headers={"authorization": "Bearer guess"})
    assert line.endswith("401: The API key is missing or wrong.")


def test_the_log_holds_nothing_of_a_refused_request(watched):
    def said(content):
        return {"messages": [{"role": "user", "content": content}]}

    tool = {"type": "function", "function": {"name": SECRET}}
    complaint = "{{ raise_exception(messages[0].content) }}"
    bodies = [
        {"model": SECRET},
        {"tool_choice": tool, "tools": [{"type": "function", "function": {"name": "f"}}]},
        {"reasoning_effort": SECRET},
        {"structured_outputs": {SECRET: 1}},
        {"structured_outputs": {"regex": f"({SECRET}"}},
        {"structured_outputs": {"json": {"type": SECRET}}},
        {"logit_bias": {SECRET: 1}},
        said([{"type": SECRET}]),
        said(SECRET) | {"chat_template": complaint},
        said("xyzzy plugh") | {"chat_template": complaint},
        said("the name of a user") | {"chat_template": complaint},  # words that our code has too
    ]
    start = len(watched.log())
    replies = [reason_for(watched, CHAT, json={"messages": HELLO} | body)[0] for body in bodies]
    assert sum(bool(LEAK.search(reply)) for reply in replies) >= 8  # the client is still told
    assert not LEAK.search(watched.log()[start:]), watched.log()[start:]


def test_a_client_cannot_forge_a_line(watched):
    start = len(watched.log())
    reason_for(watched, "/a%0Aforged%1B%E2%80%A8", "GET")
    reason_for(watched, COMPLETE, json={}, headers={b"x-request-id": b"a\x85forged\x9b2J"})
    for target in (b"/\x85forged\x9b", b"/a?\x85forged\x9b", b"/\x1bforged\r"):
        with watched.connect() as raw:
            raw.sendall(b"GET %b HTTP/1.1\r\nhost: a\r\n\r\n" % target)
            assert raw.recv(12).startswith(b"HTTP/1.1 4")
    lines = watched.log()[start:].splitlines()
    assert all(line.startswith("<") and line.isprintable() for line in lines), lines


def test_every_process_follows_the_log_config(watched):
    log = watched.own_log.read_text()
    writers = set(map(int, re.findall(r"^<(\d+) \w+\.py> ", log, re.M)))
    assert watched.process.pid in writers and writers & {child.pid for child in watched.children}
    assert "INFO paceline:" not in watched.log()


@pytest.mark.parametrize("text", ["[]", '{"version": 1, "handlers": {"a": {"class": "no.Such"}}}'])
def test_a_bad_log_config_stops_the_start(tmp_path, text):
    (tmp_path / "log.json").write_text(text)
    result = run("serve", tmp_path, env={"VLLM_LOGGING_CONFIG_PATH": str(tmp_path / "log.json")})
    assert result.returncode and "log.json' cannot be used" in result.stderr


def test_listed_paths_stay_out_of_the_access_log(watched):
    quiet = "/health", "/llm/health?x=1", "/metrics", "/page/load", "/llm/page/main.js?x"
    for path in (*quiet, "/load?x=/page/load", "/version"):
        assert watched.http.get(path).status_code == 200
    wait_for(lambda: "GET /version" in watched.log())
    assert not re.search(r"/health|/metrics|GET [\w/]*/page/", watched.log())
    assert "/load?x=/page/load" in watched.log()


def test_requests_are_counted_under_labels_that_no_client_picks(watched):
    def counts(name="http_requests_total"):
        found = (sample for sample in watched.samples() if sample.name == name)
        return {tuple(value for _, value in sorted(s.labels.items())): s.value for s in found}

    before, longest = counts(), watched.metric("request_max_num_generation_tokens_sum")
    watched.events(COMPLETE, prompt="Hi", n=2, max_tokens=3, ignore_eos=True)
    watched.refusal(COMPLETE, prompt="Hi", top_p=7)
    for name in "ab":
        watched.http.get(f"/llm/v1/models/{name}")
        watched.http.request("PURGE", f"/{name}")
    for path in ("/", "/page/load", "/health"):
        watched.http.get(path)
    assert {k: n - before.get(k, 0) for k, n in counts().items() if n != before.get(k)} == {
        ("200", COMPLETE, "POST", "2xx"): 1,
        ("400", COMPLETE, "POST", "4xx"): 1,
        ("404", "/v1/models/{model:name}", "GET", "4xx"): 2,
        ("404", "none", "other", "4xx"): 2,
    }
    assert counts("http_request_duration_seconds_sum")[COMPLETE, "POST"] > 0
    assert counts("http_request_duration_highr_seconds_count") == {(): sum(counts().values())}
    assert watched.metric("request_max_num_generation_tokens_sum") == longest + 3


def test_each_prompt_has_a_span_in_the_clients_trace(watched, collector):
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "traced"}
    body = {"prompt": ["xyzzy", "plugh frobozz"], "max_tokens": 4, "ignore_eos": True, "top_p": 0.5}
    usage = watched.http.post(COMPLETE, json=body, headers=headers).json()["usage"]
    wait_for(lambda: len(collector.spans("traced")) == 2)
    spans = collector.spans("traced")
    assert sum(values(s)["gen_ai.usage.prompt_tokens"] for s in spans) == usage["prompt_tokens"]
    for span in spans:
        assert (span.name, span.kind) == ("llm_request", span.SPAN_KIND_SERVER)
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
        known = {key.rpartition(".")[2]: value for key, value in values(span).items()}
        assert (known["completion_tokens"], known["max_tokens"], known["top_p"]) == (4, 4, 0.5)
        first = known["time_in_queue"] + known["time_in_model_prefill"]
        assert known["time_to_first_token"] == pytest.approx(first)
        assert 0 < first < first + known["time_in_model_decode"] <= known["e2e"]
        nanoseconds = span.end_time_unix_nano - span.start_time_unix_nano
        assert nanoseconds / 1e9 == pytest.approx(known["e2e"])
    assert values(collector.batches[0].resource)["service.name"] == "paceline"
    assert not LEAK.search(str(collector.batches))


def test_a_request_that_is_abandoned_or_badly_traced_has_a_span(watched, collector):
    headers = {"traceparent": "nonsense", "x-request-id": "left"}
    body = {"prompt": "Hi", "n": 32, "max_tokens": 250, "ignore_eos": True, "stream": True}
    with watched.http.stream("POST", COMPLETE, json=body, headers=headers) as reply:
        next(reply.iter_lines())
    [span] = wait_for(lambda: collector.spans("left"))
    assert not span.parent_span_id and "abort" in str(values(span))


def test_a_beam_search_and_a_background_response_have_spans(watched, collector):
    watched.complete("Hi", n=2, max_tokens=2, use_beam_search=True, request_id="beams")
    body = {"input": "Hi", "max_output_tokens": 16, "background": True}
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "later"}
    assert watched.http.post("/v1/responses", json=body, headers=headers).status_code == 200
    [later] = wait_for(lambda: collector.spans("later"))
    assert later.trace_id.hex() == TRACE and values(later)["gen_ai.usage.completion_tokens"]
    assert len(collector.spans("beams")) == 1


@pytest.mark.parametrize("manner", ["stream", "background"])
def test_a_response_that_fails_after_its_200_is_seen_to_fail(watched, collector, manner):
    def num_refused():
        labels = {"handler": "/v1/responses", "code": "400"}
        return sum(s.value for s in watched.samples() if labels.items() <= s.labels.items())

    before = num_refused()
    body = {"input": "Hi", manner: True, "request_id": manner, "structured_outputs": {"regex": "a"}}
    body["allowed_token_ids"] = watched.tokens("b")
    reply = watched.http.post("/v1/responses", json=body)
    [span] = wait_for(lambda: collector.spans(manner))
    assert reply.status_code == 200 and values(span).get("error.type") == "400"
    if manner == "stream":
        last = json.loads(reply.text.rpartition("data: ")[2])
        assert last["response"]["error"]["code"] == "invalid_prompt"
        wait_for(lambda: num_refused() > before)


@contextmanager
def http_collector():
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(data))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield collector, f"http://127.0.0.1:{listener.server_port}/v1/traces"
        listener.shutdown()


@pytest.mark.slow
def test_spans_go_over_http_too_and_the_last_are_sent_on_exit(tmp_path):
    env = COLLECTING | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    env |= {"OTEL_SERVICE_NAME": "mine", "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with http_collector() as (collector, url):
        with serving(tmp_path, model, "--otlp-traces-endpoint", url, env=env) as server:
            server.post("/v1/embeddings", input="Hi", request_id="pooled")
        [span] = collector.spans("pooled")
    assert values(span)["gen_ai.response.model"] == model
    assert values(collector.batches[0].resource)["service.name"] == "mine"


def test_only_traces_need_the_extra():
    code = "import sys; sys.modules['opentelemetry.sdk'] = sys.modules['grpc'] = None\n"
    code += "from paceline.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "serve", "m", "--otlp-traces-endpoint=127.0.0.1:1"]
    result = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert "pip install '.[otel]'" in result.stderr and "Traceback" not in result.stderr
