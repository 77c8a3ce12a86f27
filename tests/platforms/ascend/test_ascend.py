"""The SoC table, and the cases that need a process in which torch_npu is the emulator."""

import subprocess
import sys
from pathlib import Path

import pytest

from paceline import LLM
from paceline.config.parallel import ALL_GATHER, ALL_TO_ALL
from paceline.exceptions import ConfigError
from paceline.platforms.ascend.soc import MC2, SOCS, find_soc
from paceline.platforms.split_ops import ExpertStep
from tests.support.npu import WHEEL, environment

needs_wheel = pytest.mark.skipif(not WHEEL.exists(), reason="`make test` unpacks torch_npu")
FAMILIES = {soc.family: soc for soc in SOCS}


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    monkeypatch.delenv("SOC_VERSION", raising=False)
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)


@pytest.mark.slow
@needs_wheel
@pytest.mark.timeout(1800)
def test_on_the_emulator():
    cases = sorted(Path(__file__).parent.glob("cases_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *cases]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]


@needs_wheel
def test_the_table_agrees_with_the_names_and_codes_in_torch_npu(monkeypatch):
    from tests.support.npu.wheel import soc_codes

    known = {name: code for name, code in soc_codes().items() if any(code in s.codes for s in SOCS)}
    assert len(known) >= 20
    for name, code in known.items():
        by_code = find_soc(lambda code=code: code)
        with monkeypatch.context() as patch:
            patch.setenv("SOC_VERSION", name)
            assert find_soc(lambda: -1) is by_code


@pytest.mark.parametrize("code", [-1, 104, 199, 206, 226, 240, 257, 261])
def test_an_unknown_code_is_named_with_the_known_ones(code):
    known = r"200-205 \(310P\), 220-225 \(A2\), 250-256 \(A3\), 260 \(A5\), 270 \(A6\)"
    with pytest.raises(ConfigError, match=f"code {code}, .* {known}.*SOC_VERSION"):
        find_soc(lambda: code)


def test_soc_version_overrides_the_chip(monkeypatch):
    monkeypatch.setenv("SOC_VERSION", " ascend960x ")
    assert find_soc(lambda: 220).family == "A6"
    monkeypatch.setenv("SOC_VERSION", "")
    assert find_soc(lambda: 220).family == "A2"
    monkeypatch.setenv("SOC_VERSION", "ascend310b1")
    with pytest.raises(ConfigError, match=r"'ascend310b1'.*ascend310p\* \(310P\)"):
        find_soc(lambda: 220)


@pytest.mark.parametrize(
    ("changes", "methods"),  # for the 310P, A2 and A6, A3, A5
    [
        ({}, (ALL_GATHER, MC2, MC2, MC2)),
        ({"num_ranks": 1}, (ALL_GATHER,) * 4),
        ({"has_adapters": True}, (ALL_TO_ALL,) * 4),
        ({"num_ranks": 8}, (ALL_GATHER, ALL_GATHER, MC2, MC2)),
        ({"num_experts": 400, "num_tokens": 16}, (ALL_GATHER, ALL_GATHER, MC2, MC2)),
        ({"num_tokens": 112}, (ALL_GATHER, MC2, MC2, MC2)),  # 100, rounded up to the ranks
        ({"num_tokens": 113}, (ALL_GATHER, ALL_GATHER, ALL_TO_ALL, ALL_TO_ALL)),
        ({"num_tokens": 113, "num_ranks": 8}, (ALL_GATHER, ALL_GATHER, ALL_TO_ALL, ALL_GATHER)),
        ({"num_experts": 60}, (ALL_GATHER, ALL_GATHER, ALL_TO_ALL, ALL_TO_ALL)),
        ({"hidden_size": 512}, (ALL_GATHER, MC2, ALL_TO_ALL, ALL_TO_ALL)),
        ({"hidden_size": 8192}, (ALL_GATHER, ALL_GATHER, MC2, MC2)),
    ],
)
def test_the_method_for_experts(changes, methods):
    step = {"num_tokens": 64, "num_ranks": 16, "num_experts": 128, "top_k": 8}
    step = ExpertStep(**step | {"hidden_size": 2048, "has_adapters": False} | changes)
    chosen = [FAMILIES[name].expert_method(step, 100) for name in ("310P", "A2", "A3", "A5", "A6")]
    assert chosen == [*methods, methods[1]]


def test_mc2_keeps_within_the_communicators_buffer(monkeypatch):
    sizes = {"num_tokens": 256, "num_ranks": 8, "num_experts": 256, "hidden_size": 7168}
    step = ExpertStep(top_k=8, has_adapters=False, **sizes)
    assert FAMILIES["A3"].expert_method(step, 256) == ALL_TO_ALL
    monkeypatch.setenv("HCCL_BUFFSIZE", "512")
    assert FAMILIES["A3"].expert_method(step, 256) == MC2


def test_without_torch_npu_the_error_names_it(monkeypatch, tiny_llama):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(ConfigError, match="Install CANN and torch_npu"):
        LLM(str(tiny_llama), platform="ascend", skip_tokenizer_init=True)
