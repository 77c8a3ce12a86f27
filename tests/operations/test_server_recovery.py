"""Faults in the engine's own kernels, sleep and draining, as clients of a server see them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.operations.faults import cue
from tests.operations.support import SMALL
from tests.server.launch import is_gone, serving, strict_json, wait_for
from tests.support.parity import FAST_PLATFORMS

BODY = {"prompt": "Hi", "seed": 1, "max_tokens": 200, "ignore_eos": True, "return_token_ids": True}
SYMPTOMS = {
    "cpu": {"wild_write": "Segmentation fault"},
    "cuda": {"device_assert": "device-side assert", "wild_write": "illegal memory access"},
}


@pytest.fixture(scope="module", params=FAST_PLATFORMS)
def server(request, model, tmp_path_factory):
    flags = [f"--{name}={value}" for name, value in SMALL.items() if value is not True]
    flags += [f"--platform={request.param}", "--deterministic", "--enable-dev-routes"]
    flags += ["--logits-processors=tests.operations.faults:Saboteur"]
    folder = tmp_path_factory.mktemp("server")
    with serving(folder, model, *flags, may_log_errors=True) as server:
        server.platform = request.param
        yield server


def streamed_ids(server, **fields):
    events = server.events("/v1/completions", **BODY | fields)
    return [token for event in events for token in event["choices"][0]["token_ids"]]


def test_streams_outlive_a_fault_in_a_kernel(server, tmp_path):
    expected = streamed_ids(server)
    assert len(expected) == 200
    for count, (fault, symptom) in enumerate(SYMPTOMS[server.platform].items(), 1):
        script = cue(fault, 50, once=str(tmp_path / fault))
        with ThreadPoolExecutor() as pool:
            streams = [pool.submit(streamed_ids, server, vllm_xargs=script) for _ in range(3)]
            wait_for(lambda: server.http.get("/health").status_code == 503)
            assert server.http.get("/live").status_code == 200
            assert server.metric("engine_up") == 0
            assert [stream.result() for stream in streams] == [expected] * 3
        assert symptom in server.log()
        assert server.http.get("/health").status_code == 200
        assert (server.metric("engine_restarts_total"), server.metric("engine_up")) == (count, 1)
    assert server.metric("generation_tokens_total") == 200 * (1 + 3 * count)
    wait_for(server.is_idle)


def test_sleep_and_wake_up(server):
    http, expected = server.http, streamed_ids(server)
    assert http.post("/sleep?level=3").status_code == 400
    assert http.post("/wake_up?tags=everything").status_code == 400
    assert http.post("/sleep?level=2").status_code == 200
    assert psutil.Process(server.process.pid).children(recursive=True) == []
    assert "asleep" in server.refusal("/v1/completions", 503, **BODY)["message"]
    probes = [http.get(path).status_code for path in ("/health", "/ready", "/ping", "/live")]
    assert probes == [503, 503, 503, 200]
    assert server.metric("engine_sleep_state", sleep_state="discard_all") == 1
    for tag in ("weights", "kv_cache"):
        assert http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert http.post(f"/wake_up?tags={tag}").status_code == 200
    assert http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert http.get("/health").status_code == 200
    assert streamed_ids(server) == expected


def test_sigterm_to_every_process_drains_open_requests(server):
    """The last test of this server."""
    processes = psutil.Process(server.process.pid).children(recursive=True)
    restarts = server.log().count("Starting another")
    body = BODY | {"stream": True, "vllm_xargs": cue("compute", 50, seconds=1)}
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        for process in (*processes, server.process):
            process.send_signal(signal.SIGTERM)
        events = [strict_json(line[6:]) for line in reply.iter_lines() if "{" in line]
    assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 200
    assert server.process.wait(60) == 0
    assert server.log().count("Starting another") == restarts
    assert all(map(is_gone, processes))
