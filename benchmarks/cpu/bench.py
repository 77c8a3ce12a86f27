"""What the suites share: a real model or a shape, with its weights in one format."""

import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from benchmarks.compare.models import find_model
from benchmarks.compare.runner import time_batch
from benchmarks.compare.workloads import WORKLOADS
from paceline import LLM, SamplingParams

FORMATS = "bf16", "bf16dot", "int8", "int4", "fp8"


class Bench(ExitStack):
    def __init__(self, args, weights):
        super().__init__()
        model = find_model(args.model, Path(self.enter_context(tempfile.TemporaryDirectory())))
        self.args, self.weights, self.folder, self.config = (
            args,
            weights,
            model.folder,
            model.config,
        )
        self.options = {"cpu_threads": args.threads, "platform": "cpu"}
        if not model.has_weights:
            self.options |= {"load_format": "dummy", "skip_tokenizer_init": True}
            self.options["max_model_len"] = model.context
        if weights == "bf16dot":
            self.options["cpu_bfloat16_dot"] = True
        elif weights != "bf16":
            self.options["quantization"] = weights

    @cached_property
    def llm(self):
        llm = self.enter_context(LLM(self.folder, enable_prefix_caching=False, **self.options))
        llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=2), use_tqdm=False)
        return llm

    def seconds(self, prompts, output_length, **settings):
        lengths, settings = [output_length] * len(prompts), {"temperature": 0} | settings
        return time_batch(self.llm, SamplingParams, prompts, lengths, settings)[0]

    def rate(self, workload):
        def generate(batch):
            return time_batch(self.llm, SamplingParams, *batch[:3])

        return WORKLOADS[workload].rate(generate, self.config["vocab_size"], run=0)

    def report(self, name, text):
        print(f"{self.weights:<8}{name:<24}{text}", flush=True)
