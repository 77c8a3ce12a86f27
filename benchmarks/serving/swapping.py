"""Sends mixed requests to a server that has room for one of three real models at a time.

    python -m benchmarks.serving.swapping [--requests 200] [--clients 24]

Each reply must equal that of the same model served alone. The server's memory, threads and
descriptors must stay flat, and no process may outlive it. Otherwise this exits with 1.
"""

import argparse
import json
import random
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx
import psutil

from benchmarks.http_server import serving

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m", EMBEDDER
TOPICS = "rivers", "chess", "bread", "the moon", "trains", "owls", "salt", "jazz"
SHARE = 0.2  # of the device: all that the server may take, and what each model asks for
_LOADS = r"vllm:model_loads_total{\S* (\S+)\n"
_MOST_GROWTH_BYTES = 32 * 2**20
_MOST_MORE_HANDLES = 8

Request = tuple[str, dict[str, Any]]


def draw_request(draw: random.Random) -> Request:
    model, text = draw.choice(MODELS), f"Name {draw.randint(2, 99)} facts on {draw.choice(TOPICS)}."
    if model == EMBEDDER:
        if draw.random() < 0.5:
            return "/v1/embeddings", {"model": model, "input": [text, draw.choice(TOPICS)]}
        return "/rerank", {"model": model, "query": text, "documents": draw.sample(TOPICS, 3)}
    body = {"model": model, "max_tokens": draw.randint(1, 8), "stream": draw.random() < 0.3}
    body |= draw.choice([{"temperature": 0}, {"temperature": 0.8, "seed": draw.randrange(999)}])
    if draw.random() < 0.3:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    return "/v1/completions", body | {"prompt": text, "logprobs": 1}


def answer(client: httpx.Client, request: Request) -> object:
    """What must not differ: the text and its logprobs, the vectors, or the scores."""
    reply = client.post(request[0], json=request[1]).raise_for_status()
    if not request[1].get("stream"):
        fields = reply.json()
        return fields.get("choices") or fields.get("data") or fields["results"]
    *events, _done, _rest = reply.text.split("\n\n")
    choices = [one for event in events for one in json.loads(event[len("data: ") :])["choices"]]
    return "".join(one.get("text") or one.get("delta", {}).get("content") or "" for one in choices)


@contextmanager
def client_of(*words: str) -> Iterator[httpx.Client]:
    with serving(*words) as url, httpx.Client(base_url=url, timeout=900, trust_env=False) as client:
        yield client


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, default=24, help="Fewer clients make more swaps.")
    args, flags = parser.parse_known_args()
    draw = random.Random(0)
    requests = [draw_request(draw) for _ in range(args.requests)]
    flags += [f"--gpu-memory-utilization={SHARE}", "--deterministic"]
    alone = {}
    with ThreadPoolExecutor(args.clients) as threads:
        for model in MODELS:
            own = {i: request for i, request in enumerate(requests) if request[1]["model"] == model}
            with client_of(model, *flags) as client:
                alone |= zip(own, threads.map(partial(answer, client), own.values()), strict=True)

        entries = [json.dumps({"model": name, "gpu_memory_utilization": SHARE}) for name in MODELS]
        with client_of(*entries, *flags) as client:
            [front], seen, samples, most_children = psutil.Process().children(), set(), [], 0
            replies = [threads.submit(answer, client, request) for request in requests]
            while wait(replies, timeout=0.25).not_done:
                seen.update(front.children(recursive=True))
                most_children = max(most_children, sum(map(is_alive, front.children())))
                loads = [*map(float, re.findall(_LOADS, client.get("/metrics").text))]
                if min(loads) >= 1:  # each tokenizer has been read
                    handles = front.num_fds() - len(front.net_connections()) + front.num_threads()
                    samples.append((front.memory_info().rss, handles))
            num_equal = sum(reply.result() == alone[i] for i, reply in enumerate(replies))
            seen.update(front.children(recursive=True))
    num_left = sum(map(is_alive, seen))
    memory, handles = zip(*samples, strict=True)
    early = len(samples) // 4 + 1
    growth, more_handles = (max(one) - max(one[:early]) for one in (memory, handles))
    print(f"{num_equal} of {len(requests)} replies equal those of the model served alone")
    print(f"{sum(loads):.0f} loads; at most {most_children} children at once, the spare included")
    print(
        f"The front end had {max(memory[:early]) / 2**20:.0f} MiB a quarter of the way, and "
        f"at most {growth / 2**20:.1f} MiB and {more_handles} threads or descriptors more later"
    )
    print(f"{num_left} of {len(seen)} processes outlived the server")
    is_flat = growth <= _MOST_GROWTH_BYTES and more_handles <= _MOST_MORE_HANDLES
    return int(not (num_equal == len(requests) and is_flat and most_children <= 2 and not num_left))


if __name__ == "__main__":
    sys.exit(main())
