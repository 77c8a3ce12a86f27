"""How a server starts and ends. Each test has a server of its own."""

import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.server.launch import TOY_FLAGS, is_gone, run, serving, start, strict_json, wait_for

ENDLESS = {"max_tokens": 8000, "n": 8, "ignore_eos": True, "stream": True, "prompt": "Hi"}


def last_error(lines):
    *_, error, done = filter(None, lines)
    assert done == "data: [DONE]"
    return strict_json(error.removeprefix("data: "))["error"]


def test_sigterm_ends_open_streams_and_leaves_nothing(smollm, tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    flags = ["--uds", path, "--shutdown-timeout=0", "--logprobs-mode=raw_logits", *TOY_FLAGS]
    with serving(tmp_path, smollm, *flags) as server:
        scored = server.complete("Hi there", echo=True, logprobs=5, top_k=1, temperature=1)
        assert len(scored["logprobs"]["top_logprobs"][-1]) == 5
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as reply:
            server.process.terminate()
            assert last_error(reply.iter_lines())["code"] == 503
        assert server.process.wait(60) == 0
    assert all(map(is_gone, server.children)) and not path.exists()


def test_ctrl_c_lets_open_requests_finish(smollm, tmp_path):
    flags = [*TOY_FLAGS, "--tokens-only", "--shutdown-timeout=60", "--root-path=/llm"]
    flags += [
        "--profiler-config.profiler=torch",
        f"--profiler-config.torch_profiler_dir={tmp_path}",
    ]
    with serving(tmp_path, smollm, *flags) as server:
        assert "tokenizer" in server.refusal("/v1/completions", prompt="Hi")["message"]
        assert server.http.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]
        assert server.http.post("/abort_requests", json={"request_ids": ["a"]}).status_code == 200
        assert all(server.http.post(f"/{verb}_profile").is_success for verb in ("start", "stop"))
        assert len(list(tmp_path.glob("rank0*.json.gz"))) == 1
        body = {"token_ids": [5], "sampling_params": {"max_tokens": 1000, "ignore_eos": True}}
        with server.http.stream(
            "POST", "/inference/v1/generate", json=body | {"stream": True}
        ) as reply:
            server.process.send_signal(signal.SIGINT)
            events = [strict_json(line[6:]) for line in reply.iter_lines() if "{" in line]
        assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 1000
        assert server.process.wait(60) == 0
    assert all(map(is_gone, server.children))


def test_without_restarts_a_dead_engine_fails_its_streams_and_then_the_server(smollm, tmp_path):
    with serving(tmp_path, smollm, *TOY_FLAGS, "--max-engine-restarts=0") as server:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as reply:
            server.children[0].kill()
            assert "engine process was killed" in last_error(reply.iter_lines())["message"]
        assert server.process.wait(60) == 1


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_loading_leaves_nothing(smollm, stop):
    with start("serve", smollm, "--port=0", stderr=subprocess.PIPE) as process:
        (engine,) = wait_for(psutil.Process(process.pid).children)
        wait_for(lambda: any("libtorch" in mapping.path for mapping in engine.memory_maps()))
        process.send_signal(stop)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 128 + stop)
    assert is_gone(engine)


def test_while_loading_probes_are_answered_and_other_requests_wait(tiny_llama):
    flags = ["--port=0", "--skip-tokenizer-init", "--root-path=llm/"]
    with start("serve", tiny_llama, *flags) as process, ThreadPoolExecutor() as pool:
        server = psutil.Process(process.pid)
        try:
            (engine,) = wait_for(server.children)
            engine.suspend()
            url = f"http://127.0.0.1:{server.net_connections()[0].laddr.port}"
            with httpx.Client(base_url=url, trust_env=False, timeout=120) as http:
                early = pool.submit(http.get, "/llm/v1/models")
                for prefix in "", "/llm":
                    assert http.get(f"{prefix}/live").status_code == 200
                    for path in "/health", "/ready", "/ping", "/metrics":
                        reply = http.get(prefix + path)
                        assert reply.status_code == 503 and "loading" in reply.text
                assert not early.done()
                engine.resume()
                assert early.result().status_code == http.get("/health").status_code == 200
        finally:
            process.terminate()


def test_a_busy_port_is_found_before_the_model(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", tmp_path / "no-model", "--port", taken.getsockname()[1])
    assert (
        result.returncode == 1 and "already in use" in result.stderr and "--port" in result.stderr
    )


def test_an_empty_key_does_not_start_an_open_server(tmp_path):
    result = run("serve", tmp_path / "no-model", "--port=0", env={"PACELINE_API_KEY": ""})
    assert result.returncode == 1 and "PACELINE_API_KEY is empty" in result.stderr
