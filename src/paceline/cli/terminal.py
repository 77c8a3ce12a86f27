"""Printing a model's text."""

import re
import sys

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str) -> None:
    """Print at once. A terminal gets no control characters, which it would take as commands."""
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTERS.sub("", text)
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
