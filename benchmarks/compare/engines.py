"""Starts paceline or a peer as a child process, and calls it. `runner.py` is the other end."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.compare.workloads import Batch

ROOT = Path(__file__).resolve().parents[2]

# Unless told otherwise, vLLM reports its usage and asks the network for this machine's address.
_OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}
_COMPILE_CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"


class EngineFailed(RuntimeError):
    pass


@dataclass(frozen=True)
class Contender:
    """An engine that can be started."""

    name: str
    package: str  # paceline, vllm, llama_cpp or transformers
    python: str
    source: Path | None = None  # the folder that the package must be imported from


class Engine(contextlib.AbstractContextManager):
    """The constructor returns at once, so that several engines can start side by side."""

    def __init__(
        self,
        contender: Contender,
        options: dict[str, Any],
        *,
        timeout: float = 900,
        log: Path | None = None,
        compile_cache: Path | None = None,
    ) -> None:
        self.contender, self._timeout = contender, timeout
        paths = contender.source, ROOT, os.environ.get("PYTHONPATH")
        env = os.environ | _OFFLINE | {"PYTHONPATH": os.pathsep.join(str(p) for p in paths if p)}
        if compile_cache:
            env |= {name: str(compile_cache / name) for name in _COMPILE_CACHES}
        self._log = log.open("w+b") if log else tempfile.TemporaryFile()  # noqa: SIM115
        self._pipe, far_end = multiprocessing.Pipe()
        self._started = time.monotonic()
        with far_end:
            self._process = subprocess.Popen(
                [contender.python, "-m", "benchmarks.compare.runner", str(far_end.fileno())],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                process_group=0,
            )
        self._send((contender.package, options))

    def wait_until_ready(self) -> float:
        """Sets `facts`, and returns the seconds since the process was started."""
        self.facts: dict[str, Any] = self._receive()
        source, found = self.contender.source, self.facts["file"]
        if source and not Path(found).is_relative_to(source):
            raise EngineFailed(f"{self.contender.name} was imported from {found}, not {source}.")
        return time.monotonic() - self._started

    def generate(self, batch: Batch) -> tuple[float, list[list[int]]]:
        return self.call("generate", *batch)

    def count_compilations(self) -> int:
        """The kernels that vLLM has compiled while serving, as it does for sizes that are new."""
        return self.call("count_compilations") if self.contender.package == "vllm" else 0

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises NotImplementedError if the engine has no way to do what is asked."""
        self._send((method, arguments))
        if isinstance(reply := self._receive(), NotImplementedError):
            raise reply
        return reply

    def __exit__(self, *_: object) -> None:
        if self._pipe.closed:
            return
        self._pipe.close()  # the runner exits when it sees this
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any children that it left
        self._process.wait()
        self._log.close()

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # `_receive` reports the cause
            self._pipe.send(message)

    def _receive(self) -> Any:
        deadline = time.monotonic() + self._timeout
        with contextlib.suppress(EOFError, ConnectionError):
            while self._process.poll() is None:  # a child of its own can keep the pipe open
                if self._pipe.poll(1):
                    return self._pipe.recv()
                if time.monotonic() > deadline:
                    raise self._failure(f"gave no answer in {self._timeout:g} s")
        raise self._failure("stopped")

    def _failure(self, what: str) -> EngineFailed:
        self._log.seek(0)
        last_lines = "\n".join(self._log.read().decode(errors="replace").splitlines()[-12:])
        return EngineFailed(f"{self.contender.name} {what}.\nIts log ends:\n{last_lines}")
