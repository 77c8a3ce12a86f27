"""An op with no kernel runs as its plain function, and whoever starts the engine is told."""

import logging

import pytest

from paceline import LLM
from paceline.cli import main
from paceline.exceptions import ConfigError
from tests.models.test_families import write


@pytest.mark.parametrize(("case", "plain"), [("olmoe", []), ("olmoe with clipping", ["clamp"])])
def test_the_log_names_the_ops_that_run_plainly(tmp_path, caplog, case, plain):
    caplog.set_level(logging.INFO, "paceline")
    options = {"skip_tokenizer_init": True, "enable_lora": True, "num_gpu_blocks_override": 64}
    with LLM(str(write(tmp_path, case)), platform="cpu", **options) as llm:
        assert llm.llm_engine.info.plain_ops == plain
    assert ("run in plain PyTorch: clamp." in caplog.text) == bool(plain)


def test_doctor_names_them(capsys):
    assert main(["doctor", "--platform", "cpu"]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "clamp runs plainly" in report and "keep_columns has a kernel" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "op"), [("olmoe with clipping", "clamp"), ("nemotron_h", "mamba2")]
)
def test_a_tpu_refuses_a_model_that_needs_one(tmp_path, case, op):
    pytest.importorskip("jax")
    with pytest.raises(ConfigError, match=f"needs the op {op}"):
        LLM(str(write(tmp_path, case)), platform="tpu", skip_tokenizer_init=True)
