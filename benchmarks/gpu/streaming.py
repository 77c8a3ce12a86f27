"""How much of the offline throughput a GPU keeps when every request is a streaming HTTP client.

Usage: python -m benchmarks.gpu.streaming SHAPE. Both sides run the throughput workload, and turn
tokens into text with a made-up tokenizer of the model's size.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import uvloop
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.compare.models import SHAPES, find_model
from benchmarks.compare.runner import time_batch
from benchmarks.compare.workloads import WORKLOADS
from benchmarks.http_server import serving
from paceline import LLM, SamplingParams
from paceline.cli.bench.timings import Timing, summarize
from paceline.cli.client import Client

RUNS = 2


def write_tokenizer(folder, size):
    pieces = pre_tokenizers.ByteLevel.alphabet()
    pieces += [f"Ġ{number:x}" for number in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")


async def stream_all(url, batch):
    client = Client(url, None)

    async def stream(ids, count):
        body = {"prompt": ids, "max_tokens": count, "ignore_eos": True, **batch.settings}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        timing = Timing(time.perf_counter())
        async for event in client.events("/v1/completions", body):
            if event["choices"]:
                timing.chunk_times.append(time.perf_counter())
            else:
                timing.output_tokens = event["usage"]["completion_tokens"]
        return timing

    started = time.perf_counter()
    timings = await asyncio.gather(*map(stream, batch.prompts, batch.output_lengths))
    summary = summarize(timings, time.perf_counter() - started, [99], {})
    return summary, [[0] * timing.output_tokens for timing in timings]  # a stream gives no ids


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    args = parser.parse_args()
    workload, served = WORKLOADS["throughput"], []

    def over_http(batch):
        summary, outputs = uvloop.run(stream_all(url, batch))
        served.append(summary)
        return summary["duration"], outputs

    def in_process(batch):
        settings = batch.settings | {"detokenize": True}
        return time_batch(llm, SamplingParams, batch.prompts, batch.output_lengths, settings)

    def median_rate(generate):
        workload.warm_up(generate, vocab_size)
        return statistics.median(workload.rate(generate, vocab_size, run) for run in range(RUNS))

    with tempfile.TemporaryDirectory() as scratch:
        model = find_model(args.shape, Path(scratch))
        folder, vocab_size = str(model.folder), model.config["vocab_size"]
        write_tokenizer(folder, vocab_size)
        with serving(folder, "--load-format=dummy", f"--max-model-len={model.context}") as url:
            rate = median_rate(over_http)
        with LLM(folder, load_format="dummy", max_model_len=model.context) as llm:
            offline = median_rate(in_process)

    http = {name: statistics.median(run[name] for run in served[1:]) for name in served[0]}
    print(f"offline {offline:,.0f} tok/s, HTTP {rate:,.0f} tok/s: {rate / offline:.2f}x")
    for name in ("ttft", "itl"):
        print(
            f"{name}: median {http[f'median_{name}_ms']:.1f} ms, p99 {http[f'p99_{name}_ms']:.1f}"
        )


if __name__ == "__main__":
    main()
