"""Runs one engine in its own interpreter, and answers the calls of `engines.py` over a pipe.

The interpreter may have nothing but its engine, so the top of this file imports only the standard
library.
"""

import importlib
import sys
import time
from multiprocessing.connection import Connection


def time_batch(llm, make_params, prompts, output_lengths, settings):
    """Submits all prompts to an `LLM` at once. Returns the wall seconds and the output ids."""
    settings = {"ignore_eos": True, "detokenize": False, **settings}
    params = [make_params(max_tokens=length, **settings) for length in output_lengths]
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    start = time.perf_counter()
    results = llm.generate(requests, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    return seconds, [list(result.outputs[0].token_ids) for result in results]


class LLMRunner:
    """paceline or vLLM, which have the same interface."""

    def __init__(self, package, options):
        self.package = importlib.import_module(package)
        self.llm = self.package.LLM(**options)

    def describe(self):
        facts = {"version": self.package.__version__, "file": self.package.__file__}
        if self.package.__name__ == "paceline":
            info = self.llm.llm_engine.info
            facts["device"] = info.device
            if plain := getattr(info, "plain_ops", None):  # a peer's checkout may lack the field
                sys.exit(f"These ops have no kernel, so a timing would mislead: {', '.join(plain)}")
        return facts

    def generate(self, prompts, output_lengths, settings, longest):
        make_params = self.package.SamplingParams
        return time_batch(self.llm, make_params, prompts, output_lengths, settings)


def main(pipe):
    package, options = pipe.recv()
    if package == "llama_cpp":
        from benchmarks.compare.llama_runner import LlamaRunner

        runner = LlamaRunner(**options)
    else:
        runner = LLMRunner(package, options)
    runner.generate([[1] * 16], [1], {"temperature": 0.0}, 17)  # a start ends at the first token
    pipe.send(runner.describe())
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(getattr(runner, method)(*arguments))
        except NotImplementedError as error:
            pipe.send(error)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
