"""`paceline chat`, `complete` and `bench serve`, against the servers that these tests share."""

import asyncio
import json
import socket
from itertools import product

import numpy as np
import pytest

from paceline.cli.client import Client, ServerError
from paceline.exceptions import ConfigError
from tests.server.launch import run, serving


def test_chat_keeps_the_conversation(tight):
    flags = [
        "--url",
        f"{tight.url}/v1",
        "--temperature=0",
        "--max-tokens=10",
        "--system-prompt=Be brief.",
    ]
    lines = "What is the capital of France?\n\nAnd of Spain?\n"
    result = run("chat", *flags, stdin=lines, env={"OPENAI_API_KEY": tight.key})
    first, second = result.stdout.splitlines()
    assert "Paris" in first and "Madrid" in second
    assert r"Be brief.<|im_end|>" in tight.log() and rf"assistant\n{first}<|im_end|>" in tight.log()
    refused = run("chat", *flags, "-q", "Hi")
    assert refused.returncode == 1 and "401: Unauthorized" in refused.stderr


def test_chat_shows_reasoning_apart_from_the_answer(smollm, tmp_path):
    flags = ["--chat-template", "{{ messages[-1].content }}", "--reasoning-config"]
    flags += [json.dumps({"reasoning_start_str": "Count:", "reasoning_end_str": " 5,"})]
    with serving(tmp_path, smollm, *flags) as server:
        words = ["chat", "--url", f"{server.url}/v1", "--temperature=0", "--max-tokens=9"]
        words += ["-q", "Count: 1, 2, 3,"]
        shown, hidden = run(*words), run(*words, "--no-show-reasoning")
    assert (shown.stderr, hidden.stderr) == (" 4,\n\n", "")
    assert shown.stdout == hidden.stdout == " 6,\n"


def test_complete(server):
    flags = ["--url", f"{server.url}/v1", "--temperature=0", "--max-tokens=2"]
    assert run("complete", *flags, "-q", "The capital of France is").stdout == " Paris.\n"


def test_a_server_that_is_not_there():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run("chat", "--url", f"http://127.0.0.1:{unused.getsockname()[1]}/v1", "-q", "Hi")
    assert result.returncode == 1 and "Is a server running there?" in result.stderr


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://127.0.0.1", "http://127.0.0.1:port"])
def test_a_malformed_url(url):
    with pytest.raises(ConfigError, match="is not a URL like"):
        asyncio.run(Client(url, None).first_model("/models"))


def test_a_reply_that_is_cut_short_is_an_error():
    async def answer(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\ndata: {}\n\n")
        writer.close()

    async def ask():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            client = Client(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None)
            return [event async for event in client.events("/completions", {})]

    with pytest.raises(ServerError, match="in the middle of a reply"):
        asyncio.run(ask())


def bench(server, tmp_path, *flags):
    path = tmp_path / "result.json"
    common = ["--base-url", server.url, "--api-key", server.key, "--result-filename", path]
    result = run("bench", "serve", *common, "--ignore-eos", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(path.read_text())


def test_bench_serve_on_random_prompts(toy, tmp_path):
    flags = "--num-prompts 12 --random-input-len 30 --random-output-len 20 --max-concurrency 4"
    flags += " --request-rate 200 --metric-percentiles 50,99.9 --goodput ttft:0 --num-warmups 1"
    figures = bench(toy, tmp_path, *flags.split(), "--save-detailed")
    assert (figures["completed"], figures["failed"], figures["request_goodput"]) == (12, 0, 0)
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (360, 240)
    # A stream merges the tokens that wait to be sent, so a reply may be one chunk, with no gap.
    firsts, gaps = figures["ttfts"], [gap for own in figures["itls"] for gap in own]
    assert len(firsts) == 12 and min(firsts + gaps) > 0
    rests = np.array([sum(own) for own in figures["itls"]])
    seconds = {"ttft": firsts, "tpot": rests / 19, "itl": gaps, "e2el": firsts + rests}
    for (name, values), rank in product(seconds.items(), (50, 99.9)):
        expected = pytest.approx(1000 * np.percentile(values, rank)) if len(values) else None
        assert figures.get(f"p{rank}_{name}_ms") == expected


def test_bench_serve_on_sharegpt_counts_failures_apart(toy, tmp_path):
    prompts = ["Tell me about the sea.", "word " * 200]  # the second is past the toy's context
    reply = "It is wide and deep."
    dataset = [{"conversations": [{"value": text}, {"value": reply}]} for text in prompts]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps(dataset), encoding="utf-8-sig")
    figures = bench(
        toy, tmp_path, "--backend=openai-chat", "--dataset-path", path, "--num-prompts=2"
    )
    assert (figures["completed"], figures["failed"], figures["total_output_tokens"]) == (1, 1, 6)
