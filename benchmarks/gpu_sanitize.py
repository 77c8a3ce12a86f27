"""Launch the kernels that `gpu.py` times, on one layer of a shape, for compute-sanitizer.

Usage: PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --launch-timeout 120
python benchmarks/gpu_sanitize.py FOLDER [OPTIONS_AS_JSON]. Without that variable, an access past a
tensor lands in PyTorch's pool unseen. Without the flag, a slow import of PyTorch outlasts the
tool's wait, and the first CUDA call never returns. A stage that stalls ends the run, with the stack
of every thread.
"""

import faulthandler
import json
import sys

from gpu import time_requests

from paceline import LLM

STALL_S = 120


def begin(stage):
    print(stage, flush=True)
    faulthandler.dump_traceback_later(STALL_S, exit=True)


def main(folder, options="{}"):
    begin("Loading")
    llm = LLM(
        folder,
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        enforce_eager=True,  # a graph needs PyTorch's pool
        max_model_len=8192,
        num_gpu_blocks_override=400,
        hf_overrides={"num_hidden_layers": 1},
        **json.loads(options),
    )
    begin("A long prompt")
    time_requests(llm, 0.0, [(list(range(4095)), 3)])
    for count in (1, 3, 13, 61, 99, 255):
        begin(f"A batch of {count}")
        time_requests(llm, 0.6, [(list(range(2 + 31 * i % 67)), 3) for i in range(count)])
    begin("Every step has run.")


if __name__ == "__main__":
    main(*sys.argv[1:])
