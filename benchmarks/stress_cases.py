"""For the soak: requests and faults that could end a server, or stall its other clients.

Each takes the server, raises if it misbehaves, and returns a few words on what happened. They judge
by replies and by the order of events, and never by speed.
"""

import itertools
import json
import re
import select
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import httpx
import psutil

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BATCH = 64
SERVER_FLAGS = [
    f"--max-num-seqs={BATCH}",
    "--max-num-batched-tokens=256",
    "--max-model-len=4096",
    "--scheduling-policy=priority",
    "--http-timeout-client=5",
    "--enable-dev-routes",
]
_START = b"POST /tokenize HTTP/1.1\r\ncontent-le"
HALF_SENT = [b"", _START, _START + b"ngth: 99\r\n\r\n{"]
_serial = itertools.count()  # keeps prompts and grammars out of the server's caches


class Target:
    """The server. Each request has a connection of its own."""

    def __init__(self, url: str, patience_s: float) -> None:
        self.url, self.patience_s = url, patience_s
        no_reuse = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=url, timeout=patience_s, limits=no_reuse, trust_env=False)

    def post(
        self, allowed: tuple[int, ...], path: str = COMPLETIONS, **body: Any
    ) -> httpx.Response:
        reply = self.http.post(path, content=encode(body))
        assert reply.status_code in allowed, (reply.status_code, reply.text[:300])
        return reply

    @contextmanager
    def stream(self, **body: Any) -> Iterator[Iterator[dict[str, Any]]]:
        """The choices of a completion, once the server has queued it."""
        with self.http.stream(
            "POST", COMPLETIONS, content=encode(body | {"stream": True})
        ) as reply:
            assert reply.status_code == 200, reply.read()[:300]
            lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
            yield (json.loads(line.removeprefix("data: "))["choices"][0] for line in lines)

    def connect(self, data: bytes = b"") -> socket.socket:
        sock = socket.create_connection(("127.0.0.1", self.http.base_url.port), self.patience_s)
        with suppress(ConnectionError):  # a full server may drop it at once
            sock.sendall(data)
        return sock

    def send(self, **body: Any) -> socket.socket:
        """A completion whose reply the caller reads, or not."""
        content = encode(body)
        head = f"POST {COMPLETIONS} HTTP/1.1\r\ncontent-length: {len(content)}\r\n\r\n"
        return self.connect(head.encode() + content)

    def metric(self, name: str) -> float:
        text = self.http.get("/metrics").text
        return sum(map(float, re.findall(rf"(?m)^vllm:{name}{{.*}} (\S+)$", text)))

    def time_liveness(self) -> float:
        started = time.monotonic()
        self.http.get("/live").raise_for_status()
        return time.monotonic() - started

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + self.patience_s
        while not condition():
            assert time.monotonic() < deadline, "a wait never ended"
            time.sleep(0.05)


def encode(body: dict[str, Any]) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def new_prompt(length: int) -> list[int]:
    return [10 + number for number in divmod(next(_serial), 200)] + [5] * (length - 2)


def at_once(*calls: Callable[[], httpx.Response]) -> str:
    with ThreadPoolExecutor(len(calls)) as pool:
        statuses = Counter(pool.map(lambda call: call().status_code, calls))
    return ", ".join(f"{count} got {status}" for status, count in sorted(statuses.items()))


def has_ended(sock: socket.socket) -> bool:
    """Whether the server has closed its end, which this tells without reading."""
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(0))


def grammar_processes() -> set[psutil.Process]:
    """Those of this script's own server."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "paceline.grammar.host_main" in process.cmdline():
                found.add(process)
    return found


def choose(target: Target) -> None:
    """A quick grammar that has to be compiled."""
    word = f"word{next(_serial)}"
    reply = target.post((200,), prompt="Hi", structured_outputs={"choice": [word]})
    assert reply.json()["choices"][0]["text"] == word, reply.text


def idle_connections(target: Target) -> str:
    """More than the server has descriptors, silent or half sent, during a long prompt."""
    with ExitStack() as stack:
        choices = stack.enter_context(target.stream(prompt=new_prompt(4000), max_tokens=1))
        idle = [stack.enter_context(target.connect(HALF_SENT[n % 3])) for n in range(1100)]
        target.post((200,), prompt="Hi", max_tokens=1)
        assert list(choices)[-1]["finish_reason"]
        target.wait_for(lambda: all(map(has_ended, idle)))
    return "others were served, and all 1,100 were closed"


def reader_that_stops(target: Target) -> str:
    """Its reply is more than the kernel's buffers hold."""
    [server] = psutil.Process().children()
    body = {"prompt": "Hi", "n": 32, "max_tokens": 4000, "ignore_eos": True, "logprobs": 20}
    with target.send(**body, stream=True, return_tokens_as_token_ids=True) as sock:
        assert sock.recv(12) == b"HTTP/1.1 200"
        address = sock.getsockname()
        target.wait_for(lambda: all(c.raddr != address for c in server.net_connections()))
    return "it was dropped"


def large_settings_many_samples(target: Target) -> str:
    """The first three are just within the limit on `vllm_xargs`."""
    post = partial(target.post, prompt="Hi", max_tokens=1)
    long_list = list(range(3, 103)) * 10_000
    return at_once(
        partial(post, (200,), n=1024, vllm_xargs={"text": "x" * 10**6}),
        partial(post, (200,), n=128, vllm_xargs={"list": long_list}),
        partial(post, (200,), prompt=["Hi"] * 128, vllm_xargs={"list": long_list}),
        partial(post, (400,), n=128, allowed_token_ids=long_list),
    )


def large_grammar_many_prompts(target: Target) -> str:
    schema = {"type": "boolean", "description": "x" * 10**6, "title": str(next(_serial))}
    body = {"prompt": ["Hi"] * 1024, "max_tokens": 1, "structured_outputs": {"json": schema}}
    return at_once(partial(target.post, (200, 400), **body))


def many_logprobs(target: Target) -> str:
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 48, "max_tokens": 400}
    body |= {"ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    reply = target.post((200,), CHAT, **body)
    assert reply.content.count(b'"top_logprobs"') == 48 * 400
    return f"a reply of {len(reply.content) / 1e6:.0f} MB"


def prompt_logprobs_of_long_words(target: Target) -> str:
    """It would be over the limit if characters were counted for tokens."""
    body = {"prompt": [" answer" * 580] * 48, "max_tokens": 1, "prompt_logprobs": 20}
    return f"a reply of {len(target.post((200,), **body).content) / 1e6:.0f} MB"


def huge_prompts(target: Target) -> str:
    text = "🦜" * 10**6
    refused = partial(target.post, (400, 503))
    return at_once(partial(refused, prompt=[text] * 4), *[partial(refused, prompt=text)] * 4)


def many_large_bodies(target: Target) -> str:
    """Together they are over a gigabyte, and each is all but finished before any is."""
    sizes = [2**24] * 40 + [2**20] * 600
    with ExitStack() as stack:
        uploads = []
        for size in sizes:
            start = _START + b'ngth: %d\r\n\r\n{"prompt": "Hi"' % size
            uploads.append(stack.enter_context(target.connect(start + b" " * (size - 16))))
        target.post((200,), prompt="Hi", max_tokens=1)
        statuses = Counter[bytes]()
        for upload in uploads:
            with suppress(ConnectionError):  # it has timed out
                upload.sendall(b"}")
        for upload in uploads:
            with suppress(ConnectionError):
                statuses[upload.recv(12)[9:]] += 1
    assert statuses and set(statuses) <= {b"200", b"408", b"503"}, statuses
    return ", ".join(f"{count} got {status.decode()}" for status, count in sorted(statuses.items()))


def frozen_grammar_process(target: Target) -> str:
    choose(target)  # so that the launcher is not among the new processes
    before = grammar_processes()
    pattern = f"[a-f]{{200}}-{next(_serial)}"
    with target.stream(
        prompt="Hi", max_tokens=300, structured_outputs={"regex": pattern}
    ) as choices:
        frozen = grammar_processes() - before
        assert frozen
        for process in frozen:
            process.suspend()
        text = "".join(choice["text"] for choice in choices)
    assert re.fullmatch(pattern, text), text
    target.post((200,), prompt="Hi", structured_outputs={"regex": pattern})
    return "its request was finished"


def abandoned_compiles(target: Target) -> str:
    """Had they gone on, the last grammar would have queued behind them, and each kept a process."""
    choose(target)
    before = grammar_processes()
    fields = {f"k{n}": {"type": "string", "pattern": f"^[a-z]{{3,{n + 5}}}$"} for n in range(2000)}
    with ExitStack() as stack:
        for number in itertools.islice(_serial, 64):
            schema = {"type": "object", "properties": fields | {"last": {"const": number}}}
            stack.enter_context(target.send(prompt="Hi", structured_outputs={"json": schema}))
        target.wait_for(lambda: grammar_processes() - before)
    choose(target)
    num_left = len(grammar_processes() - before)
    assert num_left < 32, f"{num_left} of them were compiled"
    return f"{num_left} processes are left of 65"


def most_tools(target: Target) -> str:
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    names = [f"tool_{number}" for number in range(1024)]
    tools = [{"type": "function", "function": {"name": n, "parameters": parameters}} for n in names]
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "temperature": 0}
    reply = target.post((200,), CHAT, **body, tools=tools, tool_choice="required")
    name = reply.json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"]
    assert name in names
    return f"{name} was called"


def short_beside_long(target: Target) -> str:
    """Served in order of arrival, the short one would come after all of the others."""
    body = {"prompt": [new_prompt(3000) for _ in range(4)], "max_tokens": 1}
    with target.send(**body) as long:
        target.wait_for(lambda: target.metric("num_requests_waiting") >= 2)
        target.post((200,), prompt=[5], max_tokens=1)
        assert not select.select([long], [], [], 0)[0], "the short request came last"
        assert long.recv(12) == b"HTTP/1.1 200"
    return "the short request came first"


def urgent_in_a_full_batch(target: Target) -> str:
    body = {"prompt": "Hi", "n": 2 * BATCH, "max_tokens": 4000, "ignore_eos": True, "priority": 9}
    with target.stream(**body) as choices:
        target.wait_for(lambda: target.metric("num_requests_running") == BATCH)
        with target.send(prompt="Hi", max_tokens=1, priority=-1) as urgent:
            while not select.select([urgent], [], [], 0)[0]:
                assert not next(choices)["finish_reason"], "it waited for a place"
            assert urgent.recv(12) == b"HTTP/1.1 200"
    return "it took a running one's place"


def sleep_and_wake(target: Target) -> str:
    """The bystanders' open requests are kept, and their new ones get 503 and are sent again."""
    target.post((200,), "/sleep?mode=keep")
    assert target.http.get("/health").status_code == 503
    target.time_liveness()
    target.post((200,), "/wake_up")
    assert target.http.get("/health").status_code == 200
    return "it was live throughout, and not ready while asleep"


STRESS_CASES = [
    idle_connections,
    reader_that_stops,
    large_settings_many_samples,
    large_grammar_many_prompts,
    many_logprobs,
    prompt_logprobs_of_long_words,
    huge_prompts,
    many_large_bodies,
    frozen_grammar_process,
    abandoned_compiles,
    most_tools,
    short_beside_long,
    urgent_in_a_full_batch,
    sleep_and_wake,
]
