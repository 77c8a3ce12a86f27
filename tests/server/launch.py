"""Real `paceline` processes for tests. Servers listen on a free loopback port."""

import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from paceline.process import child_environment

# SmolLM2's tokenizer in front of one small random layer, where only speed matters.
TOY_FLAGS = [
    "--load-format=dummy",
    "--hf-overrides.num_hidden_layers=1",
    "--hf-overrides.hidden_size=64",
    "--hf-overrides.intermediate_size=64",
    "--hf-overrides.num_attention_heads=1",
    "--hf-overrides.num_key_value_heads=1",
]
HELLO = [{"role": "user", "content": "What is the capital of France?"}]


def start(*words, env=None, **settings):
    ours = ("VLLM_", "PACELINE_", "OPENAI_")
    inherited = {k: v for k, v in child_environment().items() if not k.startswith(ours)}
    command = [sys.executable, "-m", "paceline", *map(str, words)]
    return subprocess.Popen(command, env=inherited | (env or {}), text=True, **settings)


def run(*words, stdin="", env=None):
    pipe = subprocess.PIPE
    with start(*words, env=env, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout=240)
        finally:
            process.kill()
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def together(*calls):
    """Their results. Requests that share steps take little longer than one does."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Server:
    def __init__(self, process, log_path, key):
        self.process, self._log_path, self.key = process, log_path, key
        wait_for(lambda: process.poll() is not None or "Serving" in self.log())
        assert process.poll() is None, self.log()
        self.url = re.search(r"Serving .* at (\S+)", self.log())[1]
        self.children = psutil.Process(process.pid).children(recursive=True)
        uds = self.url.removeprefix("unix:") if self.url.startswith("unix:") else None
        self.http = httpx.Client(
            base_url="http://paceline" if uds else self.url,
            transport=httpx.HTTPTransport(uds=uds),
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=120,
            trust_env=False,
        )

    def log(self):
        return self._log_path.read_text()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.http.base_url.port), 120)

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return strict_json(reply.text)

    def events(self, path, **body):
        reply = self.http.post(path, json=body | {"stream": True})
        assert reply.status_code == 200, reply.text
        assert reply.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = reply.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]

    def complete(self, prompt, **body):
        """The first choice, greedy unless told otherwise."""
        body = {"temperature": 0} | body
        return self.post("/v1/completions", prompt=prompt, **body)["choices"][0]

    def chat(self, messages=HELLO, **body):
        body = {"temperature": 0, "max_tokens": 12} | body
        return self.post("/v1/chat/completions", messages=messages, **body)

    def refusal(self, path, status=400, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == status, reply.text
        error = reply.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"} and error["code"] == status
        return error

    def tokens(self, text):
        return self.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = (
            sample.value
            for sample in self.samples()
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        )
        return value

    def is_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return (
            not any(map(self.metric, gauges)) and not self.http.get("/load").json()["server_load"]
        )


@contextmanager
def serving(folder, *flags, env=None, key=None, may_log_errors=False, **settings):
    log_path = folder / "server.log"
    with log_path.open("w") as log:
        words = "serve", "--seed=0", *flags, "--port", "0"  # so that sampling tests repeat
        process = start(*words, env=env, stdout=log, stderr=log, **settings)
    try:
        server = Server(process, log_path, key)
        with server.http:
            yield server
        assert may_log_errors or "Traceback" not in server.log(), server.log()
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()
