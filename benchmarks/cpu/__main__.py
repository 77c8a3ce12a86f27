"""The CPU platform's figures other than its rates against a peer, which `benchmarks.compare` gives.

python -m benchmarks.cpu SUITE... [--model NAME] [--weights bf16 int4] [--llama-cpp PYTHON]
"""

import argparse

from benchmarks.compare.workloads import SETS, WORKLOADS
from benchmarks.cpu import footprint, quality, speed
from benchmarks.cpu.bench import FORMATS, Bench
from paceline.platforms.cpu import kernels
from paceline.process.host import usable_cores

SUITES = {
    "rates": speed.rates,
    "sampling": speed.sampling,
    "neighbour": speed.neighbour,
    "bandwidth": speed.bandwidth,
    "quality": quality.divergence,
    "start": footprint.start_up,
    "idle": footprint.idle_server,
    "memory": footprint.peak_memory,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--llama-cpp", metavar="PYTHON", help="a peer for the quality suite")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or, for timing, a shape"
    )
    parser.add_argument("--weights", nargs="+", choices=FORMATS, default=["bf16", "int8", "int4"])
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=SETS["cpu"], help="for rates, memory"
    )
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--instruction-set",
        choices=kernels.INSTRUCTION_SETS,
        help="for the suites that run in this process; default: the fastest",
    )
    args = parser.parse_args()
    if args.instruction_set:
        kernels.INSTRUCTION_SETS = (args.instruction_set,)
    for weights in args.weights:
        with Bench(args, weights) as bench:
            for name in args.suites:
                SUITES[name](bench)


if __name__ == "__main__":
    main()
