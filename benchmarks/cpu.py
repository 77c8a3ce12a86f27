"""Measure paceline and llama.cpp on one model in the same run, and print figures and ratios.

    python benchmarks/cpu.py PEER_SCRIPT PEER_PYTHON [--model NAME] [--suites peer long ...]

PEER_SCRIPT times llama.cpp on a model folder and defines the workloads. PEER_PYTHON is an
interpreter that has llama-cpp-python, compiled for this processor.
"""

import argparse
from pathlib import Path

import cpu_footprint
import cpu_quality
import cpu_speed
from cpu_bench import PEER_FORMATS, Bench

from paceline.platforms.cpu import kernels
from paceline.platforms.host import usable_cores

SUITES = {
    "peer": cpu_speed.peer_workloads,
    "alone": cpu_speed.workloads_alone,
    "long": cpu_speed.long_context,
    "sampling": cpu_speed.sampling,
    "neighbour": cpu_speed.neighbour,
    "bandwidth": cpu_speed.bandwidth,
    "quality": cpu_quality.divergence,
    "start": cpu_footprint.start_up,
    "idle": cpu_footprint.idle_server,
    "memory": cpu_footprint.peak_memory,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer_script")
    parser.add_argument("peer_python")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--weights", nargs="+", choices=PEER_FORMATS, default=["bf16", "int8", "int4"]
    )
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["peer"])
    parser.add_argument("--workloads", nargs="+", help="for peer and alone; default: all")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--instruction-set",
        choices=kernels.INSTRUCTION_SETS,
        help="for paceline in this process; default: the fastest",
    )
    parser.add_argument("--output", type=Path, help="append the peer suite's rates, for plot.py")
    args = parser.parse_args()
    if args.instruction_set:
        kernels.INSTRUCTION_SETS = (args.instruction_set,)
    for weights in args.weights:
        with Bench(args, weights) as bench:
            for name in args.suites:
                SUITES[name](bench)


if __name__ == "__main__":
    main()
