"""Builds the CPU kernels. Everything else is in pyproject.toml."""

import os
import runpy

from setuptools import Extension, setup

build = runpy.run_path("src/paceline/platforms/cpu/build.py")

# A plain C library that ctypes loads, so one wheel serves every Python version.
kernels = Extension(
    f"paceline.platforms.cpu.{build['LIBRARY_NAME']}",
    sources=[os.path.relpath(path) for path in build["sources"]()],
    depends=[os.path.relpath(path) for path in build["headers"]()],
    extra_compile_args=build["compile_flags"](),
    extra_link_args=list(build["LINK_FLAGS"]),
    py_limited_api=True,
    optional=True,  # without a compiler, paceline installs and runs on plain PyTorch
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
