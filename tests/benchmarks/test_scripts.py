"""Most benchmarks and scripts are run only by hand, where a renamed import would go unnoticed."""

import subprocess
import sys
from argparse import Namespace

import pytest
from safetensors.torch import load_file

from benchmarks.cpu.bench import Bench
from benchmarks.cpu.footprint import weight_bytes

LEFT_OUT = "llama_runner", "plot"  # they need libraries that the tests lack


def test_every_benchmark_and_script_imports(pytestconfig):
    pytest.importorskip("triton")
    root = pytestconfig.rootpath
    paths = [*root.glob("benchmarks/**/*.py"), *root.glob("scripts/**/*.py")]
    names = [path.relative_to(root).with_suffix("") for path in paths if path.stem not in LEFT_OUT]
    assert len(names) > 40
    source = "\n".join(f"import {'.'.join(name.parts)}" for name in names)
    subprocess.run([sys.executable, "-c", source], cwd=root, check=True)


def test_the_memory_suite_counts_the_bytes_of_the_matrices(tiny_llama):
    tensors = load_file(tiny_llama / "model.safetensors").values()
    stored = sum(tensor.nbytes for tensor in tensors if tensor.ndim == 2)
    with Bench(Namespace(model=str(tiny_llama), threads=1), "bf16") as bench:
        bench.options["skip_tokenizer_init"] = True
        assert stored <= weight_bytes(bench) < 1.05 * stored  # rows are padded to whole panels
