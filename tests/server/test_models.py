"""Several models behind one real server. Stopping a process holds a load or an unload half way."""

import json
import random
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
import yaml

from paceline import LLM, SamplingParams
from paceline.lora.request import LoRARequest
from paceline.process.host import HostMemory
from tests.server.launch import is_gone, run, serving, wait_for
from tests.support.adapters import write_adapter
from tests.support.models import write_tiny_model
from tests.support.tokenizers import write_tiny_tokenizer

SMALL = {"max-num-seqs": 8, "max-num-batched-tokens": 64, "cpu-threads": 1, "platform": "cpu"}
TEXTS = ["the answer is", '{"ok": true', "done done done the false"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for family in ("llama", "qwen3"):
        write_tiny_tokenizer(write_tiny_model(root / family, family))
    shutil.copytree(root / "llama", root / "cut")
    weights = root / "cut" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100_000])
    write_adapter(root, root / "llama", 1)
    return {path.name: str(path) for path in root.iterdir()} | {"missing": str(root / "missing")}


@contextmanager
def several(folder, models, **shared):
    models = [{"served-model-name": name, **options} for name, options in models.items()]
    (folder / "models.yaml").write_text(yaml.safe_dump({"models": models, **SMALL, **shared}))
    with serving(folder, "--config", folder / "models.yaml") as server:
        yield server
        children = processes(server) if server.process.poll() is None else []
    assert all(map(is_gone, children))


@pytest.fixture(scope="module")
def one_at_a_time(folders, tmp_path_factory):
    whole = {"gpu-memory-utilization": 0.2}
    lora = {"enable-lora": True, "lora-modules": [f"tuned={folders['adapter']}"]}
    models = {
        "a": {"model": folders["llama"], **whole, **lora},
        "b": {"model": folders["qwen3"], **whole, "max-model-len": 256, "max-num-queued-reqs": 100},
        "e": {"model": folders["llama"], **whole, "convert": "embed", "max-num-queued-reqs": 100},
        "cut": {"model": folders["cut"], **whole, "max-num-queued-reqs": 1},
        "missing": {"model": folders["missing"]},
    }
    flags = {"allow-runtime-lora-updating": True, "enable-dev-routes": True, **whole}
    with several(tmp_path_factory.mktemp("server"), models, **flags) as server:
        yield server


def states(server):
    return {card["id"]: card["state"] for card in server.http.get("/v1/models").json()["data"]}


def answer(server, model, text=TEXTS[0]):
    if model == "e":
        return server.post("/v1/embeddings", model=model, input=text)["data"][0]["embedding"]
    choice = server.complete(text, model=model, max_tokens=6, return_token_ids=True)
    return choice["token_ids"]


def processes(server):
    """The engines, oldest first, and last the spare."""
    children = psutil.Process(server.process.pid).children()
    return sorted((one for one in children if not is_gone(one)), key=lambda one: one.create_time())


@contextmanager
def stopped(process):
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


@contextmanager
def waiting_client(server, model):
    """One whose request waits for a load, and which then leaves."""
    body = json.dumps({"model": model, "prompt": "the"})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}"
    with server.connect() as client:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_for(lambda: server.metric("model_requests_waiting", model_name=model) == 1)
        yield client
    if server.process.poll() is None:
        wait_for(lambda: server.metric("model_requests_waiting", model_name=model) == 0)


def test_only_a_valid_request_for_a_named_model_loads_one(one_at_a_time, folders):
    server = one_at_a_time
    before, path = states(server), "/v1/completions"
    assert list(before) == ["a", "tuned", "b", "e", "cut", "missing"]
    assert server.http.get("/v1/models/b").json()["max_model_len"] == 256
    assert "a, tuned, b" in server.refusal(path, 404, model=folders["qwen3"], prompt="a")["message"]
    server.refusal(path, model="b", prompt={"not": "text"})
    assert "not a folder" in server.refusal(path, 503, model="missing", prompt="a")["message"]
    assert "pinned" in server.http.post("/sleep?model=b").json()["error"]["message"]
    assert server.http.get("/health").status_code == 200
    assert states(server) == before and before["missing"] == "failed"
    assert server.metric("model_state", model_name="missing", state="failed") == 1


def test_mixed_requests_equal_each_model_alone(one_at_a_time, folders):
    server, params = one_at_a_time, SamplingParams(temperature=0, max_tokens=6)
    options = {name.replace("-", "_"): value for name, value in SMALL.items()}
    alone = {}
    with LLM(folders["llama"], enable_lora=True, **options) as llm:
        for name, lora in [("a", None), ("tuned", LoRARequest("tuned", 1, folders["adapter"]))]:
            outputs = llm.generate(TEXTS, params, lora_request=lora)
            alone[name] = [list(one.outputs[0].token_ids) for one in outputs]
    with LLM(folders["qwen3"], **options) as llm:
        alone["b"] = [list(one.outputs[0].token_ids) for one in llm.generate(TEXTS, params)]
    with LLM(folders["llama"], convert="embed", **options) as llm:
        alone["e"] = [pytest.approx(one.outputs.embedding, abs=1e-6) for one in llm.embed(TEXTS)]
    assert alone["a"] != alone["tuned"] != alone["b"]

    draw = random.Random(0)
    asked = [(draw.choice(list(alone)), draw.randrange(len(TEXTS))) for _ in range(90)]
    with ThreadPoolExecutor(60) as pool:
        replies = [pool.submit(answer, server, name, TEXTS[index]) for name, index in asked]
        while not all(reply.done() for reply in replies):
            assert len(processes(server)) <= 2  # an engine and the spare
            threading.Event().wait(0.1)
    assert [reply.result() for reply in replies] == [alone[name][i] for name, i in asked]
    wait_for(lambda: not server.http.get("/load").json()["server_load"])
    counts = [server.metric("request_params_n_count", model_name=name) for name in "abe"]
    assert counts == [sum(name in own for name, _ in asked) for own in (("a", "tuned"), "b", "e")]
    assert sum(server.metric("model_state", model_name=x, state="loaded") for x in "abe") == 1
    assert re.search(r"[abe] is unloading: [abe] needs its memory", server.log())


def test_what_a_model_was_given_outlives_its_unloading(one_at_a_time, folders):
    server, load = one_at_a_time, "/v1/load_lora_adapter"
    adapter = {"model": "a", "lora_path": folders["adapter"]}
    assert "another model" in server.refusal(load, lora_name="b", **adapter)["message"]
    assert server.http.post(load, json={"lora_name": "late", **adapter}).status_code == 200
    expected = answer(server, "tuned")

    def busy_client():  # keeps `a` from ever being idle
        while not is_done.is_set():
            assert answer(server, "late") == expected

    is_done, loads = threading.Event(), server.metric("model_loads_total", model_name="a")
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(busy_client) for _ in range(4)]
        try:
            assert answer(server, "b")
            wait_for(lambda: server.metric("model_loads_total", model_name="a") > loads)
        finally:
            is_done.set()
    assert [client.result() for client in clients] == [None] * 4
    assert server.post("/tokenize", model="b", prompt="the")["count"]
    server.refusal("/v1/embeddings", model="b", input="the")
    assert states(server).items() >= {"a": "loaded", "late": "loaded", "b": "unloaded"}.items()
    assert server.http.post("/v1/unload_lora_adapter", json={"lora_name": "late"}).is_success
    server.refusal("/v1/completions", 404, model="late", prompt="the")


def test_clients_that_leave_or_come_half_way_and_a_load_that_fails(one_at_a_time):
    server, path = one_at_a_time, "/v1/completions"
    expected = answer(server, "a")
    engine, spare = processes(server)
    with ThreadPoolExecutor(2) as pool:
        with stopped(engine):  # `a` is busy, so it stays, and a second request waits behind `cut`
            first = pool.submit(answer, server, "a")
            wait_for(lambda: server.http.get("/load").json()["server_load"] == 1)
            with waiting_client(server, "cut"):
                assert "full" in server.refusal(path, 503, model="cut", prompt="a")["message"]
        assert first.result() == answer(server, "a") == expected
        wait_for(lambda: states(server)["cut"] == "unloaded")
        assert processes(server) == [engine, spare]

        with stopped(engine):  # its unloading lasts until it is killed
            failing = pool.submit(server.refusal, path, 503, model="cut", prompt="a")
            wait_for(lambda: states(server)["a"] == "unloading")
            late = pool.submit(answer, server, "a")
            assert "truncated" in failing.result()["message"]
        assert late.result() == expected
    assert states(server)["cut"] == "failed" and is_gone(engine)
    assert server.metric("model_failures_total", model_name="cut") == 1


@pytest.mark.slow
def test_the_least_recently_used_makes_way_and_a_crash_costs_one_model(folders, tmp_path):
    shutil.copytree(folders["llama"], tmp_path / "own")
    models = {
        "p": {"model": folders["llama"], "pinned": True, "gpu-memory-utilization": 0.1},
        "a": {"model": str(tmp_path / "own"), "gpu-memory-utilization": 0.1},
        "b": {"model": folders["qwen3"], "gpu-memory-utilization": 0.1},
        "c": {"model": folders["qwen3"], "gpu-memory-utilization": 0.1},
    }
    shared = {"gpu-memory-utilization": 0.3, "max-engine-restarts": 0, "enable-dev-routes": True}
    with several(tmp_path, models, **shared) as server:
        assert states(server) == {"p": "loaded", "a": "unloaded", "b": "unloaded", "c": "unloaded"}
        llama, qwen, *_ = [answer(server, name) for name in "abac"]
        assert states(server) == {"p": "loaded", "a": "loaded", "b": "unloaded", "c": "loaded"}

        pinned, engine, *_ = processes(server)
        engine.kill()
        wait_for(lambda: states(server)["a"] == "failed")
        assert (answer(server, "p"), answer(server, "c")) == (llama, qwen)
        shutil.copytree(folders["qwen3"], tmp_path / "own", dirs_exist_ok=True)
        body = {"model": "a", "prompt": "the", "max_tokens": 1}
        wait_for(lambda: server.http.post("/v1/completions", json=body).is_success)
        assert answer(server, "a") == qwen

        assert server.http.post("/wake_up?model=p").is_success  # a call that could change it
        pinned.kill()
        wait_for(lambda: states(server)["p"] == "failed")
        error = server.refusal("/v1/completions", 503, model="p", prompt="the")
        assert "not loaded from its files again" in error["message"]
        assert server.http.get("/health").status_code == 200


@pytest.mark.slow
def test_an_idle_model_is_unloaded_and_a_server_stops_during_a_load(folders, tmp_path):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    models = {"a": {"model": folders["llama"], "chat-template": template}}
    with several(tmp_path, models, **{"unload-after": 0.5, "shutdown-timeout": 0}) as server:
        stored = server.post("/v1/responses", input="the", max_output_tokens=16)
        wait_for(lambda: states(server) == {"a": "unloaded"})
        assert server.http.get(f"/v1/responses/{stored['id']}").json() == stored
        assert server.metric("engine_up") == 0 and states(server) == {"a": "unloaded"}
        [spare] = processes(server)
        with stopped(spare), ThreadPoolExecutor(1) as pool:
            reply = pool.submit(server.http.post, "/v1/completions", json={"prompt": "the"})
            wait_for(lambda: len(processes(server)) == 2)
            children = processes(server)
            server.process.terminate()
            assert reply.result().status_code == httpx.codes.SERVICE_UNAVAILABLE
            assert server.process.wait(60) == 0
        assert all(map(is_gone, children))


@pytest.mark.slow
def test_a_share_that_was_estimated_too_low_is_raised(folders, tmp_path):
    """The estimate leaves out adapters' slots, and these take 400 MB."""
    total = HostMemory().usage().total
    large = {"enable-lora": True, "max-loras": 48, "max-lora-rank": 512}
    models = {"a": {"model": folders["llama"], **large}, "b": {"model": folders["qwen3"]}}
    with several(tmp_path, models, **{"gpu-memory-utilization": 1.2 * 2**30 / total}) as server:
        assert answer(server, "a")
        assert "a tries again with more memory" in server.log()


def test_two_models_cannot_share_a_name():
    result = run("serve", "one", "two", "--served-model-name=same", "--port=0")
    assert result.returncode == 1 and "`same` names two models" in result.stderr
