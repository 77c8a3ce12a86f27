"""A `paceline serve` process on a free loopback port, for the scripts in this folder."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACELINE = (sys.executable, "-m", "paceline")


@contextmanager
def serving(model: str, *flags: str) -> Iterator[str]:
    """Yields the server's URL."""
    quiet = ("--disable-uvicorn-access-log", "--disable-log-stats")  # nothing drains the pipe
    command = [*PACELINE, "serve", model, "--port=0", *quiet, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if ready := re.search(r"Serving .* at (\S+)", line):
                    yield ready[1]
                    return
            sys.exit("The server did not start.")
        finally:
            server.terminate()
            server.communicate()
