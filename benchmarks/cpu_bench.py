"""What the suites of cpu.py share: a model in one format, and its counterpart in the peer."""

import json
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from huggingface_hub import snapshot_download

from paceline import LLM, SamplingParams

HERE = Path(__file__).parent
PEER_FORMATS = {"bf16": "f16", "bf16dot": "f16", "int8": "q8_0", "int4": "q4_0", "fp8": "q8_0"}


class Bench(ExitStack):
    def __init__(self, args, weights):
        super().__init__()
        self.args, self.weights, self.peer_weights = args, weights, PEER_FORMATS[weights]
        self.peer = runpy.run_path(args.peer_script)
        self.workloads = args.workloads or list(self.peer["WORKLOADS"])
        self.folder = Path(args.model)
        if not self.folder.is_dir():
            patterns = ["*.json", "*.safetensors"]
            self.folder = Path(snapshot_download(args.model, allow_patterns=patterns))
        self.config = json.loads((self.folder / "config.json").read_text())
        self.options = {"cpu_threads": args.threads, "platform": "cpu"}
        if weights == "bf16dot":
            self.options["cpu_bfloat16_dot"] = True
        elif weights != "bf16":
            self.options["quantization"] = weights

    @cached_property
    def llm(self):
        llm = self.enter_context(LLM(self.folder, enable_prefix_caching=False, **self.options))
        llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=2), use_tqdm=False)
        return llm

    def seconds(self, prompts, output_length, temperature=0, **sampling):
        params = SamplingParams(
            temperature=temperature, max_tokens=output_length, ignore_eos=True, **sampling
        )
        llm, requests = self.llm, [{"prompt_token_ids": prompt} for prompt in prompts]
        start = time.perf_counter()
        outputs = llm.generate(requests, params, use_tqdm=False)
        elapsed = time.perf_counter() - start
        assert all(len(output.outputs[0].token_ids) == output_length for output in outputs)
        return elapsed

    def rate(self, workload):
        prompts, output_length, counted = self.peer["workload"](workload)
        return counted / self.seconds(prompts, output_length)

    def ask_peer(self, task, **details):
        """Run one of the tasks of cpu_peer.py, and return its result."""
        job = {"script": self.args.peer_script, "folder": str(self.folder), "task": task}
        job |= {"weights": self.peer_weights, "threads": self.args.threads, "details": details}
        command = [self.args.peer_python, HERE / "cpu_peer.py"]
        result = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"The peer failed:\n{result.stderr[-2000:]}")
        return json.loads(result.stdout)

    def report(self, name, text):
        print(f"{self.weights:<8}{name:<24}{text}", flush=True)
