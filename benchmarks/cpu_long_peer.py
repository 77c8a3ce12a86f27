"""llama.cpp's side of cpu.py's long suite. Runs in the peer's interpreter; the prompt is stdin."""

import argparse
import json
import runpy
import sys
import time
from pathlib import Path

import llama_cpp
import numpy as np


def rates(path, prompt, output_length, threads, flash_attention):
    model = llama_cpp.Llama(
        str(path),
        n_ctx=len(prompt) + output_length,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash_attention,
        verbose=False,
    )

    def next_token(tokens):
        model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    next_token([1])
    model.reset()
    start = time.perf_counter()
    token = next_token(prompt)
    prefilled = time.perf_counter()
    for _ in range(output_length):
        token = next_token([token])
    return {
        "long prefill": len(prompt) / (prefilled - start),
        "long decode": output_length / (time.perf_counter() - prefilled),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_script")
    parser.add_argument("folder", type=Path)
    parser.add_argument("output_length", type=int)
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()
    cache = Path.home() / ".cache" / "bench-llama-cpp"
    convert = runpy.run_path(args.peer_script)["gguf_file"]
    path, prompt = convert(llama_cpp, args.folder.resolve(), "f16", cache), json.load(sys.stdin)
    runs = [rates(path, prompt, args.output_length, args.threads, flash) for flash in (False, True)]
    for name in runs[0]:
        print(json.dumps({"figure": name, "value": max(run[name] for run in runs)}))


if __name__ == "__main__":
    main()
