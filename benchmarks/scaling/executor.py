"""Measure what an executor adds to each step, and what splitting a model gives.

    python -m benchmarks.scaling.executor overhead [--ray]
    python -m benchmarks.scaling.executor split [--model NAME]

`overhead` runs a model so small that a step is nearly all bookkeeping. `--ray` needs a cluster.
Engines take turns, and each figure is the median of the rounds.
"""

import argparse
import statistics
import time
from contextlib import ExitStack

from paceline import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "head_dim": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}


def seconds(llm, num_seqs, prompt_len, num_tokens):
    llm.reset_prefix_cache()
    prompts = [{"prompt_token_ids": [3 + seq] * prompt_len} for seq in range(num_seqs)]
    params = SamplingParams(temperature=0, max_tokens=num_tokens, ignore_eos=True)
    started = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - started


def measure(model, layouts, workloads, rounds, **options):
    """The median seconds by layout and workload, and each layout's weight bytes by rank."""
    options |= {"skip_tokenizer_init": True, "max_model_len": 1100, "cpu_threads": 1}
    times = {(name, workload): [] for name in layouts for workload in workloads}
    with ExitStack() as stack:
        llms = {
            name: stack.enter_context(LLM(model, num_gpu_blocks_override=2048, **options | layout))
            for name, layout in layouts.items()
        }
        for _ in range(1 + rounds):
            for name, workload in times:
                times[name, workload].append(seconds(llms[name], *workload))
        reports = {name: llm.collective_rpc("report") for name, llm in llms.items()}
    sizes = {name: [rank["weight_bytes"] for rank in ranks] for name, ranks in reports.items()}
    return {key: statistics.median(values[1:]) for key, values in times.items()}, sizes


def overhead(args):
    layouts = {"in process": {}, "one process": {"distributed_executor_backend": "mp"}}
    layouts["two stages"] = PP
    if args.ray:
        layouts["one Ray actor"] = {"distributed_executor_backend": "ray"}
    steps = 300
    workloads = [(1, 1, steps), (64, 1, steps)]
    times, _ = measure(
        MODEL, layouts, workloads, args.rounds, load_format="dummy", hf_overrides=TINY
    )
    for (name, workload), elapsed in times.items():
        each, base = (1e6 * t / steps for t in (elapsed, times["in process", workload]))
        print(f"{name:14} {workload[0]:3} sequences: {each:6.0f} us a step, {each - base:+6.0f} us")


def split(args):
    layouts = {
        "one thread": {},
        "two threads": {"cpu_threads": 2},
        "two stages": PP,
        "two shards": TP,
    }
    workloads = {"decode 1": (1, 1, 32), "decode 32": (32, 1, 16), "prefill 1024": (1, 1024, 1)}
    times, sizes = measure(args.model, layouts, list(workloads.values()), args.rounds)
    for name in layouts:
        print(f"{name}: weights {[round(size / 2**20) for size in sizes[name]]} MiB")
        for label, workload in workloads.items():
            elapsed, (num_seqs, prompt_len, num_tokens) = times[name, workload], workload
            rate = num_seqs * (prompt_len + num_tokens - 1) / elapsed
            print(f"  {label:13}{rate:7.0f} tok/s, {times['one thread', workload] / elapsed:.2f}x")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=["overhead", "split"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ray", action="store_true")
    args = parser.parse_args()
    {"overhead": overhead, "split": split}[args.suite](args)


if __name__ == "__main__":
    main()
