"""The one error of fetching, decoding and resizing."""


class MediaError(Exception):
    """Its text completes a sentence that starts with the item's name, which the caller knows."""


def cause(error: BaseException) -> str:
    """A library's words, short enough for a message."""
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__)[:200]
