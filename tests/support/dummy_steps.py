"""Runs models' dummy steps for an H100 that is not here, and prints the kernels that they ask for.

Usage: python -m tests.support.dummy_steps FOLDER ...
Each model has a line as it starts, and then one with no block left out. Nothing is compiled.
"""

import contextlib
import json
import sys
from unittest import mock

import torch
import triton

from paceline import LLM
from paceline.platforms.base import GraphSizes
from paceline.platforms.gpu.base import GpuOps
from paceline.platforms.gpu.compiler import Compiler
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.ops import Ops
from paceline.platforms.reference import ReferencePlatform
from tests.support.chips import CHIPS, AbsentDriver
from tests.support.interpreter import InterpretedOps


class Finished(Exception):
    pass


class RehearsingOps(InterpretedOps):
    run_block = GpuOps.run_block

    def run_in_torch(self, *_):
        pass

    def warm_up(self, steps):
        with self._launcher.compiling():
            steps()
            compiler = self._launcher.compiler
            asked, blocks = compiler._asked.copy(), compiler._is_repeat
        assert not blocks, "a compiler outlives its engine, so it must let go of the weights"
        print(json.dumps({"launches": len(asked), "variants": sorted(map(str, set(asked)))}))
        raise Finished


def main(*folders):
    triton.runtime.driver.set_active(AbsentDriver("sm_90"))
    torch.cuda.current_device = lambda: 0
    Compiler._prepare = lambda *_: None
    ReferencePlatform.graph_sizes = GraphSizes(decode=(1, 4), mixed=(16, 256))
    ReferencePlatform.create_ops = lambda _, dtype, __: RehearsingOps(
        dtype, Launcher(CHIPS["sm_90"])
    )
    options = {"dtype": "bfloat16", "max_model_len": 256, "max_num_seqs": 4, "block_size": 64}
    options["skip_tokenizer_init"] = True
    for folder in folders:
        for run_block in (GpuOps.run_block, Ops.run_block):
            patch = mock.patch.object(RehearsingOps, "run_block", run_block)
            with patch, contextlib.suppress(Finished):
                LLM(folder, platform="reference", load_format="dummy", **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
