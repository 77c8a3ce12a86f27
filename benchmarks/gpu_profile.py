"""Show where the GPU's time goes in a workload of `gpu.py`.

Usage: python benchmarks/gpu_profile.py PACK SHAPE [WORKLOAD]
Chained kernels start early and wait, so each is charged only for the time by which it outlasts
the kernels before it. Tracing slows the run a little; both times are printed.
"""

import argparse
from collections import Counter
from pathlib import Path

from gpu import load_peer, start_paceline, time_requests
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def seconds_by_kernel(events):
    """Each kernel's own seconds, and its number of launches."""
    spans = sorted(
        (event.end_ns(), event.start_ns(), event.name())
        for event in events
        if event.device_type() == DeviceType.CUDA
    )
    seconds, launches, busy_until = Counter(), Counter(), 0
    for end, start, name in spans:
        seconds[name] += (end - max(start, busy_until)) / 1e9
        launches[name] += 1
        busy_until = end
    return seconds, launches


def report(llm, temperature, requests):
    time_requests(llm, temperature, [(ids, min(n, 32)) for ids, n in requests])
    plain = time_requests(llm, temperature, requests)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        traced = time_requests(llm, temperature, requests)
    events = trace.profiler.kineto_results.events()
    seconds, launches = seconds_by_kernel(events)
    seconds["(idle)"] = traced - seconds.total()
    print(f"{plain:.3f} s, or {traced:.3f} s while traced")
    print(f"{'':<48}{'seconds':>9}{'share':>8}{'launches':>10}")
    for name, spent in seconds.most_common(20):
        print(f"{name[:46]:<48}{spent:>9.3f}{spent / traced:>8.1%}{launches[name]:>10,}")
    return events


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pack", type=Path)
    parser.add_argument("shape")
    parser.add_argument("workload", nargs="?", default="throughput")
    args = parser.parse_args()
    peer = load_peer(args.pack)
    report(start_paceline(peer, args.pack, args.shape, {}), *peer.workload(args.workload))


if __name__ == "__main__":
    main()
