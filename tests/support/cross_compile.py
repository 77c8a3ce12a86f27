"""Compiles every kernel of a step for an H100, with no GPU, and prints what each one takes.

A program of its own, because a process that interprets kernels cannot also compile them.
Usage: python -m tests.support.cross_compile FOLDER_WITH_A_CONFIG [QUANTIZATION]
"""

import json
import re
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from paceline.config import EngineArgs, ModelConfig
from paceline.models import find_model
from paceline.models.checkpoint import DummyCheckpoint
from paceline.models.formats import choose_format
from paceline.platforms.gpu.launcher import Chip, Launcher
from paceline.platforms.tensors import BatchShape
from paceline.worker.rows import RowWriter
from tests.support.interpreter import InterpretedOps

H100 = Chip(num_processors=132, shared_memory=227 * 1024, dependent_launch=True)


class AbsentDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


class Compiler(Launcher):
    def __init__(self):
        super().__init__(H100)
        self.seen = set()

    def run(self, kernel, grid, *args, **settings):
        started = time.monotonic()
        compiled = kernel.warmup(*args, grid=grid, **settings)
        if compiled.hash not in self.seen:
            self.seen.add(compiled.hash)
            seconds = round(time.monotonic() - started, 1)
            facts = {"shared": compiled.metadata.shared, **resources(compiled), "s": seconds}
            print(json.dumps({"kernel": compiled.name, **facts}), flush=True)


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled": int(spilled)}


def main(folder, quantization=None):
    triton.runtime.driver.set_active(AbsentDriver())
    args = EngineArgs(folder, hf_overrides={"num_hidden_layers": 1}, quantization=quantization)
    config, ops = ModelConfig.load(args), InterpretedOps(torch.bfloat16, Compiler())
    if quantization == "fp8":
        ops._cache_dtype = torch.float8_e4m3fn
    build = find_model(config, args, choose_format(config, args))
    model = build(ops, DummyCheckpoint("bfloat16", 0), "bfloat16", 128)
    tables, specs = RowWriter(ops, 1024, 128, 64).tables, model.attention_specs
    caches = [ops.new_cache(specs[0], 1, 64)]
    for shape in (BatchShape(1, 1, 0), BatchShape(16, 16, 0), BatchShape(130, 2, 2)):
        hidden = model.forward(ops.gather_inputs(tables, shape, specs), caches, None)
        logits = model.logits(hidden[: shape.num_seqs])
    seqs = np.zeros(1, np.int32)
    ops.mask_logits(logits, seqs, seqs)
    ops.draw(ops.truncate(ops.penalize(logits, seqs, tables), tables), tables)
    chosen, no_ids = ops.upload(np.zeros(2, np.int32)), np.zeros((2, 0), np.int32)
    ops.score(logits, chosen, no_ids, np.ones(2, np.float32), top_n=1, normalize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
