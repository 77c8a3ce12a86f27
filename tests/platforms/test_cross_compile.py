import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.models.test_families import CASES
from tests.support.kernels import HOPPER_ONLY, kernel_names
from tests.support.models import tiny_config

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


@pytest.fixture
def compiler(tmp_path, pytestconfig):
    """Runs a module of tests/support in a process that does not interpret, and reads its lines."""
    pytest.importorskip("triton")
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path / "cache")

    def run(module, *arguments):
        command = [sys.executable, "-m", f"tests.support.{module}", *arguments]
        output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath)
        return [json.loads(line) for line in output.splitlines()]

    return run


@pytest.mark.parametrize(
    "target",
    ["sm_120", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sm_80", "sm_100"))],
)
def test_the_largest_tiles_fit(compiler, target):
    """sm_86 and sm_89 have the limit of sm_120, and some of its tiles."""
    tiles = compiler("tile_sweep", target, "--worst")
    assert len({tile["kernel"] for tile in tiles}) == 5
    assert [tile for tile in tiles if not tile["fits"]] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "shared_memory", "left_out"),
    [("sm_90", 227 * 1024, set()), ("gfx942", 64 * 1024, HOPPER_ONLY)],
    ids=["sm_90", "gfx942"],
)
def test_every_kernel_compiles_and_fits(compiler, tmp_path, target, shared_memory, left_out):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    kernels = compiler("cross_compile", tmp_path, "--all", "--target", target)
    assert {kernel["kernel"] for kernel in kernels} == kernel_names() - left_out
    assert [k for k in kernels if k["spilled"] or k["shared"] > shared_memory] == []


def test_children_compile_the_same_machine_code(compiler, tmp_path):
    alone = compiler("warm_up", "16")
    shutil.rmtree(tmp_path / "cache")
    assert [kernel["was_cached"] for kernel in alone] == [False] * 4
    assert compiler("warm_up", "0") == [kernel | {"was_cached": True} for kernel in alone]


def test_a_warm_up_meets_every_kernel_without_its_repeated_blocks(compiler, tmp_path):
    """The blocks differ in their windows, in their kind, and in what they leave for later ones."""
    six = {"num_hidden_layers": 6}
    kinds = ["linear_attention", "linear_attention", "full_attention"] * 2
    families = {
        "gemma2": six | {"sliding_window": 24},
        "qwen3_5_text": CASES["qwen3_5_text"] | six | {"layer_types": kinds},
        "glm_moe_dsa": CASES["glm_moe_dsa"] | six | {"index_topk_pattern": "FSFSFS"},
    }
    for name, fields in families.items():
        tiny_config(name, **fields).save_pretrained(tmp_path / name)
    lines = compiler("dummy_steps", *(tmp_path / name for name in families))
    assert len(lines) == 2 * len(families)
    for short, whole in zip(lines[::2], lines[1::2], strict=True):
        assert short["variants"] == whole["variants"] and short["launches"] < whole["launches"]


def test_a_child_compiles_without_torch():
    """Importing it would take longer than most kernels do."""
    pytest.importorskip("triton")
    code = """
import importlib, pkgutil, sys
from paceline.platforms.gpu import compiler_main, kernels
for module in pkgutil.iter_modules(kernels.__path__):
    importlib.import_module(f"{kernels.__name__}.{module.name}")
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
