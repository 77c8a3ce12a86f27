"""llama.cpp's side of cpu.py. Runs in the peer's interpreter, from JSON on stdin to JSON on stdout.

Each rate is the better of two runs, with flash attention and without.
"""

import json
import runpy
import sys
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np


class Peer:
    def __init__(self, script, folder, weights, threads):
        llama_cpp.llama_backend_init()
        self.script, self.threads = runpy.run_path(script), threads
        cache = Path.home() / ".cache" / "bench-llama-cpp"
        self.path = self.script["gguf_file"](llama_cpp, Path(folder).resolve(), weights, cache)

    def workloads(self, names):
        params = llama_cpp.llama_model_default_params()
        model, rates = llama_cpp.llama_model_load_from_file(bytes(self.path), params), {}
        for name in names:
            prompts, output_length, counted = self.script["workload"](name)
            rates[name] = counted / min(
                self.script["generate"](llama_cpp, model, prompts, output_length, f, self.threads)
                for f in (0, 1)
            )
        return rates

    def long_context(self, prompt, output_length):
        runs = [self._long_rates(prompt, output_length, flash) for flash in (False, True)]
        return {name: max(run[name] for run in runs) for name in runs[0]}

    def logits(self, texts, target):
        """Save the logits after each token of the texts, and return the weights' bytes."""
        model, logits = self._open(len(texts[0]), logits_all=True), []
        for token_ids in texts:
            model.reset()
            model.eval(token_ids)
            logits.append(model.scores[: len(token_ids)].copy())
        np.save(target, np.stack(logits))
        return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(self.path).tensors)

    def _open(self, length, **options):
        options |= {"n_threads": self.threads, "n_threads_batch": self.threads}
        return llama_cpp.Llama(str(self.path), n_ctx=length, verbose=False, **options)

    def _long_rates(self, prompt, output_length, flash_attention):
        model = self._open(len(prompt) + output_length, flash_attn=flash_attention)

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


if __name__ == "__main__":
    job = json.load(sys.stdin)
    task, details = job.pop("task"), job.pop("details")
    print(json.dumps(getattr(Peer(**job), task)(**details)))
