"""Ops whose launches compile each kernel for a GPU that is not here, and print what it takes."""

import json
import re
import subprocess
import tempfile
import time

import triton

from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.rocm import AmdLauncher
from tests.support.chips import CHIPS, AbsentDriver
from tests.support.interpreter import InterpretedFnuzOps, InterpretedOps


class Compiler(Launcher):
    def __init__(self, chip, device="cpu"):
        super().__init__(chip, device)
        self.seen = set()

    def _launch(self, kernel, grid, args, settings):
        started = time.monotonic()
        compiled = kernel.warmup(*args, grid=grid, **settings)
        if compiled.hash not in self.seen:
            self.seen.add(compiled.hash)
            seconds = round(time.monotonic() - started, 1)
            facts = {"shared": compiled.metadata.shared, **resources(compiled), "s": seconds}
            print(json.dumps({"kernel": compiled.name, **facts}), flush=True)


class AmdCompiler(AmdLauncher, Compiler):
    pass


def resources(compiled):
    if "amdgcn" in compiled.asm:
        fields = "vgpr_count", "private_segment_fixed_size"
        registers, spilled = (
            re.search(rf"\.{f}: +(\d+)", compiled.asm["amdgcn"])[1] for f in fields
        )
        return {"registers": int(registers), "spilled": int(spilled)}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled": int(spilled)}


def compiling_ops(target, dtype):
    triton.runtime.driver.set_active(AbsentDriver(target))
    if target.startswith("sm_"):
        return InterpretedOps(dtype, Compiler(CHIPS[target]))
    return InterpretedFnuzOps(dtype, AmdCompiler(CHIPS[target], target))
