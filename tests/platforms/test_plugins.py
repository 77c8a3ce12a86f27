"""The example plugin, installed by pip and found through its entry points."""

import shutil
import subprocess
import sys

import pytest

from paceline import LLM, EngineArgs
from paceline.cli import main
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.platforms import select_platform
from tests.support import parity
from tests.support.models import write_tiny_model


@pytest.fixture(scope="module")
def site(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(
        pytestconfig.rootpath / "examples/plugin", folder / "source"
    )  # pip builds there
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", folder / "site", folder / "source"], check=True)
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


@pytest.fixture(scope="module")
def starcoder2(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("starcoder2"), "starcoder2", sliding_window=20)


def add_entry(folder, monkeypatch, group, line):
    info = folder / "other-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[paceline.{group}]\n{line}\n")
    monkeypatch.syspath_prepend(folder)


@pytest.mark.parametrize("platform", ["precise", "cpu"])
def test_its_model_matches_transformers_on_its_platform_and_ours(installed, starcoder2, platform):
    parity.check_engine(starcoder2, platform, "long chunks", model_impl="paceline")


def test_without_it_neither_exists(starcoder2):
    with pytest.raises(ConfigError, match="platform must be one of auto, cpu"):
        EngineArgs("m", platform="precise")
    with pytest.raises(ModelLoadError, match="use one of these"):
        LLM(str(starcoder2), model_impl="paceline", skip_tokenizer_init=True)


def test_doctor_lists_and_checks_it(installed, capsys):
    assert main(["doctor", "--platform", "precise", "--check"]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "precise usable: the CPU, with logits in float64" in report
    assert "starcoder2 paceline_example.starcoder2:FAMILY" in report
    assert "tiny models, PLAIN: 2 of 2 passed" in report


def test_it_is_chosen_only_where_it_finds_its_device(installed, monkeypatch):
    assert select_platform("auto").name != "precise"
    monkeypatch.setenv("PRECISE_DEVICE", "1")
    assert select_platform("auto").name == "precise"
    monkeypatch.setenv("PACELINE_PLUGINS", "starcoder2")
    assert select_platform("auto").name != "precise"


def test_two_plugins_that_find_their_devices(installed, tmp_path, monkeypatch):
    add_entry(
        tmp_path, monkeypatch, "platforms", "twin = paceline_example.platform:PrecisePlatform"
    )
    monkeypatch.setenv("PRECISE_DEVICE", "1")
    with pytest.raises(ConfigError, match="each find their hardware"):
        select_platform("auto")
    assert select_platform("precise").name == "precise"


@pytest.mark.parametrize(
    ("target", "complaint"),
    [("absent_module:Platform", "failed to load.*absent_module"), ("json:loads", "a subclass")],
)
def test_a_broken_plugin_stops_only_those_who_name_it(
    tmp_path, monkeypatch, caplog, target, complaint
):
    add_entry(tmp_path, monkeypatch, "platforms", f"broken = {target}")
    assert select_platform("auto").name in ("cpu", "cuda")
    assert "'broken' is passed over" in caplog.text
    with pytest.raises(ConfigError, match=complaint):
        select_platform("broken")


def test_two_packages_that_add_the_same_model(installed, starcoder2, tmp_path, monkeypatch):
    add_entry(tmp_path, monkeypatch, "models", "starcoder2 = other:FAMILY")
    with pytest.raises(ConfigError, match="Two packages add 'starcoder2'"):
        LLM(str(starcoder2), skip_tokenizer_init=True)
