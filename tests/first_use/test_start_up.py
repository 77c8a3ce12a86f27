"""What a new user sees at the terminal. Models come from a small hub on the loopback interface."""

import fcntl
import hashlib
import json
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import termios
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from tests.server.launch import is_gone, run, start, wait_for
from tests.support.tokenizers import write_tiny_tokenizer

COMMIT = "a" * 40
needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")


class Hub(BaseHTTPRequestHandler):
    """org/open and org/gated hold a folder's files. org/slow never finishes sending its weights.

    org/mirrored is open, but its files are listed only by branch.
    """

    def do_GET(self):
        name, *rest = self.path.partition("?")[0].partition("/org/")[2].split("/")
        files = {path.name: path for path in self.server.folder.iterdir()}
        if not name or (name == "mirrored" and rest == ["revision", COMMIT]):
            return self.answer(404, b"{}")
        if self.path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in files]
            listing = {"id": f"org/{name}", "sha": COMMIT, "siblings": siblings}
            return self.answer(200, json.dumps(listing).encode())
        if name == "gated":
            return self.answer(401, b"{}", error="GatedRepo")
        stalls = name == "slow" and rest[-1] == "model.safetensors"
        return self.answer(200, files[rest[-1]].read_bytes(), stalls=stalls)

    do_HEAD = do_GET

    def answer(self, status, body, error="", stalls=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET" and stalls:
            self.rfile.read()  # until the client goes
        elif self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    """With a tokenizer, and no chat template."""
    return write_tiny_tokenizer(shutil.copytree(tiny_llama, tmp_path_factory.mktemp("hub") / "m"))


@pytest.fixture
def hub(model, tmp_path):
    """The variables that send a command to it, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = model
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "0",
            "HF_HUB_OFFLINE": "0",
        }
        server.shutdown()


@contextmanager
def at_terminal(*words, env):
    """The process, and a function that gives all that it has shown."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    os.set_blocking(ours, False)
    shown = bytearray()

    def screen():
        with suppress(OSError):
            while data := os.read(ours, 65536):
                shown.extend(data)
        return shown.decode(errors="replace")

    with start(*words, env=env | {"TERM": "xterm"}, stdout=theirs, stderr=theirs) as process:
        try:
            yield process, screen
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def paste_curl_line(log, **variables):
    [line] = re.findall(r"Try it +(curl .*)", log)
    env = {"PATH": os.environ["PATH"]} | variables
    return json.loads(subprocess.run(line, shell=True, env=env, capture_output=True).stdout)


@needs_curl
def test_a_first_start_shows_its_progress_and_a_request_that_works(hub, tmp_path):
    flags = ["--uds", tmp_path / "it's $x", "--disable-page"]
    with at_terminal("serve", "org/open", *flags, env=hub) as (process, screen):
        wait_for(lambda: re.search("Try it.*\n", screen()) or process.poll() is not None)
        stages = r"Downloading model.safetensors.*100%.*Loading the weights +\d+%\|.*Warming up"
        assert re.search(stages, screen(), re.S), screen()
        assert paste_curl_line(screen().replace("\r", ""))["object"] == "text_completion"
        page = ["curl", "--unix-socket", flags[1], "http://localhost/"]
        assert json.loads(subprocess.run(page, capture_output=True).stdout)["error"]["code"] == 404
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0 and "Traceback" not in screen()


def test_ctrl_c_during_a_download_leaves_nothing_running(hub):
    with at_terminal("serve", "org/slow", "--port=0", env=hub) as (process, screen):
        wait_for(lambda: re.search(r"model.safetensors: +0%", screen()))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 128 + signal.SIGINT
        assert screen().endswith("\n") and "Traceback" not in screen()
    assert children and all(map(is_gone, children))


def test_a_gated_model_gets_one_plain_line(hub):
    result = run("serve", "org/gated", "--port=0", env=hub)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "org/gated is gated" in line and "HF_TOKEN" in line


def test_the_summary_has_the_plan_and_not_the_key(server, smollm):
    log = server.log()
    assert re.search(rf"Model +{smollm} \(\w+\), with a context of 1,024 tokens", log)
    assert re.search(r"Platform +\w+: ", log) and f" {server.url}/\n" in log
    weights = re.search(r"([\d.]+) MiB of weights; up to .* of KV cache, for 2,048 tokens", log)
    assert float(weights[1]) > 135e6 / 2**20  # a byte for each, at the very least
    assert server.key not in log and "Loading the weights" not in log  # a file gets no bars


@needs_curl
def test_the_curl_line_suits_the_model(server, pooling_server):
    reply = paste_curl_line(server.log(), PACELINE_API_KEY=server.key)
    assert reply["choices"][0]["message"]["content"]
    reply = paste_curl_line(pooling_server.log())
    assert (
        reply["model"] == '<b>it\'s</b> $(exit) "é"' and len(reply["data"][0]["embedding"]) == 384
    )


def test_a_download_is_finished_from_a_mirror_that_lists_only_branches(hub):
    def generate():
        words = "generate", "org/mirrored", "Hi", "--max-tokens=1"
        with start(*words, env=hub, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            _, errors = process.communicate()
        assert process.returncode == 0, errors

    generate()
    [weights] = Path(hub["HF_HUB_CACHE"]).glob("*/snapshots/*/model.safetensors")
    weights.unlink()
    generate()
    assert weights.is_file()
