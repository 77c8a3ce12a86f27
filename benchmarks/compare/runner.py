"""Runs one engine in its own interpreter, and answers the calls of `engines.py` over a pipe.

The interpreter may have nothing but its engine, so the top of this file imports only the standard
library.
"""

import importlib
import random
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


def noise_images(count, side, seed):
    from PIL import Image

    draw = random.Random(seed).randbytes
    return [Image.frombytes("RGB", (side, side), draw(3 * side * side)) for _ in range(count)]


class TransformersRunner:
    """transformers with its own processor, on the CPU. It takes only requests with images."""

    def __init__(self, model, dtype):
        self.package = package = importlib.import_module("transformers")
        self.processor = package.AutoProcessor.from_pretrained(model)
        self.network = package.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)

    def describe(self):
        return {"version": self.package.__version__, "file": self.package.__file__}

    def describe_images(self, prompt, count, side, num_outputs, seed):
        images = [[image] for image in noise_images(count, side, seed)]
        lengths = {"min_new_tokens": num_outputs, "max_new_tokens": num_outputs}
        start = time.perf_counter()
        inputs = self.processor(text=[prompt] * count, images=images, return_tensors="pt")
        self.network.generate(**inputs, **lengths, do_sample=False)
        return time.perf_counter() - start, inputs.input_ids.shape[1]


class VllmWorker:
    """Methods that vLLM adds to its worker."""

    def count_compilations(self):
        """The Triton kernels that it has compiled since the first call."""
        if not hasattr(self, "_compilations"):
            from triton import knobs

            self._compilations = seen = []
            knobs.compilation.listener = lambda cache_hit, **_: seen.append(not cache_hit)
        return sum(self._compilations)

    def route_evenly(self):
        """As paceline's dummy weights do, let the token's embedding outweigh what layers add.

        With vLLM's own, biases would choose every token's experts, and Gemma 4's scalars would
        shrink the hidden states to zero within a few layers.
        """
        weights = self.model_runner.get_model().state_dict()
        if not any(".experts." in name for name in weights):
            return
        is_tied = getattr(self.model_config.hf_text_config, "tie_word_embeddings", False)
        for name, weight in weights.items():
            if name.endswith("bias") and weight.ndim == 1:
                weight.data.zero_()
            elif name.endswith("layer_scalar"):
                weight.data.fill_(1)
            elif name.endswith(("embed_tokens.weight", "embedding.weight")) and not is_tied:
                weight.data.mul_(1024)


class LLMRunner:
    """paceline or vLLM, which have the same interface."""

    def __init__(self, package, options):
        self.package = importlib.import_module(package)
        if package == "vllm":
            options["worker_extension_cls"] = "benchmarks.compare.runner.VllmWorker"
            if "kv_cache_memory_bytes" in options:
                # It refuses to start unless this share of the device is free.
                options.setdefault("gpu_memory_utilization", 0.05)
        self.llm = self.package.LLM(**options)
        if package == "vllm" and options.get("load_format") == "dummy":
            self.llm.collective_rpc("route_evenly")

    def count_compilations(self):
        return sum(self.llm.collective_rpc("count_compilations"))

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

    def describe_images(self, prompt, count, side, num_outputs, seed):
        """A request for each image. Returns the wall seconds, and the tokens of a prompt."""
        params = self.package.SamplingParams(temperature=0, max_tokens=num_outputs, ignore_eos=True)
        images = noise_images(count, side, seed)
        requests = [{"prompt": prompt, "multi_modal_data": {"image": image}} for image in images]
        start = time.perf_counter()
        results = self.llm.generate(requests, params, use_tqdm=False)
        return time.perf_counter() - start, len(results[0].prompt_token_ids)

    def time_steps(self, prompts, steps, rounds):
        """The seconds a step in each of several runs of steps, in which all the prompts decode."""
        engine, names = self.llm.llm_engine, [f"{time.time()} {n}" for n in range(len(prompts))]
        kinds = importlib.import_module(f"{self.package.__name__}.sampling_params")
        settings = {"ignore_eos": True, "detokenize": False, "max_tokens": None}
        for name, prompt in zip(names, prompts, strict=True):
            params = kinds.SamplingParams(**settings, output_kind=kinds.RequestOutputKind.DELTA)
            engine.add_request(name, {"prompt_token_ids": prompt}, params)
        while len(engine.step()) < len(prompts):
            if not engine.has_unfinished_requests():
                sys.exit(f"The cache cannot hold {len(prompts)} such requests.")
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            if sum(len(engine.step()) for _ in range(steps)) != steps * len(prompts):
                sys.exit(f"The cache or the context cannot hold {len(prompts)} such requests.")
            times.append((time.perf_counter() - start) / steps)
        engine.abort_request(names)
        return times


def main(pipe):
    package, options = pipe.recv()
    if package == "llama_cpp":
        from benchmarks.compare.llama_runner import LlamaRunner

        runner = LlamaRunner(**options)
    elif package == "transformers":
        runner = TransformersRunner(**options)
    else:
        runner = LLMRunner(package, options)
    if package != "transformers":  # a start ends at the first token
        runner.generate([[1] * 16], [1], {"temperature": 0.0}, 17)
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
