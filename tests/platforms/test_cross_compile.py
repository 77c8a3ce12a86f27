import json
import os
import subprocess
import sys

import pytest

from tests.support.models import write_tiny_model


def test_every_kernel_compiles_for_an_h100_and_fits(tmp_path, pytestconfig):
    pytest.importorskip("triton")
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    write_tiny_model(tmp_path, "qwen3", **sizes, num_key_value_heads=8, num_hidden_layers=1)
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.support.cross_compile", tmp_path],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path / "cache")},
        cwd=pytestconfig.rootpath,
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {"matvec", "matmul", "decode_attention", "prefill_attention", "truncate"} <= {
        kernel["kernel"] for kernel in kernels
    }
    assert [k for k in kernels if k["spilled"] or k["shared"] > 227 * 1024] == []
