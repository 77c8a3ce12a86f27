"""A `paceline serve` process on a free loopback port, for the scripts in this folder."""

import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACELINE = (sys.executable, "-m", "paceline")


@contextmanager
def serving(
    model: str, *flags: str, log: list[str] | None = None, setup: Callable[[], None] | None = None
) -> Iterator[str]:
    """Yields the server's URL. `log` gets its later lines, and `setup` runs in its process."""
    quiet = ("--disable-uvicorn-access-log", "--disable-log-stats")
    command = [*PACELINE, "serve", model, "--port=0", *quiet, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=setup) as server:
        reader = threading.Thread(target=([] if log is None else log).extend, args=[server.stderr])
        try:
            for line in server.stderr:
                sys.stderr.write(line)
                if ready := re.search(r"Serving .* at (\S+)", line):
                    reader.start()
                    yield ready[1]
                    return
            sys.exit("The server did not start.")
        finally:
            server.terminate()
            if reader.is_alive():
                reader.join()
