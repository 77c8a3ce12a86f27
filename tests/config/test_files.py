"""The hub's real client against a small hub on the loopback interface."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from paceline.config import EngineArgs, ModelConfig
from paceline.config.commits import pin_commits
from paceline.config.files import ModelFiles
from paceline.config.pooling import read_pooling
from paceline.exceptions import ModelLoadError
from paceline.lora.request import LoRARequest
from paceline.process.payloads import decode_options, encode_options
from paceline.requests.adapters import AdapterFinder
from tests.support.gguf_files import write_gguf

OLD, NEW = "a" * 40, "b" * 40
FILES = ("config.json", "model.safetensors", "modules.json", "adapter_config.json")
FILES += ("adapter_model.safetensors",)
BERT = {"model_type": "bert", "hidden_size": 8, "max_position_embeddings": 8}


class Hub(BaseHTTPRequestHandler):
    """Each file holds its commit, so that a test can see which one it got."""

    def do_GET(self):
        if "/org/" not in self.path:
            return self.answer(404)
        self.server.paths.append(self.path)
        if self.server.is_silent:
            return self.rfile.read()  # until the client gives up
        name, *rest = self.path.partition("?")[0].partition("/org/")[2].split("/")
        commit = {"main": self.server.main, OLD: OLD, NEW: NEW}.get(rest[1] if rest else "main")
        if name == "missing":
            return self.answer(401, error="RepoNotFound")
        if commit is None:
            return self.answer(404, error="RevisionNotFound")
        files = self.server.contents or FILES
        if rest[:1] == ["tree"]:
            tree = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
            return self.answer(200, tree) if self.server.has_trees else self.answer(404)
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in files]
            return self.answer(200, {"id": f"org/{name}", "sha": commit, "siblings": siblings})
        if name == "gated":
            return self.answer(401, error="GatedRepo")
        if self.server.contents:
            return self.answer(200, files["/".join(rest[2:])], commit=commit)
        return self.answer(200, {"commit": commit, "file": rest[2]}, commit=commit)

    do_HEAD = do_GET

    def answer(self, status, content=None, error="", commit=""):
        body = content if isinstance(content, bytes) else json.dumps(content or {}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def point_client_at(monkeypatch, port):
    url = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.main, server.is_silent, server.has_trees = [], OLD, False, True
        server.contents = {}  # other files than the usual ones, with their bytes
        point_client_at(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["offline mode", "no connection"])
def go_offline(request, monkeypatch, hub):
    with socket.socket() as deaf:  # bound but not listening, so it refuses connections
        deaf.bind(("127.0.0.1", 0))
        if request.param == "offline mode":
            yield lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        else:
            yield lambda: point_client_at(monkeypatch, deaf.getsockname()[1])


def look(revision=None):
    files = ModelFiles("org/model", revision)
    return files.read_json("config.json")["commit"], files.find("chat_template.jinja")


def test_a_cached_model_needs_one_request_and_a_commit_none(hub):
    assert look() == (OLD, None)
    hub.paths.clear()
    assert look() == (OLD, None)
    assert len(hub.paths) == 1
    assert look(OLD) == (OLD, None)
    assert len(hub.paths) == 1


def test_a_start_takes_the_current_commit_and_keeps_to_it(hub, tmp_path):
    files = ModelFiles("org/model")
    files.require("config.json")
    hub.main = NEW
    assert files.read_json("model.safetensors")["commit"] == OLD
    assert look() == (NEW, None)
    [repo] = scan_cache_dir(tmp_path).repos
    assert repo.refs["main"].commit_hash == NEW


def test_the_options_carry_every_commit_to_other_processes(hub):
    args = EngineArgs("org/model", tokenizer="org/tokens", spec_model="org/drafter")
    pin_commits(args)
    hub.main = NEW
    args = decode_options(encode_options(args))
    assert ModelConfig.load(args).get("commit") == OLD
    assert args.tokenizer_revision == args.speculative_config["revision"] == OLD


def test_an_adapter_keeps_its_commit_until_it_is_loaded_again(hub):
    finder = AdapterFinder(EngineArgs("org/model", enable_lora=True))
    request = LoRARequest("a", 1, "org/adapter")
    first = finder.find(request)
    hub.main = NEW
    hub.paths.clear()
    assert finder.find(request) == first and not hub.paths
    assert NEW in finder.find(request, afresh=True).weights_path


def test_a_silent_hub_is_not_waited_for(hub, monkeypatch, caplog):
    look()
    monkeypatch.setattr("paceline.config.hub._TIMEOUT_WITH_A_COPY_S", 0.05)
    hub.main, hub.is_silent = NEW, True
    assert look() == (OLD, None)
    assert "Using the cached copy" in caplog.text


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [
        ("org/missing", None, "no folder or hub model named 'org/missing'. Check the spelling"),
        ("org/gated", None, "org/gated is gated.*HF_TOKEN"),
        ("org/model", "v9", "no revision 'v9'"),
        ("a/b/c", None, "neither a folder nor a Hugging Face name"),
        ("my model", None, "neither a folder nor a Hugging Face name"),
        ("./nowhere", None, "is not a folder"),
    ],
)
def test_a_wrong_name_gets_one_plain_line(hub, tmp_path, name, revision, words):
    with pytest.raises(ModelLoadError, match=words) as caught:
        ModelFiles(name, revision).require("config.json")
    assert "\n" not in str(caught.value)
    assert not list(tmp_path.glob("*/refs/*"))


def test_offline_with_no_copy(go_offline):
    go_offline()
    with pytest.raises(ModelLoadError, match=r"org/model.*give a folder"):
        ModelFiles("org/model").require("config.json")


def test_offline_with_part_of_a_copy(go_offline):
    look()
    go_offline()
    assert look() == (OLD, None)
    for find in (ModelFiles("org/model").find, ModelFiles("org/model").probe):
        with pytest.raises(ModelLoadError, match=r"has no modules.json, and the hub is out of"):
            find("modules.json")


def test_offline_a_file_that_the_cache_never_heard_of_is_not_absent(go_offline):
    hf_hub_download("org/model", "config.json")  # as another tool would, with no listing
    go_offline()
    args = EngineArgs("org/model", hf_overrides=BERT)
    with pytest.raises(ModelLoadError, match=r"whether it has a modules.json.*give its folder"):
        read_pooling(args, ModelConfig.load(args))
    args = EngineArgs("org/model", hf_overrides={"architectures": ["LlamaForCausalLM"]})
    assert read_pooling(args, ModelConfig.load(args)) is None


def test_a_mirror_with_no_tree_listing(hub):
    hub.has_trees = False
    assert look() == look(OLD) == (OLD, None)


@pytest.mark.parametrize("has_trees", [True, False])
def test_a_type_picks_its_gguf_files_and_finds_them_offline(
    hub, go_offline, tiny_llama, tmp_path_factory, has_trees
):
    folder = tmp_path_factory.mktemp("split")
    write_gguf(tiny_llama, folder / "m-Q8_0.gguf", split_max_tensors=8)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in sorted(folder.iterdir())}
    others = ("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "README.md")
    hub.contents, hub.has_trees = parts | dict.fromkeys(others, b"text"), has_trees

    def fetch():
        config = ModelConfig.load(EngineArgs("org/model-GGUF:q8_0"))
        return config.vocab_size, [path.read_bytes() for path in config.files.gguf.paths]

    assert len(parts) == 3 and fetch() == (1003, list(parts.values()))
    assert not [path for path in hub.paths if path.endswith(others)]
    with pytest.raises(ModelLoadError, match=r"/m-Q4_K_M.gguf is not a GGUF file"):
        ModelFiles("org/model-GGUF").require("config.json")
    with pytest.raises(ModelLoadError, match=r"no file for Q5_0.*Q8_0/m-Q8_0.gguf, m-Q4_K_M"):
        ModelFiles("org/model-GGUF:Q5_0").require("config.json")
    go_offline()
    assert fetch() == (1003, list(parts.values()))


def test_a_name_cannot_leave_the_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(ModelLoadError, match="outside its own folder"):
        ModelFiles(str(tmp_path / "model")).find("../other.json")
