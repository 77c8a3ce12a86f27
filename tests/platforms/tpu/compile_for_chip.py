"""Starts engines for a TPU that is not there, so that libtpu compiles their every program.

Run only by test_v5e.py, which gives it a network namespace: libtpu asks the network as it loads.
"""

import json
import sys

import jax
import psutil
from jax.experimental import topologies

from paceline import LLM
from paceline.platforms.tpu import TpuPlatform
from paceline.platforms.tpu.cells import Cell
from paceline.platforms.tpu.device import Device


class AbsentChip(Device):
    """Compiles for the chip. Its arrays are only shapes, and nothing runs."""

    def put(self, values):
        return self.zeros(values.shape, values.dtype)

    def zeros(self, shape, dtype):
        return Cell(jax.ShapeDtypeStruct(shape, dtype))

    def execute(self, executable, leaves):
        executable.compile()
        return []

    def _chip_memory(self):
        return 16 * 2**30, 0


def describe(executable):
    memory = executable.compiled.memory_analysis()
    return {
        "name": executable.signature.program.name,
        "kernels": executable.compiled.as_text().count('custom_call_target="tpu_custom_call"'),
        "argument_bytes": memory.argument_size_in_bytes,
        "donated_bytes": memory.alias_size_in_bytes,
        "scratch_bytes": memory.temp_size_in_bytes,
    }


def compile_engine(target, options):
    chip = AbsentChip(target)
    TpuPlatform._open = lambda self: chip
    with LLM(
        platform="tpu", attention_backend="PALLAS", skip_tokenizer_init=True, **options
    ) as llm:
        compiled = [each for each in chip._executables.values() if each.compiled is not None]
        return {
            "chip": target.device_kind,
            "cache_bytes": llm.llm_engine.info.kv_cache_bytes,
            "programs": list(map(describe, compiled)),
        }


if __name__ == "__main__":
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        sys.exit("This loads libtpu, and so must run in a network namespace with only loopback.")
    topology, engines = sys.argv[1], json.loads(sys.argv[2])
    device = topologies.get_topology_desc(topology, "tpu").devices[0]
    print(json.dumps([compile_engine(device, options) for options in engines]))
