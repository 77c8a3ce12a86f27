"""How much of the offline rate is left over HTTP, with streaming clients on the same machine.

Offline, `LLM.generate` runs one batch of `--clients` prompts. Over HTTP, `paceline bench serve`
streams as many requests at once from `paceline serve`. Both have the same lengths, turn tokens
into text and use no prefix cache. They take turns, and the ratio is the median over the rounds.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.http_server import MODEL, PACELINE, serving
from paceline import LLM, SamplingParams


def offline_rate(llm: LLM, options: argparse.Namespace) -> float:
    rng = random.Random(0)
    tokens = range(100, llm.get_tokenizer().vocab_size)
    prompts = [rng.choices(tokens, k=options.input_len) for _ in range(options.clients)]
    params = SamplingParams(temperature=0, max_tokens=options.output_len, ignore_eos=True)
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    return sum(len(result.outputs[0].token_ids) for result in results) / seconds


def http_rate(url: str, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "figures.json")
        flags = [f"--base-url={url}", f"--num-prompts={options.clients}"]
        flags += [f"--input-len={options.input_len}", f"--output-len={options.output_len}"]
        flags += ["--temperature=0", "--ignore-eos", f"--result-filename={path}"]
        subprocess.run([*PACELINE, "bench", "serve", *flags], check=True, stdout=subprocess.DEVNULL)
        figures = json.loads(path.read_text())
    assert figures["total_input_tokens"] == options.clients * options.input_len, figures
    assert figures["total_output_tokens"] == options.clients * options.output_len, figures
    return figures["output_throughput"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--input-len", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="after one that is not counted")
    options = parser.parse_args()
    ratios = []
    with (
        serving(options.model, "--no-enable-prefix-caching") as url,
        LLM(options.model, enable_prefix_caching=False) as llm,
    ):
        for number in range(options.rounds + 1):
            offline, http = offline_rate(llm, options), http_rate(url, options)
            if number:
                ratios.append(http / offline)
                print(f"offline {offline:7.1f} tok/s   HTTP {http:7.1f} tok/s   {ratios[-1]:.3f}x")
    print(f"median ratio {statistics.median(ratios):.3f}x")


if __name__ == "__main__":
    main()
