"""The hub's real client against a small hub on the loopback interface."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, scan_cache_dir

from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError

OLD, NEW = "a" * 40, "b" * 40
FILES = ("config.json", "model.safetensors")


class Hub(BaseHTTPRequestHandler):
    """Each file holds its commit, so that a test can see which one it got."""

    def do_GET(self):
        if "/org/" not in self.path:
            return self.answer(404)
        self.server.paths.append(self.path)
        name, *rest = self.path.partition("?")[0].partition("/org/")[2].split("/")
        commit = {"main": self.server.main, OLD: OLD, NEW: NEW}.get(rest[1] if rest else "main")
        if name == "missing":
            return self.answer(401, error="RepoNotFound")
        if commit is None:
            return self.answer(404, error="RevisionNotFound")
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in FILES]
            return self.answer(200, {"id": f"org/{name}", "sha": commit, "siblings": siblings})
        if name == "gated":
            return self.answer(401, error="GatedRepo")
        return self.answer(200, {"commit": commit, "file": rest[2]}, commit=commit)

    do_HEAD = do_GET

    def answer(self, status, content=None, error="", commit=""):
        body = json.dumps(content or {}).encode()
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
        server.paths, server.main = [], OLD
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


def test_a_cached_model_needs_no_request(hub, tmp_path):
    def look():
        files = ModelFiles("org/model")
        return files.read_json("config.json")["commit"], files.find("chat_template.jinja")

    assert look() == (OLD, None)
    assert hub.paths
    hub.paths.clear()
    assert look() == (OLD, None)
    assert hub.paths == []
    [repo] = scan_cache_dir(tmp_path).repos
    assert repo.refs["main"].commit_hash == OLD


def test_files_come_from_one_commit_while_the_branch_moves(hub):
    ModelFiles("org/model").require("config.json")
    hub.main = NEW
    assert ModelFiles("org/model").read_json("model.safetensors")["commit"] == OLD
    assert ModelFiles("org/model", NEW).read_json("model.safetensors")["commit"] == NEW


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


def test_offline_with_part_of_a_copy(go_offline, tmp_path):
    ModelFiles("org/model").require("config.json")
    go_offline()
    files = ModelFiles("org/model")
    assert files.read_json("config.json")["commit"] == OLD
    assert files.find("chat_template.jinja") is None
    with pytest.raises(ModelLoadError, match=r"has no model.safetensors, and the hub is out of"):
        files.require("model.safetensors")
    assert not list(tmp_path.glob("*/.no_exist"))  # unknown is not absent


def test_a_name_cannot_leave_the_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(ModelLoadError, match="outside its own folder"):
        ModelFiles(str(tmp_path / "model")).find("../other.json")
