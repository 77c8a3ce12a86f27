"""The memory that heavy requests take in a server whose processes may each have 2 GiB of data.

The model is one small random layer behind SmolLM2's tokenizer, so the requests are all that weighs.
Each case gets a new server, and reports how far each process's peak rose. It needs Linux.
"""

import argparse
import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.http_server import MODEL, serving

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
FLAGS = """--load-format=dummy --kv-cache-memory-bytes=64M --hf-overrides.num_hidden_layers=1
--hf-overrides.hidden_size=64 --hf-overrides.intermediate_size=64
--hf-overrides.num_attention_heads=1 --hf-overrides.num_key_value_heads=1"""
SHORT = {"prompt": "Hi", "max_tokens": 1}
SCORED = {"n": 48, "max_tokens": 400, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
CHOICES = {"choice": [f"{i:04}" * 25 for i in range(1000)]}

CASES = {  # the path, the body, and how many clients send it at once
    "xargs": (COMPLETIONS, SHORT | {"n": 1024, "vllm_xargs": {"x": "x" * 10**6}}, 1),
    "list": (COMPLETIONS, SHORT | {"n": 128, "vllm_xargs": {"x": [[300]] * 190_000}}, 1),
    "grammar": (COMPLETIONS, SHORT | {"prompt": ["Hi"] * 1024, "structured_outputs": CHOICES}, 1),
    "logprobs": (CHAT, SCORED | {"messages": [{"role": "user", "content": "Hi"}]}, 1),
    "oversize": (COMPLETIONS, SHORT | {"prompt": "\U00020000" * 10**6}, 4),
    "tokenize": ("/tokenize", {"prompt": "\U00020000" * 600_000}, 4),
    "scores": (
        COMPLETIONS,
        SHORT | {"prompt": [" international" * 600] * 24, "prompt_logprobs": 20},
        1,
    ),
}


def peak_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


def growth(process: psutil.Process, before: float) -> str:
    try:
        return f"+{peak_mb(process) - before:.0f} MB"
    except (OSError, IndexError):
        return "died"


def send(url: str, content: bytes) -> str:
    try:
        reply = httpx.post(url, content=content, timeout=600, trust_env=False)
    except httpx.TransportError:
        return "no answer"
    return f"{reply.status_code} ({len(reply.content) / 1e6:.0f} MB)"


def measure(name: str) -> None:
    path, body, num_clients = CASES[name]
    with serving(MODEL, *FLAGS.split()) as url:
        [front] = psutil.Process().children()
        processes = front, front.children()[0]
        send(url + COMPLETIONS, json.dumps(SHORT).encode())
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        before = list(map(peak_mb, processes))
        content = json.dumps(body, ensure_ascii=False).encode()
        with ThreadPoolExecutor(num_clients) as pool:
            answers = set(pool.map(lambda _: send(url + path, content), range(num_clients)))
        front_growth, engine_growth = map(growth, processes, before)
        print(f"{name}: {', '.join(answers)}; HTTP process {front_growth}, engine {engine_growth}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    cases = parser.parse_args().cases
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))  # the servers inherit it
    for name in cases:
        measure(name)


if __name__ == "__main__":
    main()
