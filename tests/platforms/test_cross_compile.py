import json
import os
import subprocess
import sys

import pytest

from tests.support.kernels import HOPPER_ONLY, kernel_names

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 1003,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 512,
}


@pytest.mark.parametrize(
    ("target", "shared_memory", "left_out"),
    [("sm_90", 227 * 1024, set()), ("gfx942", 64 * 1024, HOPPER_ONLY)],
    ids=["sm_90", "gfx942"],
)
def test_every_kernel_compiles_and_fits(tmp_path, pytestconfig, target, shared_memory, left_out):
    pytest.importorskip("triton")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "tests.support.cross_compile",
            tmp_path,
            "--all",
            "--target",
            target,
        ],
        env=environment | {"TRITON_CACHE_DIR": str(tmp_path / "cache")},
        cwd=pytestconfig.rootpath,
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} == kernel_names() - left_out
    assert [k for k in kernels if k["spilled"] or k["shared"] > shared_memory] == []
