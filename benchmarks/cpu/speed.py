"""The suites that time generation."""

import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors import safe_open

from paceline.config import EngineArgs, ModelConfig
from paceline.models import find_model


def rates(bench):
    """The best run of each workload, to compare the instruction sets."""
    for name in bench.args.workloads:
        bench.report(name, f"{max(bench.rate(name) for _ in range(bench.args.rounds)):.1f} tok/s")


def sampling(bench):
    """Many short pairs of runs, because the difference is smaller than a machine's drift."""
    for count in (1, 16):
        prompts = [list(range(100 + 4 * index, 104 + 4 * index)) for index in range(count)]
        ratios = [
            bench.seconds(prompts, 8, temperature=0.8, top_p=0.95) / bench.seconds(prompts, 8)
            for _ in range(20 * bench.args.rounds)
        ]
        extra = statistics.median(ratios) - 1
        bench.report(f"top-p, {count} at once", f"{extra:+.1%} over greedy")


def neighbour(bench):
    shares = []
    for _ in range(2 * bench.args.rounds):
        alone = bench.rate("cpu_decode")
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                shares.append(bench.rate("cpu_decode") / alone)
            finally:
                busy.kill()
    share = statistics.median(shares)
    bench.report("beside a busy process", f"decode keeps {share:.0%} of its speed")


def declared_weights(bench):
    """For a shape, which has no files to count them in."""
    if "num_experts_per_tok" in bench.config or not bench.config.get("tie_word_embeddings"):
        raise SystemExit("A token must read all of a shape's weights: use a dense, tied one.")
    args = EngineArgs(str(bench.folder))
    return find_model(ModelConfig.load(args), args).network.size


def active_bytes(bench):
    """The 16-bit weights that one token reads. Experts are the tensors with three axes."""
    if "load_format" in bench.options:
        return 2 * declared_weights(bench)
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
        source = Path(__file__).with_name("bandwidth.c")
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
