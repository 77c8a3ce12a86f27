"""Finding and compiling the kernel library, in a copy of the sources that has none."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.platforms import select_platform
from paceline.platforms.cpu import KernelsUnavailable, build
from paceline.platforms.cpu.kernels import Kernels


@pytest.fixture
def built():
    return build.find_library()


@pytest.fixture
def package(built, tmp_path, monkeypatch):
    folder = tmp_path / "package"
    shutil.copytree(build.SOURCE_FOLDER, folder / "csrc")
    shutil.copy(build.__file__, folder)
    monkeypatch.setattr(build, "SOURCE_FOLDER", folder / "csrc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


def write_compiler(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_starts_at_the_same_time_share_one_build(package, tmp_path, monkeypatch):
    log = tmp_path / "commands"
    monkeypatch.setenv("CC", write_compiler(tmp_path / "cc", f'echo "$@" >>{log}; cc "$@" -O0'))
    code = f"import runpy; print(runpy.run_path('{package}/build.py')['find_library']())"
    starts = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "abc"]
    (path,) = {Path(start.communicate()[0].decode().strip()) for start in starts}
    assert path.is_relative_to(tmp_path / "cache")
    assert log.read_text().count("-shared") == 1
    assert "portable" in Kernels(path=path).usable_instruction_sets

    monkeypatch.setenv("CC", "gone")
    assert build.find_library() == path


def test_a_packaged_library_is_used_until_a_source_changes(package, built, monkeypatch):
    monkeypatch.setenv("CC", "gone")
    packaged = shutil.copy(built, package / "_kernels.abi3.so")
    assert build.find_library() == packaged
    with open(package / "csrc" / "kernels" / "linear.h", "a") as source:
        source.write("\n")
    with pytest.raises(KernelsUnavailable, match="'gone', which was not found"):
        build.find_library()


def test_with_no_compiler_the_slow_path_is_announced(package, monkeypatch, caplog):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(package))
    assert select_platform("cpu").name == "reference"
    assert "slow" in caplog.text and "Install GCC or Clang" in caplog.text


def test_a_failed_build_names_the_cause_and_leaves_no_library(package, tmp_path, monkeypatch):
    script = "echo 'call.h:4: fatal error: math.h: No such file' >&2; exit 1"
    monkeypatch.setenv("CC", write_compiler(tmp_path / "cc", script))
    with pytest.raises(KernelsUnavailable, match=r"math\.h.*Set CC"):
        build.find_library()
    assert not list(tmp_path.rglob("*.so"))


def test_an_unusable_cache_folder_names_the_cure(package, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(package / "build.py"))
    with pytest.raises(KernelsUnavailable, match="Set XDG_CACHE_HOME"):
        build.find_library()


def test_a_damaged_library_names_the_cure(tmp_path):
    (tmp_path / "damaged.so").write_bytes(b"not a library")
    with pytest.raises(KernelsUnavailable, match="Delete that file"):
        Kernels(path=tmp_path / "damaged.so")
