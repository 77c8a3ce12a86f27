"""Text files as people save them."""

import io
import json
from typing import TextIO

from paceline.exceptions import ConfigError


def open_text(path: str) -> TextIO:
    """Takes UTF-8 or UTF-16, a byte-order mark and any line ending. Bad bytes stay visible."""
    try:
        file = open(path, "rb")  # noqa: SIM115 (the wrapper closes it)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = json.detect_encoding(file.peek(4))
    errors = "surrogateescape" if "utf-8" in encoding else "backslashreplace"
    return io.TextIOWrapper(file, encoding, errors)
