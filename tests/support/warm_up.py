"""Runs a warm-up for an H100 that is not here, and prints where each kernel came from.

Usage: python -m tests.support.warm_up MOST_IN_PROCESS
"""

import contextlib
import hashlib
import json
import sys
from functools import partial
from unittest import mock

import psutil
import torch
import triton

from paceline.conformance.model import FORMATS
from paceline.conformance.rig import Rig
from paceline.platforms.gpu import launcher
from paceline.platforms.gpu.compiler import Compiler
from tests.support.chips import CHIPS, AbsentDriver
from tests.support.interpreter import InterpretedOps


def main(most_in_process):
    was_cached, driver = {}, AbsentDriver("sm_90")

    def note(src, cache_hit, metadata, metadata_group, **_):
        with open(metadata_group[f"{src.name}.cubin"], "rb") as file:
            was_cached[src.name, hashlib.file_digest(file, "sha256").hexdigest()] = cache_hit

    driver.launcher_cls = lambda *_: None
    triton.runtime.driver.set_active(driver)
    triton.knobs.compilation.listener = note
    ops = InterpretedOps(torch.bfloat16, launcher.Launcher(CHIPS["sm_90"]))
    rig = Rig("compiler", ops, torch.bfloat16)
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, device=contextlib.nullcontext),
        mock.patch.object(launcher, "Compiler", partial(Compiler, int(most_in_process))),
        ops._launcher.compiling(),
    ):
        # Between them, they ask which chip they are for, take descriptors, and are in Gluon.
        for name, rows in (("mxfp4", 1), ("fp8", 1), ("int4", 16)):
            weight = ops.pack_linear(rig.weights(ops, 256, 1024, FORMATS[name], seed=0))
            ops.linear(rig.random(rows, 1024, seed=0), weight)
        ops.linear(rig.random(16, 1024, seed=0), ops.pack_linear(rig.random(256, 1024, seed=0)))
    assert not psutil.Process().children()
    for (name, digest), is_hit in sorted(was_cached.items()):
        print(json.dumps({"kernel": name, "code": digest, "was_cached": is_hit}))


if __name__ == "__main__":
    main(*sys.argv[1:])
