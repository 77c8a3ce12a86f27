"""How much of the offline throughput a GPU keeps when every request is a streaming HTTP client.

Usage: python benchmarks/gpu_http.py PACK SHAPE, with the folder that `gpu.py` takes. Both sides run
its throughput workload, and turn tokens into text with a made-up tokenizer of the model's size.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import uvloop
from gpu import load_peer, time_requests
from http_server import serving
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from paceline import LLM
from paceline.cli.bench.timings import Timing, summarize
from paceline.cli.client import Client

RUNS = 2


def write_model(folder, config):
    size = json.loads(config.read_text())["vocab_size"]
    pieces = pre_tokenizers.ByteLevel.alphabet()
    pieces += [f"Ġ{number:x}" for number in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "config.json").write_text(config.read_text())


async def stream_all(url, temperature, requests):
    client = Client(url, None)

    async def stream(ids, count):
        body = {"prompt": ids, "max_tokens": count, "temperature": temperature, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        timing = Timing(time.perf_counter())
        async for event in client.events("/v1/completions", body):
            if event["choices"]:
                timing.chunk_times.append(time.perf_counter())
            else:
                timing.output_tokens = event["usage"]["completion_tokens"]
        assert timing.output_tokens == count
        return timing

    started = time.perf_counter()
    timings = await asyncio.gather(*(stream(*request) for request in requests))
    return summarize(timings, time.perf_counter() - started, [99], {})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pack", type=Path)
    parser.add_argument("shape")
    args = parser.parse_args()
    peer = load_peer(args.pack)
    temperature, requests = peer.workload("throughput")
    rounds = [[(ids, min(n, 32)) for ids, n in requests], *[requests] * RUNS]  # a warm-up first
    options = {"load_format": "dummy", "max_model_len": peer.MAX_MODEL_LEN}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]

    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, args.pack / "models" / args.shape / "config.json")
        with serving(folder, "--no-enable-prefix-caching", *flags) as url:
            served = [uvloop.run(stream_all(url, temperature, work)) for work in rounds][1:]
        with LLM(folder, enable_prefix_caching=False, **options) as llm:
            seconds = [time_requests(llm, temperature, w, detokenize=True) for w in rounds][1:]

    offline = sum(n for _, n in requests) / statistics.median(seconds)
    http = {name: statistics.median(run[name] for run in served) for name in served[0]}
    rate = http["output_throughput"]
    print(f"offline {offline:,.0f} tok/s, HTTP {rate:,.0f} tok/s: {rate / offline:.2f}x")
    for name in ("ttft", "itl"):
        print(
            f"{name}: median {http[f'median_{name}_ms']:.1f} ms, p99 {http[f'p99_{name}_ms']:.1f}"
        )


if __name__ == "__main__":
    main()
