"""Text files as people save them."""

import io
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from typing import TextIO

from paceline.exceptions import ConfigError


def open_text(path: str) -> TextIO:
    """Takes UTF-8 or UTF-16, a byte-order mark and any line ending. Bad bytes stay visible."""
    try:
        file = open(path, "rb")  # noqa: SIM115 (the wrapper closes it)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if file.peek(2).startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return io.TextIOWrapper(file, "utf-16", "backslashreplace")
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
