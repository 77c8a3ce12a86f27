"""Printing a model's text."""

import os
import re
import sys
from typing import TextIO

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DIM = "\x1b[2m{}\x1b[22m"


def show(text: str) -> None:
    _write(text, sys.stdout, "{}")


def show_aside(text: str) -> None:
    """For reasoning: it stays out of a pipe that takes the answer, and is dim at a terminal."""
    _write(text, sys.stderr, "{}" if os.getenv("NO_COLOR") else _DIM)


def _write(text: str, stream: TextIO, style: str) -> None:
    """Print at once. A terminal gets no control characters, which it would take as commands."""
    if text and stream.isatty():
        text = style.format(_CONTROL_CHARACTERS.sub("", text))
    encoding = stream.encoding
    print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)
