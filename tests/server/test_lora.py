"""Adapters as models of a real server."""

import json
import shutil

import pytest

from tests.server.launch import run, serving
from tests.support.adapters import write_adapter

FLAGS = ["--skip-tokenizer-init", "--served-model-name=base", "--enable-lora"]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def paths(tiny_llama, tmp_path_factory):
    return [str(write_adapter(tmp_path_factory.mktemp("lora"), tiny_llama, i)[0]) for i in (1, 2)]


@pytest.fixture(scope="module")
def adapted(tiny_llama, paths, tmp_path_factory):
    modules = ["--lora-modules", f"one={paths[0]}", json.dumps({"name": "two", "path": paths[1]})]
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    flags = [*FLAGS, *modules, "--api-key", "mine", "other"]
    with serving(tmp_path_factory.mktemp("adapted"), tiny_llama, *flags, env=env, key="mine") as s:
        yield s


def tokens(server, model):
    body = {"prompt": list(range(3, 83)), "temperature": 0, "return_token_ids": True}
    reply = server.post("/v1/completions", model=model, **body)
    assert reply["model"] == model
    return tuple(reply["choices"][0]["token_ids"])


def test_model_chooses_the_adapter(adapted, paths):
    cards = adapted.http.get("/v1/models").json()["data"]
    listed = [(card["id"], card["root"], card["parent"]) for card in cards[1:]]
    assert listed == [("one", paths[0], "base"), ("two", paths[1], "base")]
    assert len({tokens(adapted, card["id"]) for card in cards}) == 3


def test_loading_replacing_and_unloading(adapted, paths, tmp_path):
    def load(path, **more):
        body = {"lora_name": "new", "lora_path": str(path), **more}
        return adapted.http.post(LOAD, json=body).status_code

    assert load(shutil.copytree(paths[0], tmp_path, dirs_exist_ok=True)) == 200
    assert tokens(adapted, "new") == tokens(adapted, "one")
    assert load(paths[1]) == 400
    assert load(shutil.copytree(paths[1], tmp_path, dirs_exist_ok=True), load_inplace=True) == 200
    assert load(tmp_path / "nothing", load_inplace=True) == 400
    assert tokens(adapted, "new") == tokens(adapted, "two")
    assert adapted.http.post(UNLOAD, json={"lora_name": "new"}).status_code == 200
    adapted.refusal("/v1/completions", 404, model="new", prompt=[5])
    adapted.refusal(UNLOAD, 404, lora_name="new")


def test_another_key_cannot_replace_or_unload_an_adapter(adapted, paths):
    body, other = {"lora_name": "own", "lora_path": paths[0]}, {"authorization": "Bearer other"}
    assert adapted.http.post(LOAD, json=body).status_code == 200
    swap = body | {"lora_path": paths[1], "load_inplace": True}
    assert adapted.http.post(LOAD, json=swap, headers=other).status_code == 403
    assert adapted.http.post(UNLOAD, json=body, headers=other).status_code == 403
    assert tokens(adapted, "own") == tokens(adapted, "one")
    assert adapted.http.post(UNLOAD, json=body).status_code == 200


@pytest.mark.parametrize(
    ("name", "path", "param"),
    [
        ("base", "/", "lora_name"),
        ("", "/", "lora_name"),
        ("a", "", "lora_path"),
        ("a", "/\0", "lora_path"),
        ("a", "/" + "x" * 1000, "lora_path"),
        ("a", "not a name", "lora_path"),
    ],
)
def test_bad_loads(adapted, name, path, param):
    assert adapted.refusal(LOAD, lora_name=name, lora_path=path)["param"] == param


def test_loading_is_off_unless_enabled(tiny_llama, paths, tmp_path):
    with serving(tmp_path, tiny_llama, *FLAGS) as server:
        server.refusal(LOAD, 404, lora_name="one", lora_path=paths[0])


def test_a_bad_adapter_stops_the_start(tiny_llama, paths):
    flags = ["--max-lora-rank=4", "--port=0", "--lora-modules", f"one={paths[0]}"]
    result = run("serve", tiny_llama, *FLAGS, *flags)
    assert result.returncode and "'one'" in result.stderr and "max_lora_rank" in result.stderr
