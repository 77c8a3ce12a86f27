"""Builds the CPU kernels. Everything else is in pyproject.toml."""

import os
import runpy
from concurrent.futures import ThreadPoolExecutor

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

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


class BuildInParallel(build_ext):
    """setuptools would compile the file of each instruction set after the other."""

    def build_extension(self, extension):
        compile_files = self.compiler.compile

        def compile_side_by_side(sources, **options):
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda path: compile_files([path], **options)[0], sources))

        self.compiler.compile = compile_side_by_side
        super().build_extension(extension)


setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildInParallel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
