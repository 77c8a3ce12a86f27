"""A trainer updates a server over gloo, and the server's engine is killed at bad moments."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from paceline import SamplingParams
from paceline.exceptions import WeightUpdateError
from tests.server.launch import serving, wait_for
from tests.training.support import PROMPT, Brake, Trainer, start

BODY = {
    "token_ids": PROMPT["prompt_token_ids"],
    "sampling_params": {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": 3},
}
ROLLOUT = {
    "prompt": PROMPT["prompt_token_ids"],
    "max_tokens": 400,
    "n": 8,
    "seed": 3,
    "ignore_eos": True,
    "return_token_ids": True,
    "return_weight_versions": True,
}


@contextmanager
def rollout_server(folder, model, *flags, timeout=60):
    transfer = json.dumps({"backend": "nccl", "timeout": timeout})
    flags += "--enable-dev-routes", "--weight-transfer-config", transfer, "--api-key=secret"
    flags += "--skip-tokenizer-init", "--num-gpu-blocks-override=256", "--platform=cpu"
    flags += "--cpu-threads=1", "--dtype=bfloat16", "--engine-stall-timeout=5"
    flags += "--logits-processors", f"{Brake.__module__}:Brake"
    with serving(folder, model, *flags, key="secret") as server:
        server.brake = folder / "brake"
        yield server


@pytest.fixture(scope="module")
def server(old, tmp_path_factory):
    with rollout_server(tmp_path_factory.mktemp("server"), old.folder) as server:
        yield server


@pytest.fixture
def trainer(server, old):
    trainer = connect(server)
    trainer.update(old.tensors, "old")
    return trainer


def connect(server):
    size = server.http.get("/get_world_size").json()["world_size"]
    return Trainer(lambda name, **body: server.post(f"/{name}", **body), size)


def scores(server, **headers):
    reply = server.http.post("/inference/v1/generate", json=BODY, headers=headers)
    assert reply.status_code == 200, reply.text
    positions = reply.json()["choices"][0]["logprobs"]["content"]
    return [{top["token_id"]: top["logprob"] for top in one["top_logprobs"]} for one in positions]


def near(expected, tolerance=1e-6):
    return [pytest.approx(position, abs=tolerance) for position in expected]


def engines(server):
    children = psutil.Process(server.process.pid).children()
    return sorted((c for c in children if "engine_main" in str(c.cmdline())), key=lambda c: c.pid)


def kill_engine(server, index=0):
    before = server.log().count("Started again")
    engines(server)[index].kill()
    wait_for(lambda: server.log().count("Started again") > before)


def rollout(server, midway, **fields):
    """Each sample's tokens and last chunk. `midway` is called once all samples have begun."""
    tokens, last = {}, {}
    server.brake.touch()
    body = ROLLOUT | {"stream": True, "vllm_xargs": {"brake": str(server.brake)}} | fields
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                if len(tokens) == body["n"] and server.brake.exists():
                    midway()
                    server.brake.unlink(missing_ok=True)
                [choice] = json.loads(line.removeprefix("data: "))["choices"]
                tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
                last[choice["index"]] = choice
    return [tokens[i] for i in sorted(tokens)], [last[i] for i in sorted(last)]


def undisturbed(checkpoint):
    params = SamplingParams(max_tokens=400, n=8, seed=3, ignore_eos=True)
    with start(checkpoint.folder, max_model_len=512, num_gpu_blocks_override=256) as llm:
        return [one.token_ids for one in llm.generate(PROMPT, params, use_tqdm=False)[0].outputs]


def test_an_update_and_its_version(server, trainer, old, new):
    assert scores(server) == near(old.scores)
    trainer.update({name: tensor.float() for name, tensor in new.tensors.items()}, "step 1")
    assert scores(server) == near(new.scores)
    assert server.http.get("/weight_info").json() == {"weight_version": "step 1"}
    server.post("/update_weight_version", new_version="renamed")
    [choice, *_] = server.post("/v1/completions", **ROLLOUT | {"max_tokens": 2})["choices"]
    assert choice["weight_versions"] == [{"version": "renamed", "start": 0, "end": 2}]
    info = server.http.get("/server_info?config_format=json").json()["vllm_config"]
    assert info["model_config"]["dtype"] == "torch.bfloat16"
    assert server.post("/reset_prefix_cache") == {"success": True}


def test_the_routes_need_the_key(server):
    for path in ("/pause", "/start_weight_update", "/update_weights", "/abort_requests"):
        assert httpx.post(server.url + path, json={}, trust_env=False).status_code == 401
    assert httpx.get(f"{server.url}/server_info", trust_env=False).status_code == 401


def test_a_refused_call_can_be_made_good_or_else_the_update_is_dropped(server, trainer, old, new):
    names = list(new.tensors)
    first, rest = ({name: new.tensors[name] for name in part} for part in (names[:9], names[9:]))
    wrong = rest | {names[-1]: new.tensors[names[-1]][:5]}
    server.refusal("/finish_weight_update", 409)
    for mends in (False, True):
        server.post("/start_weight_update")
        trainer.send(first)
        with pytest.raises(AssertionError, match="but the model has floats of shape"):
            trainer.send(wrong)
        if mends:
            trainer.send(rest)
        assert server.http.post("/finish_weight_update").status_code == (200 if mends else 409)
        assert scores(server) == near((new if mends else old).scores)

    server.post("/start_weight_update")
    error = server.refusal("/update_weights", update_info={"ipc_handles_pickled": "gAQu"})
    assert "pickle" in error["message"]
    with pytest.raises(WeightUpdateError, match="pickle"):
        trainer.group.await_workers()
    server.refusal("/finish_weight_update", 409)


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_that_ends_the_requests(server, trainer, mode, reason):
    def pause():
        server.post(f"/pause?mode={mode}")
        assert not server.metric("num_requests_running")
        assert "paused" in server.refusal("/inference/v1/generate", 503, **BODY)["message"]

    _, endings = rollout(server, pause, n=1, max_tokens=400 if mode == "abort" else 60)
    assert endings[0]["finish_reason"] == reason
    assert server.http.get("/is_paused").json() == {"is_paused": True}
    server.post("/resume")
    assert scores(server)


@pytest.mark.parametrize("clears", [True, False])
def test_a_pause_that_keeps_the_requests_and_perhaps_the_cache(server, trainer, new, clears):
    def update():
        server.post(f"/pause?mode=keep&clear_cache={clears}")
        trainer.update(new.tensors, "new")
        assert server.metric("num_requests_running") == (0 if clears else 8)
        server.post("/resume")

    tokens, endings = rollout(server, update)
    for sample, ending in zip(tokens, endings, strict=True):
        first, second = ending["weight_versions"]
        assert (first["version"], second["version"]) == ("old", "new")
        assert first["end"] == second["start"] < second["end"] == len(sample) == 400


def test_abort_requests(server, trainer):
    def abort():
        assert server.post("/abort_requests", request_ids=["cmpl-other"])["aborted"] == 0
        assert server.post("/abort_requests", request_ids=["cmpl-mine"])["aborted"] == 1

    assert rollout(server, abort, request_id="mine")[1][-1]["finish_reason"] == "abort"


def test_an_engine_killed_in_a_rollout_goes_on_with_the_updated_weights(server, trainer, old, new):
    def kill():
        engine = engines(server)[0]
        engine.suspend()
        assert server.metric("num_requests_running") == 8
        kill_engine(server)

    trainer.update(new.tensors, "new")
    tokens, endings = rollout(server, kill)
    assert tokens == undisturbed(new) != undisturbed(old)
    assert endings[0]["weight_versions"] == [{"version": "new", "start": 0, "end": 400}]
    trainer.update(old.tensors)  # with no new init: it forms the group anew
    assert scores(server) == near(old.scores)


def test_an_engine_killed_in_an_update_comes_back_with_the_last_one(server, trainer, old, new):
    def items():
        for index, item in enumerate(old.tensors.items()):
            if index == 12:
                waiting.append(pool.submit(scores, server))
                wait_for(lambda: server.http.get("/load").json()["server_load"])
                engines(server)[0].kill()
            yield item

    trainer.update(new.tensors, "new")
    server.post("/start_weight_update")
    with ThreadPoolExecutor(1) as pool:
        waiting = []
        with pytest.raises(AssertionError, match="engine failed"):
            trainer.send(old.tensors, items())
        assert waiting[0].result() == near(new.scores)
    assert "dropped" in server.refusal("/finish_weight_update", 409)["message"]
    assert server.http.get("/weight_info").json() == {"weight_version": "new"}
    trainer.update(old.tensors)
    assert scores(server) == near(old.scores)


def test_without_its_weights_it_refuses_to_serve_until_it_has_them(server, trainer, new):
    [file] = (
        path
        for path in Path(f"/proc/{server.process.pid}/fd").iterdir()
        if path.exists() and "memfd:paceline-weights" in os.readlink(path)
    )
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and not file.stat().st_nlink
    server.post("/start_weight_update")
    server.refusal("/sleep?level=2", 409)
    server.post("/finish_weight_update")
    for path in ("/sleep?level=2", "/wake_up"):
        assert server.http.post(path).status_code == 200
    assert file.stat().st_size == 0
    for _ in range(2):
        assert "out of date" in server.refusal("/inference/v1/generate", 503, **BODY)["message"]
        assert [server.http.get(path).status_code for path in ("/health", "/live")] == [503, 200]
        if _ == 0:
            kill_engine(server)
    trainer.update(new.tensors)
    assert scores(server) == near(new.scores) and server.http.get("/health").status_code == 200


@pytest.mark.slow
def test_replicas_of_several_ranks_and_a_trainer_that_goes_away(tmp_path, old, new):
    def all_score(checkpoint):
        for rank in "01":
            assert scores(server, **{"X-data-parallel-rank": rank}) == near(checkpoint.scores, 0.02)

    with rollout_server(tmp_path, old.folder, "-tp=2", "-dp=2", timeout=8) as server:
        trainer = connect(server)
        trainer.update(new.tensors)
        kill_engine(server, 1)
        all_score(new)
        server.post("/start_weight_update")
        trainer.send(old.tensors)
        all_score(new)  # once the update has timed out
        assert "made no call" in server.refusal("/finish_weight_update", 409)["message"]
        trainer.update(old.tensors)
        all_score(old)
