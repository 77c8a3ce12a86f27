import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import paceline
from paceline.compat.import_paths import ALIASES


def python(code, *arguments, **variables):
    env = os.environ | {"PYTHONPATH": str(Path(paceline.__file__).parents[1])} | variables
    command = [sys.executable, "-c", code, *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


def test_every_public_name_and_vllm_path_resolves():
    assert {"LLM", "SamplingParams", "TokensPrompt"} < set(paceline.__all__) < set(dir(paceline))
    assert all(getattr(paceline, name) for name in paceline.__all__)
    for alias, (home, names) in ALIASES.items():
        for name in names:
            real = getattr(import_module(f"paceline.{home}"), name)
            assert getattr(import_module(f"paceline.{alias}"), name) is real
    with pytest.raises(ModuleNotFoundError):
        import_module("paceline.v1.missing")
    with pytest.raises(AttributeError):
        paceline.ModelRegistry  # noqa: B018


def test_importing_loads_nothing_heavy():
    code = """
import sys, paceline
print([m for m in ("msgspec", "tokenizers", "jinja2", "huggingface_hub") if m in sys.modules])
from paceline import *
from paceline.v1.sample.logits_processor import LogitsProcessor
print([m for m in ("torch", "numpy", "transformers") if m in sys.modules])
"""
    assert python(code).stdout == "[]\n[]\n"


def test_llm_runs_without_the_servers_packages(smollm):
    code = """
import sys
for name in "pydantic zmq fastapi starlette uvicorn uvloop transformers".split():
    sys.modules[name] = None
from paceline import LLM
layers = {"num_hidden_layers": 1, "intermediate_size": 64}
llm = LLM(sys.argv[1], load_format="dummy", hf_overrides=layers, max_num_batched_tokens=64)
print(llm.chat([{"role": "user", "content": "Hi"}])[0].finished)
"""
    result = python(code, smollm, VLLM_USE_V1="1", VLLM_API_KEY="secret")
    assert result.stdout == "True\n"
    assert "VLLM_USE_V1 has no effect" in result.stderr
    assert "VLLM_API_KEY" not in result.stderr


def test_logging_is_visible_once_and_leaves_the_root_alone():
    code = """
import logging, paceline
log = logging.getLogger("paceline.test")
log.info("first")
log.warning("second")
assert not logging.root.handlers and logging.root.level == logging.WARNING
logging.basicConfig(format="app: %(message)s")
log.warning("third")
"""
    for variables, expected in [
        ({}, ["paceline: first", "paceline: second", "app: third"]),
        ({"VLLM_LOGGING_LEVEL": "warning"}, ["paceline: second", "app: third"]),
    ]:
        lines = python(code, **variables).stderr.splitlines()
        assert [" ".join(line.split()[-2:]) for line in lines] == expected
