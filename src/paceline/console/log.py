"""The "paceline" logger: visible by default, and the application's to take over."""

import logging
import os
import sys


class _DefaultHandler(logging.Handler):
    """Writes to stderr until the application gives the root logger a handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers and logging.getLogger("paceline").propagate:
            return
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def configure_logging() -> None:
    logger = logging.getLogger("paceline")
    if not logger.handlers:
        handler = _DefaultHandler()
        layout = "%(asctime)s %(levelname)s paceline: %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%H:%M:%S"))
        logger.addHandler(handler)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
        _read_level(logger)


def _read_level(logger: logging.Logger) -> None:
    for variable in ("VLLM_LOGGING_LEVEL", "PACELINE_LOGGING_LEVEL"):  # the last one wins
        level = os.environ.get(variable, "").upper()
        if level in logging.getLevelNamesMapping():
            logger.setLevel(level)
        elif level:
            logger.warning("%s=%r is ignored: use DEBUG, INFO, WARNING or ERROR.", variable, level)
