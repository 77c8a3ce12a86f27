"""Calculates the rates that a device's bandwidth and arithmetic would allow on each GPU workload.

    python -m benchmarks.compare.ceiling llama-3.1-8b --gbs 4300 --tflops 790

A turn is its prompts in one pass, and then its decode steps. Each takes as long as its bytes or its
products do, whichever is more. A shared prefix counts once, and tokens spread evenly over experts.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.compare.models import Model, find_model
from benchmarks.compare.workloads import SETS, WORKLOADS, Workload

# For each shape, a weight's bytes, and how much faster than bfloat16 its products can run.
FORMATS = dict.fromkeys(["qwen3-0.6b", "llama-3.1-8b", "qwen3-30b-a3b"], (2.0, 1))
FORMATS |= dict.fromkeys(["llama-3.1-8b-fp8", "qwen3-30b-a3b-fp8"], (1.0, 2))
FORMATS |= {"llama-3.1-8b-w4a16": (0.5 + 2 / 128, 1)}


def ceiling(model: Model, workload: Workload, bandwidth: float, flops: float) -> float:
    config, (weight_bytes, speed) = model.config, FORMATS[model.name]
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = (dim * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    experts, chosen = config.get("num_experts", 1), config.get("num_experts_per_tok", 1)
    attention, head = 2 * layers * hidden * (queries + keys), hidden * config["vocab_size"]
    mlp = 3 * layers * hidden * config.get("moe_intermediate_size", config["intermediate_size"])

    def seconds(tokens: int, scored: int, pairs: float, positions: int) -> float:
        """`pairs` are of a query and a key that it sees. `positions` are read from the cache."""
        reached = experts * (1 - (1 - chosen / experts) ** tokens)
        read = weight_bytes * (attention + reached * mlp) + 2 * head
        products = tokens * (attention + chosen * mlp) / speed + scored * head
        products += 2 * layers * queries * pairs
        return max(
            (read + positions * model.cache_bytes_per_token) / bandwidth, 2 * products / flops
        )

    lengths, system = workload.lengths(), workload.system
    total = seconds(system, 0, system**2 / 2, 0) if system else 0.0
    for turn in range(workload.turns):
        tokens = sum(n for n, _ in lengths)
        pairs = sum(n * (system + turn * (n + out) + n / 2) for n, out in lengths)
        scored = tokens if "prompt_logprobs" in workload.settings else len(lengths)
        total += 0 if workload.cached else seconds(tokens, scored, pairs, 0)
        for step in range(1, workload.outputs[1]):
            own = [turn * (n + out) + n + step for n, out in lengths if out > step]
            total += seconds(len(own), len(own), sum(own) + system * len(own), sum(own) + system)
    counted = sum(n if workload.counts_inputs else out for n, out in lengths)
    return workload.turns * counted / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=FORMATS)
    parser.add_argument("--gbs", type=float, required=True, help="its rate for large copies")
    parser.add_argument("--tflops", type=float, required=True, help="and for bfloat16 products")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = find_model(args.shape, Path(scratch))
    for name in SETS["gpu"]:
        rate = ceiling(model, WORKLOADS[name], args.gbs * 1e9, args.tflops * 1e12)
        print(f"{name:<14} {rate:>9,.0f} tok/s")


if __name__ == "__main__":
    main()
