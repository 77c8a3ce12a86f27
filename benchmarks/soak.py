"""Sends a server of its own many mixed requests at once, and checks that it comes through whole.

There are ten clients for each place in the batch. Among ordinary requests they send bad ones and
grammars, hang up early and read slowly. A request that gets 503 is sent again. The exit status is
1 on any other 5xx, a wrong answer, a hang, a restart, growing memory, or a block left in use.
Flags that this script does not know go to `paceline serve`.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
import psutil
from http_server import MODEL, serving

MAX_GROWTH_MB = 32
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
WORDS = "the a of cat river seven blue runs under why and é 🦜".split()  # noqa: SIM905
BAD_FIELDS = [
    {"prompt": ""},
    {"prompt": [-1]},
    {"prompt": [10**9]},
    {"prompt": "word " * 20_000},
    {"prompt": {"not": "text"}},
    {"max_tokens": -3},
    {"temperature": "hot"},
    {"top_p": 7},
    {"n": 0},
    {"logit_bias": {"99999999": 1}},
    {"stop": [""]},
    {"model": "no such model"},
    {"structured_outputs": {"regex": "(ab"}},
    {"structured_outputs": {"json": {"properties": {"a": "string"}}}},
]


@dataclass
class Job:
    kind: str
    path: str
    content: bytes
    fits: Callable[[str], object] = lambda text: True  # for an output that stopped by itself
    leaves_after_s: float | None = None


def make_job(rng: random.Random) -> Job:
    kinds = {"plain": 30, "chat": 15, "grammar": 15, "bad": 15, "slow reader": 10}
    kinds |= {"early abort": 7, "late abort": 8}
    [kind] = rng.choices(list(kinds), list(kinds.values()))
    text = " ".join(rng.choices(WORDS, k=rng.choice([2, 5, 20])))
    body = {"prompt": text, "max_tokens": rng.randint(1, 16), "stream": rng.random() < 0.5}
    job = Job(kind, COMPLETIONS, b"")
    if kind == "plain":
        settings = [{"temperature": 0}, {"n": 3}, {"stop": ["e"]}, {"top_p": 0.5, "top_k": 9}]
        settings += [{"logprobs": 3, "echo": True}, {"frequency_penalty": 1}, {"min_tokens": 1}]
        body |= rng.choice(settings)
    elif kind == "chat":
        job.path, body["messages"] = CHAT, [{"role": "user", "content": body.pop("prompt")}]
    elif kind == "grammar":
        constraint, job.fits = make_grammar(rng.randrange(48))  # more than the cache holds
        body |= {"structured_outputs": constraint, "max_tokens": 24}
    elif kind == "bad":
        body |= rng.choice(BAD_FIELDS)
    elif kind == "late abort":
        body |= {"max_tokens": 200, "ignore_eos": True, "stream": True}
    elif kind == "early abort":  # while it is being read, admitted or queued
        body |= {"max_tokens": 200, "ignore_eos": True}
        job.leaves_after_s = rng.choice([0, 0.01, 1, 10]) * rng.random()
    else:
        body |= {"stream": True, "max_tokens": 24, "ignore_eos": True, "logprobs": 20}
    job.content = json.dumps(body).encode()
    if kind == "bad" and rng.random() < 0.2:
        job.content = job.content[: rng.randrange(len(job.content))]
    return job


def make_grammar(number: int) -> tuple[dict, Callable[[str], object]]:
    if number % 3 == 0:
        pattern = rf"[a-z]{{1,4}}-{number}"
        return {"regex": pattern}, re.compile(pattern).fullmatch
    if number % 3 == 1:
        choices = ["yes", f"no {number}"]
        return {"choice": choices}, choices.__contains__
    schema = {"properties": {"n": {"const": number}}, "required": ["n"], "type": "object"}
    schema["additionalProperties"] = False
    return {"json": schema}, lambda text: json.loads(text) == {"n": number}


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    num_done: int = 0


async def attempt(http: httpx.AsyncClient, job: Job) -> str:
    """Returns the status. Raises if the answer is wrong."""
    headers = {"content-type": "application/json"}
    async with http.stream("POST", job.path, content=job.content, headers=headers) as reply:
        data = b""
        async for piece in reply.aiter_raw(2048):
            data += piece
            if job.kind == "late abort" and reply.status_code == 200:
                return "hung up"
            if job.kind == "slow reader":
                await asyncio.sleep(0.2)
    status = reply.status_code
    if status != 503:
        assert status in ((400, 404) if job.kind == "bad" else (200,)), (status, data[:300])
    if status == 200:
        check_answer(job, data.decode())
    return str(status)


def check_answer(job: Job, answer: str) -> None:
    parts = [answer]
    if answer.startswith("data: "):
        *parts, done, _ = (event.removeprefix("data: ") for event in answer.split("\n\n"))
        assert done == "[DONE]"
    bodies = [json.loads(part) for part in parts]
    assert not any("error" in body for body in bodies), parts[-1]
    choices = [choice for body in bodies for choice in body["choices"]]
    reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
    assert len(reasons) == json.loads(job.content).get("n", 1), reasons
    assert set(reasons) <= {"stop", "length"}, reasons
    text = "".join(choice.get("text", "") for choice in choices)
    assert reasons != ["stop"] or job.fits(text), text


async def client(url: str, jobs: Iterator[Job], tally: Tally, patience_s: float) -> None:
    small_buffer = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)]
    transport = httpx.AsyncHTTPTransport(verify=False, socket_options=small_buffer)
    async with httpx.AsyncClient(base_url=url, transport=transport, timeout=None) as http:
        for job in jobs:
            leaves = job.leaves_after_s is not None
            try:
                async with asyncio.timeout(job.leaves_after_s if leaves else patience_s):
                    while (outcome := await attempt(http, job)) == "503":
                        tally.outcomes["503, sent again"] += 1
                        await asyncio.sleep(1)
                tally.outcomes[f"{job.kind}: {outcome}"] += 1
            except Exception as error:
                if leaves and isinstance(error, TimeoutError):
                    tally.outcomes["early abort: hung up"] += 1
                else:
                    tally.faults.append(f"{error!r} for {job.content[:200]!r}")
            tally.num_done += 1


def memory_mb() -> float:
    """Of the HTTP process and the engines. Grammar processes are a cache of bounded size."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "paceline.grammar.host_main" not in process.cmdline():
                total += process.memory_info().rss
    return total / 1e6


def metric(url: str, name: str) -> float:
    text = httpx.get(f"{url}/metrics", trust_env=False, timeout=60).text
    return sum(map(float, re.findall(rf"(?m)^vllm:{name}{{.*}} (\S+)$", text)))


async def soak(url: str, args: argparse.Namespace) -> tuple[Tally, list[float]]:
    """With the most memory that was in use during each tenth of the requests."""
    rng, tally, peaks = random.Random(args.seed), Tally(), [0.0] * 10
    jobs = (make_job(rng) for _ in range(args.requests))
    clients = [client(url, jobs, tally, args.patience) for _ in range(10 * args.max_num_seqs)]
    running = asyncio.gather(*clients)
    while not running.done():
        await asyncio.wait([running], timeout=0.25)
        tenth = min(10 * tally.num_done // args.requests, 9)
        peaks[tenth] = max(peaks[tenth], memory_mb())
    await running
    return tally, peaks


def leftovers(url: str) -> dict[str, float]:
    names = "kv_cache_usage_perc num_requests_running num_requests_waiting engine_restarts_total"
    for _ in range(300):
        found = {name: value for name in names.split() if (value := metric(url, name))}
        if not found:
            break
        time.sleep(0.1)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--max-num-seqs", type=int, default=64)
    parser.add_argument("--patience", type=float, default=600, help="seconds that make a hang")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    batch = args.max_num_seqs
    # The cache is small enough to preempt, and the queue to overflow.
    sizes = [f"--max-num-seqs={batch}", f"--max-num-queued-reqs={9 * batch}", "--block-size=16"]
    sizes += [f"--num-gpu-blocks-override={max(batch, 24)}", "--max-model-len=384"]
    # On a busy machine these clients lag by seconds, and would reuse connections as they close.
    sizes += [f"--http-timeout-keep-alive={args.patience:.0f}"]
    with serving(args.model, *sizes, *flags) as url:
        started = time.monotonic()
        tally, peaks = asyncio.run(soak(url, args))
        print(f"{tally.num_done} requests in {time.monotonic() - started:.0f} s")
        if left := leftovers(url):
            tally.faults.append(f"Not 0 at the end: {left}")
        print(f"{metric(url, 'num_preemptions_total'):.0f} preemptions")
    for outcome, count in sorted(tally.outcomes.items()):
        print(f"{count:7} {outcome}")
    print("Peak MB in each tenth:", *(f"{peak:.0f}" for peak in peaks))
    if (growth := max(peaks[5:]) - max(peaks[:5])) > MAX_GROWTH_MB:
        tally.faults.append(f"Memory grew by {growth:.0f} MB in the second half.")
    print(f"{len(tally.faults)} faults", *tally.faults[:20], sep="\n")
    sys.exit(bool(tally.faults))


if __name__ == "__main__":
    main()
