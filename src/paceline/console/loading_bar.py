"""A line at the terminal that shows how a slow part of start-up is going."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger(__name__)

_REFRESH_S = 0.1
_MAX_COLUMNS = 60
# The cursor rests at the line's start, so that a log line or an error is written over the bar.
_REDRAW = "{}\x1b[K\r"


@contextmanager
def loading_bar(
    label: str, share_done: Callable[[], float] | None = None, *, shown: bool = True
) -> Iterator[None]:
    """Without `share_done`, it shows only the time taken. It is erased at the end."""
    if not (shown and logger.isEnabledFor(logging.INFO) and _is_at_terminal()):
        yield
        return
    done = threading.Event()
    drawing = threading.Thread(target=_draw_until, args=(done, label, share_done), daemon=True)
    drawing.start()
    try:
        yield
    finally:
        done.set()
        drawing.join()


def end_line() -> None:
    """After Ctrl-C, so that the shell's prompt does not land in a bar or in a model's text."""
    if _is_at_terminal():
        print("\x1b[K", file=sys.stderr, flush=True)


def _is_at_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.getenv("TERM") != "dumb"


def _draw_until(done: threading.Event, label: str, share_done: Callable[[], float] | None) -> None:
    from tqdm import tqdm

    start = time.monotonic()
    layout = "{desc} [{elapsed}]"
    if share_done:
        layout = "{desc} {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
    with suppress(OSError):  # the terminal may go away
        while True:
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or _MAX_COLUMNS
            line = tqdm.format_meter(
                share_done() if share_done else 0,
                1,
                time.monotonic() - start,
                ncols=min(columns - 1, _MAX_COLUMNS),
                prefix=label,
                ascii="utf" not in sys.stderr.encoding.lower(),
                bar_format=layout,
            )
            print(_REDRAW.format(line), end="", file=sys.stderr, flush=True)
            if done.wait(_REFRESH_S):
                break
        print(_REDRAW.format(""), end="", file=sys.stderr, flush=True)
