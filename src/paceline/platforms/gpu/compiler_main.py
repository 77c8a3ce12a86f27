"""A child of `Compiler`. It compiles kernels into Triton's cache, with no device and no torch."""

import pickle
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import triton

from paceline.process.channel import Channel
from paceline.process.child import run_child
from paceline.process.heap import collector_paused


def compile_source(source: Any, digest: str, options: dict[str, Any]) -> None:
    # Kernels ask the driver which chip they are compiled for.
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: options["target"]))
    source.hash = lambda: digest  # Triton's depends on which kernels the process has hashed before
    triton.compile(source, **options)


def main(channel: Channel[bytes]) -> None:
    with collector_paused():
        for job in channel:
            with suppress(Exception):  # the parent then compiles the kernel, and raises the error
                compile_source(*pickle.loads(job))
            channel.send(True)


if __name__ == "__main__":
    run_child(main, bytes)
