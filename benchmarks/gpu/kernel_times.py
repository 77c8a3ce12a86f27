"""Shows where the GPU's time goes in a workload of `benchmarks.compare`.

Usage: python -m benchmarks.gpu.kernel_times SHAPE [WORKLOAD] [--layers N]
Chained kernels start early and wait, so each is charged only for the time by which it outlasts
the kernels before it. Tracing slows the run a little; both times are printed.
"""

import argparse
import tempfile
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from benchmarks.compare.models import find_model
from benchmarks.compare.runner import time_batch
from benchmarks.compare.workloads import WORKLOADS
from benchmarks.gpu.timing import seconds_by_kernel
from paceline import LLM, SamplingParams


def report(llm, workload, vocab_size):
    times, events = [], []

    def generate(batch):
        seconds, outputs = time_batch(llm, SamplingParams, *batch[:3])
        times.append(seconds)
        return seconds, outputs

    def generate_traced(batch):
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            result = generate(batch)
        events.extend(trace.profiler.kineto_results.events())
        return result

    workload.warm_up(generate, vocab_size)
    totals = []
    for run, function in enumerate((generate, generate_traced)):
        times.clear()
        workload.rate(function, vocab_size, run)
        totals.append(sum(times))
    plain, traced = totals
    seconds, launches = seconds_by_kernel(events)
    seconds["(idle)"] = traced - seconds.total()
    print(f"{plain:.3f} s, or {traced:.3f} s while traced")
    print(f"{'':<48}{'seconds':>9}{'share':>8}{'launches':>10}")
    for name, spent in seconds.most_common(20):
        print(f"{name[:46]:<48}{spent:>9.3f}{spent / traced:>8.1%}{launches[name]:>10,}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape")
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="throughput")
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = find_model(args.shape, Path(scratch), args.layers)
        with LLM(**model.options) as llm:
            report(llm, WORKLOADS[args.workload], model.config["vocab_size"])


if __name__ == "__main__":
    main()
