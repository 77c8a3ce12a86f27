"""How long a stream pauses while the server reads other clients' heaviest requests.

One client streams a completion while another sends one kind of request five times. Each row gives
the stream's longest gap between tokens, and the time that such a request takes: about what the
gap would be if the request were handled on the event loop.
"""

import argparse
import http.client
import json
import random
import statistics
import string
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from urllib.parse import urlsplit

from benchmarks.http_server import MODEL, serving

REPEATS = 5


def heavy_requests() -> dict[str, tuple[str, dict, int]]:
    """Each with its route and the status that it must get."""
    text = "".join(random.Random(0).choices(string.ascii_lowercase + " " * 5, k=1_000_000))
    turns = [{"role": "user", "content": text[:50]}] * 10_000
    schema = {"properties": {name: {"type": "string"} for name in "abcde"}}
    tools = [{"function": {"name": f"f{i}", "parameters": schema}} for i in range(1024)]
    calling = {"messages": turns[:1], "tools": tools, "tool_choice": "required", "max_tokens": 1}
    return {
        "ping (the baseline)": ("/ping", {}, 200),
        "tokenize 1,000,000 characters": ("/tokenize", {"prompt": text}, 200),
        "a chat of 10,000 messages": ("/v1/chat/completions", {"messages": turns}, 400),
        "a call among 1,024 tools": ("/v1/chat/completions", calling, 200),
        "a prompt of 1,900,000 ids": ("/v1/completions", {"prompt": [500] * 1_900_000}, 400),
        "a prompt of 16,000,000 characters": ("/v1/completions", {"prompt": text * 16}, 400),
    }


def post(url: str, path: str, body: bytes) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", path, body, {"connection": "close"})
    return connection.getresponse()


def send_repeatedly(url: str, path: str, body: bytes, status: int) -> list[float]:
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        with closing(post(url, path, body)) as reply:
            assert (reply.status, bool(reply.read())) == (status, path != "/ping")
        seconds.append(time.perf_counter() - start)
        time.sleep(0.2)
    return seconds


def measure(url: str, path: str, body: dict, status: int) -> tuple[float, float]:
    """The longest gap and the median request, in seconds."""
    encoded = json.dumps(body).encode()
    endless = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with (
        closing(post(url, "/v1/completions", json.dumps(endless).encode())) as stream,
        ThreadPoolExecutor(1) as pool,
    ):
        stream.readline()
        sending = pool.submit(send_repeatedly, url, path, encoded, status)
        arrivals = []
        while not sending.done():
            assert stream.readline(), "the stream ended early"
            arrivals.append(time.perf_counter())
    return max(b - a for a, b in pairwise(arrivals)), statistics.median(sending.result())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    with serving(parser.parse_args().model) as url:
        for name, request in heavy_requests().items():
            gap, each = measure(url, *request)
            print(f"{name:36}longest gap {1000 * gap:6.0f} ms   request {1000 * each:6.0f} ms")


if __name__ == "__main__":
    main()
