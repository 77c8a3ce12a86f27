"""Usage: python -m tests.fuzz HARNESS [CORPUS_FOLDER | CRASH_FILE] [libFuzzer's options]

It needs `pip install atheris`. For example: python -m tests.fuzz schemas -max_total_time=120
"""

import random
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.fuzz import HARNESSES
from tests.fuzz.choices import INPUT_BYTES, Choices

_SECONDS_AN_INPUT = 10  # what the engine gives a grammar, and far more than a reply may take


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in HARNESSES:
        sys.exit(f"{__doc__}\nHarnesses: {', '.join(HARNESSES)}")
    import atheris

    with atheris.instrument_imports(include=["paceline"]):
        harness = import_module(f"tests.fuzz.{sys.argv[1]}")
    with tempfile.TemporaryDirectory(prefix="paceline-fuzz-") as seeds:
        for seed in range(64):
            Path(seeds, str(seed)).write_bytes(random.Random(seed).randbytes(INPUT_BYTES))
        is_replay = any(Path(argument).is_file() for argument in sys.argv[2:])
        options = [f"-timeout={_SECONDS_AN_INPUT}", f"-max_len={2 * INPUT_BYTES}"]
        options += ["-entropic_scale_per_exec_time=1", *sys.argv[2:]]  # or long inputs take over
        atheris.Setup(
            [sys.argv[0], *options, *([] if is_replay else [seeds])],
            lambda data: harness.check(Choices(data)),
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
