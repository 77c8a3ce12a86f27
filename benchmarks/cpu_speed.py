"""The suites of cpu.py that time generation."""

import math
import random
import statistics
import subprocess
import sys
import tempfile
import time

from cpu_bench import HERE
from plot import save_rates
from safetensors import safe_open

from paceline import SamplingParams

LONG_CONTEXT, LONG_OUTPUT = 4096, 64


def compare(bench, ours, theirs):
    """Takes turns with the peer, which runs twice a turn, and gives each side its best rate."""
    our_runs, their_runs, best = [], [], {}
    for _ in range(bench.args.rounds):
        our_runs.append(ours())
        their_runs.append(theirs())
        our_runs.append(ours())
    for name in our_runs[0]:
        best[name] = mine, other = [max(r[name] for r in runs) for runs in (our_runs, their_runs)]
        peer = f"llama.cpp {bench.peer_weights.upper()} {other:.1f}"
        bench.report(name, f"{mine:.1f} tok/s, {peer}: {mine / other:.2f}x")
    return best


def peer_workloads(bench):
    best = compare(
        bench,
        lambda: {name: bench.rate(name) for name in bench.workloads},
        lambda: bench.ask_peer("workloads", names=bench.workloads),
    )
    if bench.args.output:
        label = f"{bench.weights}\n{bench.peer_weights.upper()}"
        save_rates(bench.args.output, label, "llama.cpp", best)


def workloads_alone(bench):
    for name in bench.workloads:
        bench.report(name, f"{max(bench.rate(name) for _ in range(bench.args.rounds)):.1f} tok/s")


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

    details = {"prompt": prompt, "output_length": LONG_OUTPUT}
    compare(bench, ours, lambda: bench.ask_peer("long_context", **details))


def sampling(bench):
    """Many short pairs of runs, because the difference is smaller than a machine's drift."""
    for workload in ("decode", "batch"):
        prompts = [prompt[:4] for prompt in bench.peer["workload"](workload)[0]]
        ratios = [
            bench.seconds(prompts, 8, temperature=0.8, top_p=0.95) / bench.seconds(prompts, 8)
            for _ in range(20 * bench.args.rounds)
        ]
        extra = statistics.median(ratios) - 1
        bench.report(f"top-p, {len(prompts)} at once", f"{extra:+.1%} over greedy")


def neighbour(bench):
    shares = []
    for _ in range(2 * bench.args.rounds):
        alone = bench.rate("decode")
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                shares.append(bench.rate("decode") / alone)
            finally:
                busy.kill()
    share = statistics.median(shares)
    bench.report("beside a busy process", f"decode keeps {share:.0%} of its speed")


def active_bytes(bench):
    """The 16-bit weights that one token reads. Experts are the tensors with three axes."""
    share = bench.config.get("num_experts_per_tok", 1) / bench.config.get("num_local_experts", 1)
    shapes = []
    for path in bench.folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes += [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    return sum(2 * math.prod(shape) * (share if len(shape) == 3 else 1) for shape in shapes)


def bandwidth(bench):
    """Short runs between two readings, because a shared machine's bandwidth drifts quickly."""
    if bench.weights != "bf16":
        return
    gigabytes = active_bytes(bench) / 1e9
    tokens, pairs = math.ceil(16 / gigabytes), []
    with tempfile.TemporaryDirectory() as folder:
        reader = [f"{folder}/reader", str(bench.args.threads)]
        source = HERE / "cpu_bandwidth.c"
        subprocess.run(["cc", "-O2", "-pthread", source, "-o", reader[0]], check=True)
        bench.seconds([[1]], 2)
        before = float(subprocess.check_output(reader))
        for _ in range(1 + 4 * bench.args.rounds):
            reached = tokens * gigabytes / bench.seconds([[1]], tokens)
            after = float(subprocess.check_output(reader))
            pairs.append((reached, (before + after) / 2))
            before = after
    reached, ceiling = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
    share = reached / ceiling
    bench.report("decode reads weights", f"{reached:.1f} of {ceiling:.1f} GB/s: {share:.0%}")
