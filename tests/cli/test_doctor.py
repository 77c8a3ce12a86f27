import re
import subprocess
import sys

import pytest

from paceline.cli import main
from paceline.conformance import media
from paceline.conformance.rig import Rig
from paceline.platforms import Feature, select_platform
from paceline.platforms.cpu import CpuOps


def doctor(capsys, *flags):
    status = main(["doctor", *flags])
    out, err = capsys.readouterr()
    return status, re.sub(" +", " ", out), err


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(Rig, "prompt_lengths", (300, 31, 17))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_it_says_what_is_usable_and_why_the_rest_is_not(capsys):
    status, report, _ = doctor(capsys, "--platform", "cpu")
    assert status == 0 and "Checks" not in report
    for line in (
        r"torch 2\.\d+",
        "rocm not usable: .* sees no AMD GPU",
        "chip the CPU, with .* kernels",
        "CPU_ATTN usable, the default; graphs: ALWAYS",
        "FLASH_ATTN not usable: it belongs to platform 'cuda'",
    ):
        assert re.search(f"^ {line}", report, re.M), line


def test_absent_hardware_is_an_error_after_the_overview(capsys):
    status, report, complaint = doctor(capsys, "--platform", "rocm")
    assert status == 1 and "cpu usable" in report and "sees no AMD GPU" in complaint


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_check_passes(capsys, platform):
    status, report, _ = doctor(capsys, "--check", "--platform", platform)
    print(report)
    assert status == 0 and int(re.search(r"All (\d+) checks passed", report)[1]) > 70
    assert re.search(r"tiny models, \w+: 3 of 3 passed", report)


def test_two_way_attention_is_checked_only_where_it_is_declared():
    def asked_of(platform):
        cases = media.cases(platform, platform.attention_backends[0])
        return {case.keywords["is_two_way"] for case in cases if "window" in case.keywords}

    platform = select_platform("reference")
    assert asked_of(platform) == {True}
    platform.features -= {Feature.TWO_WAY_SPANS}
    assert asked_of(platform) == {False}


def test_check_finds_a_wrong_kernel(capsys, monkeypatch):
    attention = CpuOps.attention

    def without_rotation(ops, qkv, layer, *rest):
        return attention(ops, qkv, type(layer)(layer.spec, None, layer.q_norm, layer.k_norm), *rest)

    monkeypatch.setattr(CpuOps, "attention", without_rotation)
    status, report, complaint = doctor(
        capsys, "--check", "--platform=cpu", "--attention-backend=CPU_ATTN"
    )
    assert status == 1 and re.search(r"\d+ of \d+ checks failed", complaint)
    assert "FAILED steps(attention=" in report and "tiny models, CPU_ATTN: 0 of 3" in report
    assert re.search(r"model ops: (\d+) of \1 passed", report)


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from paceline.cli import main; main()"
    assert b"--check" in subprocess.check_output([sys.executable, "-c", code, "doctor", "--help"])
