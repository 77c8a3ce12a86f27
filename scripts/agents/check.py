"""Runs real coding agents against a server, each through a tool call and its result.

    npm install --prefix FOLDER @openai/codex @anthropic-ai/claude-code opencode-ai \\
        ai @ai-sdk/openai @ai-sdk/openai-compatible @ai-sdk/anthropic zod
    python scripts/agents/check.py FOLDER TEMPLATE.jinja [--only NAME ...] [--keep FOLDER]

The template must end turns with <|im_end|>, as Qwen's do. The model has SmolLM2's tokenizer and one
random layer, and a script forces its words, under the server's grammars. A proxy adds that script
to each request, changes nothing else, and records the replies.

Agents call outside addresses unasked, so everything runs in a Linux network namespace with only
loopback. Each agent gets an empty environment and home, and a dummy key.
"""

import argparse
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from paceline.text.auto import get_tokenizer

HERE = Path(__file__).resolve().parent
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL, CONTEXT, MAX_OUTPUT = "local", 131072, 16384
PORT, SERVER_PORT = 8000, 8001
URL = f"http://127.0.0.1:{PORT}"
QUESTION, NOTE, ANSWER = "What does note.txt say?", "The password is tangerine.", "It is a fruit."
MIN_CACHED_SHARE = 0.9
PATIENCE_S = 300


@dataclass
class Agent:
    command: list[str]
    tool: str
    arguments: dict[str, Any]
    result: str = NOTE  # what the tool's result must hold
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # under its home


def agents(modules: Path) -> dict[str, Agent]:
    """With the settings of docs/agents.md, and those that let each run unattended."""
    codex_config = f"""\
model = "{MODEL}"
model_provider = "paceline"
model_context_window = {CONTEXT}

[model_providers.paceline]
name = "paceline"
base_url = "{URL}/v1"
env_key = "PACELINE_API_KEY"
"""
    codex = [str(modules / ".bin/codex"), "exec", "--skip-git-repo-check"]
    codex += ["--sandbox", "danger-full-access", QUESTION]
    patch = '*** Begin Patch\n*** Add File: new.txt\n+say "<hi>" \\ é\n*** End Patch\n'
    opencode_config = {
        "model": f"paceline/{MODEL}",
        "provider": {
            "paceline": {
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": f"{URL}/v1", "apiKey": "dummy"},
                "models": {MODEL: {"limit": {"context": CONTEXT, "output": MAX_OUTPUT}}},
            }
        },
    }
    return {
        "codex": Agent(
            codex,
            "exec_command",
            {"cmd": "cat note.txt"},
            env={"PACELINE_API_KEY": "dummy"},
            files={".codex/config.toml": codex_config},
        ),
        "codex-patch": Agent(  # it offers apply_patch only to a model whose name it knows
            [*codex, "--model", "gpt-5.5"],
            "apply_patch",
            {"input": patch},
            result="A new.txt",
            env={"PACELINE_API_KEY": "dummy"},
            files={".codex/config.toml": codex_config},
        ),
        "claude-code": Agent(
            [str(modules / ".bin/claude"), "--print", QUESTION],
            "Bash",
            {"command": "cat note.txt"},
            env={
                "ANTHROPIC_BASE_URL": URL,
                "ANTHROPIC_AUTH_TOKEN": "dummy",
                "ANTHROPIC_MODEL": MODEL,
                **{f"ANTHROPIC_DEFAULT_{s}_MODEL": MODEL for s in ("OPUS", "SONNET", "HAIKU")},
                "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
                "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(MAX_OUTPUT),
            },
        ),
        "opencode": Agent(
            [str(modules / ".bin/opencode"), "run", QUESTION],
            "read",
            {"filePath": "note.txt"},
            files={".config/opencode/opencode.json": json.dumps(opencode_config)},
        ),
        **{
            f"ai-sdk-{provider}": Agent(
                ["node", "../ai_sdk.mjs", provider, f"{URL}/v1", MODEL],
                "read_file",
                {"path": "note.txt"},
                files={"ai_sdk.mjs": (HERE / "ai_sdk.mjs").read_text()},
            )
            for provider in ("openai", "compatible", "anthropic")
        },
    }


@dataclass
class Exchange:
    request: str  # the method and the path
    step: str  # "call", "answer", or "other" for such requests as that for a title
    status: int
    body: bytes
    reply: bytes

    def tokens(self) -> tuple[int, int]:
        """Of the prompt: all, and those that were cached."""

        def last(names: bytes) -> int:
            return int([b"0", *re.findall(rb'"(?:%b)":(\d+)' % names, self.reply)][-1])

        apart = last(b"cache_read_input_tokens")  # as Anthropic counts
        return last(b"input_tokens|prompt_tokens") + apart, last(b"cached_tokens") + apart


class Director:
    """Decides what the model says to each request of one agent."""

    def __init__(self, tokenizer: Any, agent: Agent) -> None:
        self.exchanges: list[Exchange] = []
        self._tokenizer, self._agent = tokenizer, agent

    def direct(self, body: dict[str, Any]) -> str:
        """Adds the script to the body, and returns the step."""
        agent, text = self._agent, json.dumps(body)
        step, message = "other", {"content": "A title"}
        if f'"name": "{agent.tool}"' in text:
            step, message = "answer", {"content": ANSWER}
            if agent.result not in text and not self.steps("call"):
                function = {"name": agent.tool, "arguments": agent.arguments}
                call = {"id": "call00001", "type": "function", "function": function}
                step, message = "call", {"content": "", "tool_calls": [call]}
        closers = [self._tokenizer.eos_token_id, *map(self._tokenizer.convert_tokens_to_ids, '"}')]
        body["vllm_xargs"] = {"script": self._as_written(message), "closers": closers}
        return step

    def steps(self, step: str) -> list[Exchange]:
        return [exchange for exchange in self.exchanges if exchange.step == step]

    def _as_written(self, message: dict[str, Any]) -> list[int]:
        """The message as the template has the model write it."""
        question = [{"role": "user", "content": QUESTION}]
        reply = {"role": "assistant", "reasoning_content": "Let me see.", **message}
        render = self._tokenizer.apply_chat_template
        prompt = render(question, add_generation_prompt=True, tokenize=False)
        whole = render([*question, reply], tokenize=False)
        if not whole.startswith(prompt):
            sys.exit("The template writes a reply that does not follow its own prompt.")
        text, end, _ = whole.removeprefix(prompt).partition("<|im_end|>")
        return list(self._tokenizer.encode(text + end, add_special_tokens=False))


class Proxy(BaseHTTPRequestHandler):
    director: Director

    def relay(self) -> None:
        body = sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        step = "other"
        if self.path.partition("?")[0].endswith(("/responses", "/messages", "/completions")):
            step = self.director.direct(fields := json.loads(body))
            sent = json.dumps(fields).encode()
        headers = {k: v for k, v in self.headers.items() if k.lower() != "content-length"}
        status, kind, reply = fetch(self.command, self.path, sent, headers)
        exchange = Exchange(f"{self.command} {self.path}", step, status, body, reply)
        self.director.exchanges.append(exchange)
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    do_GET = do_HEAD = do_POST = do_DELETE = relay

    def log_message(self, format: str, *args: Any) -> None:
        pass


def fetch(method: str, path: str, body: bytes, headers: dict[str, str]) -> tuple[int, str, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", SERVER_PORT, timeout=PATIENCE_S)
    try:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.getheader("content-type", "text/plain"), reply.read()
    finally:
        connection.close()


@contextmanager
def serving(model: Path, template: Path, log_path: Path) -> Iterator[None]:
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": CONTEXT}
    command = [sys.executable, "-m", "paceline", "serve", str(model), f"--port={SERVER_PORT}"]
    command += ["--load-format=dummy", "--hf-overrides", json.dumps(sizes), "--cpu-threads=1"]
    command += ["--chat-template", str(template), "--served-model-name", MODEL, "gpt-5.5"]
    command += ["--logits-processors=scripted:Scripted", "--enable-prompt-tokens-details"]
    command += ["--api-key=dummy", "--enable-log-requests", f"--max-log-len={8 * CONTEXT}"]
    path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    with log_path.open("w") as log:
        env = os.environ | {"PYTHONPATH": path}
        server = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while "Serving" not in log_path.read_text():
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The server did not start:\n{log_path.read_text()}")
            time.sleep(0.5)
        yield
    finally:
        server.terminate()
        server.wait()


def run(agent: Agent, home: Path, modules: Path) -> subprocess.CompletedProcess[str]:
    for name, text in {"project/note.txt": NOTE, **agent.files}.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    (home / "node_modules").symlink_to(modules)
    path = os.pathsep.join([str(Path(shutil.which("node") or "").parent), os.defpath])
    # A process namespace of its own ends whatever the agent leaves running.
    limited = ["timeout", "--signal=KILL", str(PATIENCE_S)]
    limited += ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return subprocess.run(
        [*limited, *agent.command],
        cwd=home / "project",
        env={"HOME": str(home), "PATH": path, **agent.env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def judge(
    agent: Agent, director: Director, done: subprocess.CompletedProcess[str]
) -> tuple[bool, str]:
    printed = done.stdout
    for exchange in director.exchanges:
        if exchange.status >= 400:
            return False, f"{exchange.request} got {exchange.status}: {exchange.reply[:500]!r}"
    calls, answers = director.steps("call"), director.steps("answer")
    if not (calls and answers and agent.result in answers[0].body.decode()):
        return False, f"The tool's result did not come back. It printed: {printed[-1000:]}"
    if done.returncode or ANSWER not in printed:
        return False, f"It did not finish. It printed: {printed[-1000:]}"
    (first, _), (_, cached) = calls[0].tokens(), answers[0].tokens()
    share = min(cached, first) / first
    figures = (
        f"{len(director.exchanges)} requests; {share:.1%} of the first turn's {first:,} tokens"
    )
    return share > MIN_CACHED_SHARE, f"{figures} were cached in the second"


def check(options: argparse.Namespace, folder: Path) -> bool:
    modules, template = options.folder.resolve() / "node_modules", options.template.resolve()
    tokenizer = get_tokenizer(options.model, chat_template=str(template))
    proxy = ThreadingHTTPServer(("127.0.0.1", PORT), Proxy)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    have_passed = True
    with serving(options.model, template, folder / "server.log"):
        for name, agent in agents(modules).items():
            if options.only and name not in options.only:
                continue
            Proxy.director = director = Director(tokenizer, agent)
            done = run(agent, folder / name, modules)
            (folder / name / "printed.txt").write_text(done.stdout)
            for number, exchange in enumerate(director.exchanges):
                (folder / name / f"{number}.request").write_bytes(exchange.body)
                (folder / name / f"{number}.reply").write_bytes(exchange.reply)
            has_passed, words = judge(agent, director, done)
            print(f"{name}: {'passed' if has_passed else 'FAILED'}. {words}", flush=True)
            have_passed &= has_passed
    return have_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="Where npm installed the agents.")
    parser.add_argument("template", type=Path, help="A chat template.")
    parser.add_argument("--only", nargs="+", choices=list(agents(Path())), help="Agents to run.")
    parser.add_argument("--keep", type=Path, help="A new folder for the logs and the requests.")
    parser.add_argument("--model", type=Path, help=argparse.SUPPRESS)  # given inside the namespace
    options = parser.parse_args()
    if options.model is None:
        names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
        model = snapshot_download(TOKENIZER, allow_patterns=names)
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        inside = [sys.executable, *sys.argv, "--model", model]
        os.execvp("unshare", ["unshare", "--net", *as_root, *inside])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This network namespace has more than loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory(prefix="paceline-agents-") as scratch:
        folder = (options.keep or Path(scratch, "run")).resolve()
        folder.mkdir()
        sys.exit(0 if check(options, folder) else 1)


if __name__ == "__main__":
    main()
