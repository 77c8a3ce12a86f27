"""Finds or compiles the kernel library. setup.py runs this file, so it imports no package."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LIBRARY_NAME = "_kernels"
SOURCE_FOLDER = Path(__file__).parent / "csrc"

_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-g0",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-ffp-contract=off",  # else the compiler may round two copies of one formula differently
)
LINK_FLAGS = ("-pthread", "-lm")


class KernelsUnavailable(RuntimeError):
    """The C kernels cannot be had. The message gives the cause and the cure."""


def sources() -> list[Path]:
    return sorted(SOURCE_FOLDER.rglob("*.c"))


def headers() -> list[Path]:
    return sorted(SOURCE_FOLDER.rglob("*.h"))


def compile_flags() -> list[str]:
    return [*_FLAGS, f"-DSOURCE_HASH={_source_hash()}"]


def _source_hash() -> str:
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for path in sources() + headers():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def find_library() -> Path:
    """The library that came with the package if it fits the sources, or else a cached build."""
    source_hash = _source_hash()
    for path in SOURCE_FOLDER.parent.glob(f"{LIBRARY_NAME}*.so"):
        if source_hash.encode() in path.read_bytes():
            return path
    try:
        folder = _cache_folder() / f"{sys.platform}-{platform.machine()}-{source_hash}"
        return _cached_build(folder / f"{LIBRARY_NAME}.so")
    except OSError as error:
        raise KernelsUnavailable(
            f"the CPU kernels could not be built ({error}). "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error


def _cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root).absolute() / "paceline" / "cpu-kernels"


def _cached_build(library: Path) -> Path:
    if not library.exists():
        compiler = _find_compiler()
        library.parent.mkdir(parents=True, exist_ok=True)
        with open(library.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of several starts at once, one compiles
            if not library.exists():
                compile_library(library, compiler)
    return library


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CC is {chosen[0]!r}, which was not found" if chosen else "no C compiler was found"
    raise KernelsUnavailable(
        f"the CPU kernels are not built, and {missing}. "
        "Install GCC or Clang (on Debian: apt install gcc libc6-dev), and start again."
    )


def compile_library(target: Path, compiler: Sequence[str]) -> None:
    """Build the library with a compiler command. `target` appears whole or not at all."""
    command = [*compiler, *compile_flags()]
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, ThreadPoolExecutor() as pool:
        objects = {str(path): f"{folder}/{index}.o" for index, path in enumerate(sources())}
        list(pool.map(_run, ([*command, "-c", path, "-o", out] for path, out in objects.items())))
        _run([*compiler, "-shared", *objects.values(), "-o", f"{folder}/linked", *LINK_FLAGS])
        os.replace(f"{folder}/linked", target)


def _run(command: list[str]) -> None:
    cure = "Set CC to a working GCC or Clang, and start again."
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise KernelsUnavailable(f"{command[0]} did not start ({error}). {cure}") from error
    if result.returncode:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise KernelsUnavailable(f"{command[0]} failed on the CPU kernels ({cause}). {cure}")
