"""Launches the kernels that the benchmarks time, on one layer of a shape, for compute-sanitizer.

Usage: PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --launch-timeout 120
--target-processes application-only python -m benchmarks.gpu.sanitize SHAPE [OPTIONS_AS_JSON].
Without that variable, an access past a tensor lands in PyTorch's pool unseen. Without the timeout,
a slow import of PyTorch outlasts the tool's wait, and the first CUDA call never returns. Run it
once without the tool first, since compiling under it can stall. A stage that stalls ends the run,
with the stack of every thread.
"""

import faulthandler
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.compare.models import find_model
from benchmarks.compare.runner import time_batch
from benchmarks.compare.workloads import WORKLOADS
from paceline import LLM, SamplingParams

STALL_S = 120


def begin(stage):
    print(stage, flush=True)
    faulthandler.dump_traceback_later(STALL_S, exit=True)


def main(shape, options="{}"):
    begin("Loading")
    small = {"max_model_len": 8192, "num_gpu_blocks_override": 400}
    small["enforce_eager"] = True  # a graph needs PyTorch's pool
    with tempfile.TemporaryDirectory() as scratch:
        model = find_model(shape, Path(scratch), layers=1)
        llm = LLM(**model.options | small | json.loads(options))
    begin("A long prompt")
    time_batch(llm, SamplingParams, [list(range(4095))], [3], {"temperature": 0})
    for count in (1, 3, 13, 61, 99, 255):
        begin(f"A batch of {count}")
        prompts = [list(range(2 + 31 * i % 67)) for i in range(count)]
        time_batch(llm, SamplingParams, prompts, [3] * count, {"temperature": 0.6})
    begin("Turns that share the long prompt")
    prompts = [[*range(4000), *[i] * (3 + 17 * i)] for i in range(13)]
    time_batch(llm, SamplingParams, prompts, [3] * 13, WORKLOADS["sampled"].settings)
    begin("Scoring")
    time_batch(llm, SamplingParams, [[1] * 301] * 2, [1, 1], WORKLOADS["scoring"].settings)
    begin("Every step has run.")


if __name__ == "__main__":
    main(*sys.argv[1:])
