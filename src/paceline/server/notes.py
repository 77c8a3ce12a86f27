"""Tells the operator, once for each, what requests have asked for to no effect."""

import logging

logger = logging.getLogger(__name__)

MAX_NOTES = 256
_MAX_NAME_CHARS = 64

_logged: set[str] = set()


def note_once(message: str, name: str | None = None) -> None:
    """`message` is our own words. `name` may be a client's, and takes the place of its `{}`."""
    if name is not None:
        message = message.format(ascii(name[:_MAX_NAME_CHARS]))
    if message in _logged or len(_logged) >= MAX_NOTES:
        return
    _logged.add(message)
    is_last = len(_logged) == MAX_NOTES
    logger.info("%s %s", message, "No more such notes are logged." if is_last else "(Logged once.)")


def note_unused(field: str) -> None:
    note_once(f"A request's `{field}` has no effect here.")
