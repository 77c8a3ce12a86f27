"""TRL's own GRPO trainer against paceline, with vllm redirected."""

import json
from pathlib import Path

import pytest

from paceline.transfer.trainer import get_open_port
from tests.server.launch import run, serving

OFFLINE = {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}


def train(model, *flags):
    pytest.importorskip("trl")
    script = Path(__file__).with_name("grpo_check.py")
    done = run("run", script, "--model", model, "--steps=2", "--tokens=6", *flags, env=OFFLINE)
    assert done.returncode == 0, done.stderr
    print(result := json.loads(done.stdout.splitlines()[-1]))
    assert len(result["gaps"]) == 3 and max(result["gaps"]) < 0.02
    assert result["untrained"] > 0.1  # so stale weights would have shown


@pytest.mark.slow
def test_colocated(smollm):
    train(smollm)


@pytest.mark.slow
def test_server_mode(smollm, tmp_path):
    flags = "--max-model-len=64", "--num-gpu-blocks-override=32"
    flags += "--weight-transfer-config", '{"backend": "nccl"}'
    with serving(tmp_path, smollm, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        train(smollm, "--server", server.url, "--group-port", get_open_port())
        assert server.http.get("/weight_info").json() == {"weight_version": "3"}


def test_run_gives_a_script_its_arguments_and_paceline_as_vllm(tmp_path):
    (tmp_path / "beside.py").write_text("from vllm.v1.engine.exceptions import EngineDeadError")
    (tmp_path / "script.py").write_text(
        "import sys, importlib.metadata, beside, paceline, vllm.sampling_params\n"
        "assert vllm.sampling_params.SamplingParams is vllm.SamplingParams\n"
        "assert beside.EngineDeadError is paceline.exceptions.EngineDeadError\n"
        "try:\n    import vllm.model_executor.layers\n"
        "except ImportError as error:\n    print(error)\n"
        "print(__name__, sys.argv[1:], importlib.metadata.version('vllm'))\n"
        "sys.exit(3)"
    )
    done = run("run", tmp_path / "script.py", "-m", "--help")
    assert done.returncode == 3 and done.stdout.splitlines() == [
        "paceline stands in for vLLM, and has no vllm.model_executor.layers.",
        "__main__ ['-m', '--help'] 0.35.0",
    ]
