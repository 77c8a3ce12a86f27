"""Time paceline and vLLM on one GPU, on the same requests, and print the ratios.

Usage: python benchmarks/gpu.py PACK SHAPE. PACK is a folder with the peer's launcher `run`,
its `bench_vllm.py` (which defines the workloads) and `models/SHAPE/config.json`.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from plot import save_rates


def load_peer(pack):
    spec = importlib.util.spec_from_file_location("bench_vllm", pack / "bench_vllm.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def time_requests(llm, temperature, requests, detokenize=False):
    from paceline import SamplingParams

    prompts = [{"prompt_token_ids": ids} for ids, _ in requests]
    settings = {"temperature": temperature, "ignore_eos": True, "detokenize": detokenize}
    params = [SamplingParams(max_tokens=n, **settings) for _, n in requests]
    started = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - started
    if [len(result.outputs[0].token_ids) for result in results] != [n for _, n in requests]:
        raise RuntimeError("paceline did not produce the requested number of tokens")
    return seconds


def start_paceline(peer, pack, shape, options):
    from paceline import LLM

    return LLM(
        str(pack / "models" / shape),
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=peer.MAX_MODEL_LEN,
        **options,
    )


def measure_paceline(pack, shape, workloads, options):
    """Follows the peer's method: the same options, warm-up, runs and median."""
    peer = load_peer(pack)
    llm = start_paceline(peer, pack, shape, options)
    time_requests(llm, 0.0, [(list(range(128)), 1)])
    print(json.dumps({"figure": "startup", "value": peer.process_age()}), flush=True)
    for name in workloads:
        temperature, requests = peer.workload(name)
        time_requests(llm, temperature, [(ids, min(n, 32)) for ids, n in requests])
        runs = [time_requests(llm, temperature, requests) for _ in range(peer.WORKLOADS[name][-1])]
        tokens = sum(len(ids) if name == "prefill" else n for ids, n in requests)
        print(json.dumps({"figure": name, "value": tokens / statistics.median(runs)}), flush=True)


def figures(command, **environment):
    """Run an engine in a process of its own, and collect its JSON lines."""
    output = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    print(output, end="", file=sys.stderr, flush=True)  # kept even if a later engine is stopped
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {line["figure"]: line["value"] for line in lines}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pack", type=Path)
    parser.add_argument("shape")
    parser.add_argument("--workloads", nargs="*", default=["decode", "throughput", "prefill"])
    parser.add_argument(
        "--vllm-runners",
        nargs="*",
        choices=["1", "2"],
        default=["1", "2"],
        help="vLLM's model runners to time; the best figure counts. None: skip vLLM",
    )
    parser.add_argument(
        "--variants",
        nargs="*",
        default=[],
        metavar="JSON",
        help='engine options to time against the defaults, such as {"quantization": "int4"}',
    )
    parser.add_argument("--in-process", metavar="JSON", help="time these options alone, here")
    parser.add_argument("--output", type=Path, help="append the rates against vLLM, for plot.py")
    args = parser.parse_args()
    if args.in_process:
        measure_paceline(args.pack, args.shape, args.workloads, json.loads(args.in_process))
        return

    ourselves = [sys.executable, __file__, args.pack, args.shape, "--in-process"]
    workloads = ["--workloads", *args.workloads]
    with tempfile.TemporaryDirectory() as cache:
        ours = figures([*ourselves, "{}", *workloads], TRITON_CACHE_DIR=cache)
        ours["startup_cold"] = ours.pop("startup")
        warm = figures([*ourselves, "{}", "--workloads"], TRITON_CACHE_DIR=cache)
        ours["startup_warm"] = warm["startup"]
    peer = [args.pack / "run", args.shape, *workloads]
    runs = [figures(peer, VLLM_USE_V2_MODEL_RUNNER=str(int(n) - 1)) for n in args.vllm_runners]
    compare(args.shape, ours, "vLLM", runs)
    if args.output and runs:
        rates = {name: (ours[name], max(run[name] for run in runs)) for name in args.workloads}
        save_rates(args.output, args.shape.replace("-", "\n", 1), "vLLM", rates)
    for options in args.variants:
        compare(options, figures([*ourselves, options, *workloads]), "default", [ours])


def compare(title, ours, rival, runs):
    print(f"{title}\n{'':<14}{'paceline':>12}{rival:>12}{'ratio':>8}")
    for name, value in ours.items():
        is_time = name.startswith("startup")
        line = f"{name:<14}{value:>12,.1f}"
        if values := [run[name] for run in runs if name in run]:
            best = min(values) if is_time else max(values)
            line += f"{best:>12,.1f}{best / value if is_time else value / best:>7.2f}x"
        print(line, " s" if is_time else " tok/s", flush=True)


if __name__ == "__main__":
    main()
