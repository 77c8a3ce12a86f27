"""Sends servers of its own many requests at once, and checks that they come through whole.

Each process of a server is held to 2 GB of data and 1,024 file descriptors. There are two parts:

- The flood has ten clients for each place in the batch. Among ordinary requests they send bad ones
  and grammars, hang up early and read slowly. A request that gets 503 is sent again.
- stress_cases.py has the requests and faults that are most likely to end or stall a server.
  They come one after another, beside a few of the flood's clients and a liveness probe.

The exit status is 1 on any other 5xx, a wrong answer, a hang, a restart, a traceback, growing
memory, or a block left in use. Flags that this script does not know go to `paceline serve`.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import resource
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx
import psutil

from benchmarks.http_server import MODEL, serving
from benchmarks.stress_cases import SERVER_FLAGS, STRESS_CASES, Target

MAX_GROWTH_MB = 32
CAPS = {resource.RLIMIT_DATA: 2 * 10**9, resource.RLIMIT_NOFILE: 1024}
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


async def client(
    url: str, jobs: Iterator[Job], tally: Tally, patience_s: float, is_bystander: bool = False
) -> None:
    """A bystander rests between requests, and keeps no connection for a full server to drop."""
    small_buffer = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)]
    pool = httpx.Limits(max_keepalive_connections=0 if is_bystander else 1)
    transport = httpx.AsyncHTTPTransport(verify=False, limits=pool, socket_options=small_buffer)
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
            if is_bystander:
                await asyncio.sleep(0.3)


def memory_mb() -> float:
    """Of the HTTP process and the engines. Grammar processes are a cache of bounded size."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "paceline.grammar.host_main" not in process.cmdline():
                total += process.memory_info().rss
    return total / 1e6


async def send_flood(url: str, args: argparse.Namespace) -> tuple[Tally, list[float]]:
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


def leftovers(target: Target) -> dict[str, float]:
    names = "kv_cache_usage_perc num_requests_running num_requests_waiting engine_restarts_total"
    for _ in range(300):
        found = {name: value for name in names.split() if (value := target.metric(name))}
        if not found:
            break
        time.sleep(0.1)
    return found


def apply_caps() -> None:
    for kind, cap in CAPS.items():
        resource.setrlimit(kind, (cap, cap))


@contextmanager
def checked_server(args: argparse.Namespace, faults: list[str], *flags: str) -> Iterator[Target]:
    """Adds to `faults` what the server has left over at the end, and tracebacks in its log."""
    log: list[str] = []
    with serving(args.model, *flags, *args.server_flags, log=log, setup=apply_caps) as url:
        target = Target(url, args.patience)
        yield target
        try:
            if left := leftovers(target):
                faults.append(f"Not 0 at the end: {left}")
            print(f"{target.metric('num_preemptions_total'):.0f} preemptions")
        except httpx.TransportError:
            faults.append(f"The server has gone. Its log ends:\n{''.join(log[-20:])}")
    if starts := [number for number, line in enumerate(log) if "Traceback" in line]:
        faults.append("".join(log[starts[0] : starts[0] + 60]))


def flood(args: argparse.Namespace) -> list[str]:
    batch, faults = args.max_num_seqs, []
    # The cache is small enough to preempt, and the queue to overflow.
    sizes = [f"--max-num-seqs={batch}", f"--max-num-queued-reqs={9 * batch}", "--block-size=16"]
    sizes += [f"--num-gpu-blocks-override={max(batch, 24)}", "--max-model-len=384"]
    # On a busy machine these clients lag by seconds, and would reuse connections as they close.
    sizes += [f"--http-timeout-keep-alive={args.patience:.0f}"]
    with checked_server(args, faults, *sizes) as target:
        started = time.monotonic()
        tally, peaks = asyncio.run(send_flood(target.url, args))
        print(f"{tally.num_done} requests in {time.monotonic() - started:.0f} s")
    for outcome, count in sorted(tally.outcomes.items()):
        print(f"{count:7} {outcome}")
    print("Peak MB in each tenth:", *(f"{peak:.0f}" for peak in peaks))
    if (growth := max(peaks[5:]) - max(peaks[:5])) > MAX_GROWTH_MB:
        faults.append(f"Memory grew by {growth:.0f} MB in the second half.")
    return tally.faults + faults


async def send_stress_cases(target: Target, args: argparse.Namespace) -> Tally:
    rng, tally, is_over = random.Random(args.seed), Tally(), False
    # The stress cases count and freeze grammar processes, so the bystanders start none.
    jobs = (make_job(rng) for _ in itertools.takewhile(lambda _: not is_over, itertools.count()))
    jobs = (job for job in jobs if b"structured_outputs" not in job.content)
    bystanders = asyncio.gather(
        *(client(target.url, jobs, tally, args.patience, is_bystander=True) for _ in range(3))
    )
    for case in args.rounds * [c for c in STRESS_CASES if re.search(args.only, c.__name__)]:
        started, peak_mb, slowest_s = time.monotonic(), 0.0, 0.0
        running = asyncio.create_task(asyncio.to_thread(case, target))
        try:
            while True:
                peak_mb = max(peak_mb, memory_mb())
                slowest_s = max(slowest_s, await asyncio.to_thread(target.time_liveness))
                if (await asyncio.wait([running], timeout=0.25))[0]:
                    break
            outcome = running.result()
        except Exception as error:
            await asyncio.wait([running])
            outcome = "FAULT"
            tally.faults.append(f"{case.__name__}: {running.exception() or error!r}")
        figures = f"{time.monotonic() - started:5.1f} s, {peak_mb:4.0f} MB, /live {slowest_s:.2f} s"
        print(f"{case.__name__:28}{figures}: {outcome}", flush=True)
        if not memory_mb():  # the server has gone
            break
    is_over = True
    await bystanders
    return tally


def stress(args: argparse.Namespace) -> list[str]:
    faults: list[str] = []
    with checked_server(args, faults, *SERVER_FLAGS) as target:
        tally = asyncio.run(send_stress_cases(target, args))
    print(f"{tally.num_done} requests beside the stress cases")
    return tally.faults + faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL, help="it needs a context of 4,096 tokens")
    parser.add_argument("--requests", type=int, default=10_000, help="in the flood")
    parser.add_argument("--max-num-seqs", type=int, default=64, help="in the flood")
    parser.add_argument("--rounds", type=int, default=1, help="of the stress cases")
    parser.add_argument("--only", default="", help="a pattern for the names of stress cases")
    parser.add_argument("--patience", type=float, default=600, help="seconds that make a hang")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    args.server_flags = flags
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # the clients need more than 1,024
    faults = flood(args) if args.requests else []
    faults += stress(args) if args.rounds else []
    shown = faults if len(faults) < 20 else faults[:10] + faults[-5:]  # the log's come last
    print(f"{len(faults)} faults", *shown, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
