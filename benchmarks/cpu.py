"""Time paceline and llama.cpp on one model in the same run, and print rates and ratios.

    python benchmarks/cpu.py PEER_SCRIPT PEER_PYTHON [--model NAME] [--suites peer long ...]

PEER_SCRIPT times llama.cpp on a model folder and defines the workloads. PEER_PYTHON is an
interpreter that has llama-cpp-python, compiled for this processor.
"""

import argparse
import json
import random
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from paceline import LLM, SamplingParams
from paceline.platforms.host import usable_cores

HERE = Path(__file__).parent
LONG_CONTEXT, LONG_OUTPUT = 4096, 64


class Bench:
    def __init__(self, args):
        self.args = args
        self.peer = runpy.run_path(args.peer_script)
        self.folder = Path(args.model)
        if not self.folder.is_dir():
            self.folder = Path(
                snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
            )
        self.llm = LLM(self.folder, enable_prefix_caching=False, cpu_threads=args.threads)
        self.seconds([[1]], 2)

    def seconds(self, prompts, output_length, temperature=0, **sampling):
        params = SamplingParams(
            temperature=temperature, max_tokens=output_length, ignore_eos=True, **sampling
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        start = time.perf_counter()
        outputs = self.llm.generate(requests, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        assert all(len(output.outputs[0].token_ids) == output_length for output in outputs)
        return elapsed

    def rate(self, workload, **sampling):
        prompts, output_length, counted = self.peer["workload"](workload)
        return counted / self.seconds(prompts, output_length, **sampling)

    def run_peer(self, *command, stdin=None):
        """The JSON lines that a command prints, as {figure: value}."""
        command = [self.args.peer_python, *map(str, command), "--threads", str(self.args.threads)]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"The peer failed:\n{result.stderr[-2000:]}")
        lines = map(json.loads, result.stdout.splitlines())
        return {line["figure"]: line["value"] for line in lines}

    def compare(self, ours, theirs):
        """Takes turns with the peer, which runs twice a turn, and gives each side its best rate."""
        our_runs, their_runs = [], []
        for _ in range(self.args.rounds):
            our_runs.append(ours())
            their_runs.append(theirs())
            our_runs.append(ours())
        for name in our_runs[0]:
            mine, other = (max(run[name] for run in runs) for runs in (our_runs, their_runs))
            report(name, f"{mine:.1f} tok/s, llama.cpp F16 {other:.1f}: {mine / other:.2f}x")


def report(name, text):
    print(f"{name:<24}{text}", flush=True)


def peer_workloads(bench):
    names = bench.args.workloads or list(bench.peer["WORKLOADS"])
    only_those = (
        f"import runpy; peer = runpy.run_path({bench.args.peer_script!r})\n"
        f"for name in peer['WORKLOADS'].keys() - {names!r}: del peer['WORKLOADS'][name]\n"
        "peer['main']()"
    )
    bench.compare(
        lambda: {name: bench.rate(name) for name in names},
        lambda: bench.run_peer("-c", only_those, bench.folder, "--runs", 1),
    )


def long_context(bench):
    rng = random.Random(0)
    prompt = [rng.randrange(100, 40000) for _ in range(LONG_CONTEXT)]

    def ours():
        engine, arrivals = bench.llm.llm_engine, []
        params = SamplingParams(temperature=0, max_tokens=LONG_OUTPUT + 1, ignore_eos=True)
        start = time.perf_counter()
        engine.add_request("long", {"prompt_token_ids": prompt}, params)
        while engine.has_unfinished_requests():
            if engine.step():
                arrivals.append(time.perf_counter())
        assert len(arrivals) == LONG_OUTPUT + 1
        return {
            "long prefill": LONG_CONTEXT / (arrivals[0] - start),
            "long decode": LONG_OUTPUT / (arrivals[-1] - arrivals[0]),
        }

    command = HERE / "cpu_long_peer.py", bench.args.peer_script, bench.folder, LONG_OUTPUT
    bench.compare(ours, lambda: bench.run_peer(*command, stdin=json.dumps(prompt)))


def sampling(bench):
    """Many short pairs of runs, because the difference is smaller than a machine's drift."""
    for workload in ("decode", "batch"):
        prompts = [prompt[:4] for prompt in bench.peer["workload"](workload)[0]]
        ratios = [
            bench.seconds(prompts, 8, temperature=0.8, top_p=0.95) / bench.seconds(prompts, 8)
            for _ in range(20 * bench.args.rounds)
        ]
        report(
            f"top-p, {len(prompts)} at once", f"{statistics.median(ratios) - 1:+.1%} over greedy"
        )


def neighbour(bench):
    shares = []
    for _ in range(2 * bench.args.rounds):
        alone = bench.rate("decode")
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                shares.append(bench.rate("decode") / alone)
            finally:
                busy.kill()
    report("beside a busy process", f"decode keeps {statistics.median(shares):.0%} of its speed")


def bandwidth(bench):
    weight_bytes = sum(path.stat().st_size for path in bench.folder.glob("*.safetensors"))
    ceiling = reached = 0
    with tempfile.TemporaryDirectory() as folder:
        reader = f"{folder}/reader"
        flags = "-O2", "-pthread"
        subprocess.run(["cc", *flags, HERE / "cpu_bandwidth.c", "-o", reader], check=True)
        for _ in range(2 * bench.args.rounds):
            ceiling = max(
                ceiling, float(subprocess.check_output([reader, str(bench.args.threads)]))
            )
            reached = max(reached, bench.rate("decode") * weight_bytes / 1e9)
    report("decode reads weights", f"{reached:.1f} of {ceiling:.1f} GB/s: {reached / ceiling:.0%}")


SUITES = {
    "peer": peer_workloads,
    "long": long_context,
    "sampling": sampling,
    "neighbour": neighbour,
    "bandwidth": bandwidth,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer_script")
    parser.add_argument("peer_python")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["peer"])
    parser.add_argument("--workloads", nargs="+", help="for the peer suite; default: all")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    bench = Bench(args)
    for name in args.suites:
        SUITES[name](bench)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    report("paceline's peak memory", f"{peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
