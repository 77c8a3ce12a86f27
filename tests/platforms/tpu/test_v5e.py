"""Tests with libtpu at hand. It asks the network as it loads, so they run where there is none."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.api.processors import SMALL
from tests.support.models import write_tiny_model

pytest.importorskip("jax")
pytestmark = pytest.mark.slow

LIBTPU = Path(sys.prefix, "libtpu")  # unpacked by the Makefile
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "",
    "HF_HUB_OFFLINE": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}


@pytest.fixture(scope="module")
def python():
    """Runs Python with libtpu importable and only loopback, and returns its last line as JSON."""
    if not LIBTPU.is_dir():
        pytest.skip("no libtpu: `make test` unpacks it on x86 Linux, if the package index has it")
    unshare = ["unshare", "--net", *(["--user", "--map-root-user"] if os.geteuid() else [])]
    isolated = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("a network namespace cannot be made here, with unshare and ip")

    def run(*arguments, first=(), **variables):
        path = os.pathsep.join(map(str, [*first, LIBTPU, *sys.path]))
        env = os.environ | ENVIRONMENT | {"PYTHONPATH": path} | variables
        command = [*isolated, sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.fixture(scope="module")
def model(smollm):
    """A folder with the real model's config and tokenizer."""
    return snapshot_download(smollm, allow_patterns=["*config.json", "tokenizer.json"])


def test_every_program_compiles_for_v5e(python, model, tmp_path):
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 8, "max_model_len": 512}
    limits |= {"load_format": "dummy", "num_gpu_blocks_override": 4096}
    real = {"model": model}
    # With the same vocabulary, the two share their programs for sampling.
    fields = {"vocab_size": 49152, "num_local_experts": 4, "intermediate_size": 96}
    other = {"model": str(write_tiny_model(tmp_path, "mixtral", sliding_window=24, **fields))}
    other |= {"quantization": "int4", "dtype": "float32"}
    engines = json.dumps([limits | real, limits | other])

    reports = python(Path(__file__).with_name("compile_for_chip.py"), "v5e:2x2", engines)
    for engine, num_layers in zip(reports, (30, 2), strict=True):
        assert engine["chip"] == "TPU v5 lite"
        names = {program["name"] for program in engine["programs"]}
        assert names >= {"step", "logits", "mask", "bias", "penalize", "truncate", "draw", "score"}
        for step in (program for program in engine["programs"] if program["name"] == "step"):
            assert step["kernels"] == num_layers
            # The cache is written in place: it is donated, and no layer's is copied.
            assert step["donated_bytes"] >= engine["cache_bytes"]
            assert step["scratch_bytes"] < engine["cache_bytes"] / num_layers / 4


START = """
import json, sys
from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError
from paceline.sampling_params import StructuredOutputsParams
try:
    with LLM(**json.loads(sys.argv[1])) as llm:
        params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["only this"]))
        outcome = llm.generate("Hi", params)[0].outputs[0].text
except ConfigError as error:
    outcome = str(error)
print(json.dumps([outcome, "jax" in sys.modules, "libtpu.so" in open("/proc/self/maps").read()]))
"""


def test_without_a_chip_libtpu_stays_unloaded_and_grammars_need_no_triton(python, model, tmp_path):
    (tmp_path / "triton.py").write_text("raise ImportError('there is none on a TPU host')")
    options = SMALL | {"model": model, "max_num_batched_tokens": 1, "max_num_seqs": 1}

    def start(platform, jax_platforms):
        settings = json.dumps(options | {"platform": platform})
        return python("-c", START, settings, first=[tmp_path], JAX_PLATFORMS=jax_platforms)

    assert start("auto", "") == ["only this", False, False]
    assert start("tpu", "cpu") == ["only this", True, False]
    error, _, is_loaded = start("tpu", "")
    assert "has no TPU. Set JAX_PLATFORMS=cpu" in error and not is_loaded
