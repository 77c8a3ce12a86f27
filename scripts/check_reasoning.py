"""Checks that a real model reasons when asked to, and not otherwise, with no parser named.

    python scripts/check_reasoning.py [MODEL] [--budget TOKENS] [options of `paceline serve`]

It starts a server on loopback. The default model, SmolLM3-3B, needs about 7 GB of memory.
"""

import argparse
import socket
import subprocess
import sys
import time

import httpx

QUESTION = [{"role": "user", "content": "What is 17 + 25? Think for one sentence at most."}]
START_SECONDS = 900


def wait_for(server: subprocess.Popen, client: httpx.Client) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if client.get("/health").is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(1)
    sys.exit("The server did not start.")


def ask(client: httpx.Client, **request) -> dict:
    body = {"messages": QUESTION, "temperature": 0, **request}
    message = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    message = message["choices"][0]["message"]
    print(f"{request}\n  reasoning: {message['reasoning']!r}\n  content: {message['content']!r}")
    return message


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--budget", type=int, default=512, help="the most tokens of reasoning")
    args, options = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "paceline", "serve", args.model, "--max-model-len=2048"]
    server = subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}", *options])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None) as client:
            wait_for(server, client)
            budget = {"thinking_token_budget": args.budget, "max_tokens": args.budget + 32}
            thought = ask(client, reasoning_effort="high", **budget)
            direct = ask(client, reasoning_effort="none", max_tokens=24)
    finally:
        server.terminate()
        server.wait()
    answers = [message["content"] or "" for message in (thought, direct)]
    is_split = thought["reasoning"] and not direct["reasoning"] and "think>" not in "".join(answers)
    return 0 if is_split and all("42" in answer for answer in answers) else 1


if __name__ == "__main__":
    sys.exit(main())
