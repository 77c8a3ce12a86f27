"""Builds and runs the C tests in c/, once for each vector layer."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from paceline.platforms.cpu.build import LINK_FLAGS, SOURCE_FOLDER, compile_flags
from paceline.platforms.cpu.kernels import INSTRUCTION_SETS, Kernels

TESTS = Path(__file__).parent / "c"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def check(folder, instruction_set, flags, compiler="cc", emulator=()):
    program = folder / "tests"
    command = [compiler, *compile_flags(), "-Wall", "-Wextra", "-Werror", *flags]
    command += [f"-I{SOURCE_FOLDER}", f'-DISA_FILE="isa/{instruction_set}.c"']
    command += [TESTS / "main.c", SOURCE_FOLDER / "queue.c", "-o", program, *LINK_FLAGS]
    subprocess.run(command, check=True)
    assert subprocess.check_output([*emulator, program], text=True) == "passed\n"


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_under_sanitizers(tmp_path, instruction_set):
    if instruction_set not in Kernels().usable_instruction_sets:
        pytest.skip(f"this processor has no {instruction_set}")
    features = [] if instruction_set == "portable" else ["-march=native"]
    check(tmp_path, instruction_set, ["-O0", *SANITIZERS, *features])


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", ["avx512", "avx512bw"])
def test_avx512_through_simde(tmp_path, instruction_set):
    if platform.machine() != "x86_64" or not Path("/usr/include/simde").exists():
        pytest.skip("needs x86-64 and libsimde-dev")
    flags = ["-O0", *SANITIZERS, "-Wno-psabi", f"-I{TESTS / 'simde_shim'}"]
    check(tmp_path, instruction_set, flags)


@pytest.mark.slow
def test_neon_under_qemu(tmp_path):
    compiler, emulator = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip("needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
    check(tmp_path, "neon", ["-static", "-march=armv8.2-a+dotprod"], compiler, [emulator])
