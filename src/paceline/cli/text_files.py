"""Text files as people save them."""

import io
import os
import stat
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from typing import TextIO

from paceline.exceptions import ConfigError


def open_text(path: str) -> TextIO:
    """Takes UTF-8 or UTF-16, a byte-order mark and any line ending. Bad bytes become surrogates."""
    try:
        file = open(path, "rb")  # noqa: SIM115 (the wrapper closes it)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if file.peek(2).startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return io.TextIOWrapper(file, "utf-16", "replace")
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")


def open_output(path: str) -> io.BufferedWriter:
    """Opens before the work is done, but keeps the old content until `empty` is called."""
    try:
        return open(path, "ab")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def empty(output: io.BufferedWriter) -> None:
    if stat.S_ISREG(os.fstat(output.fileno()).st_mode):  # not /dev/stdout or a pipe
        output.truncate(0)
