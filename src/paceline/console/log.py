"""The "paceline" logger: visible by default, and the application's to take over."""

import json
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

from paceline.exceptions import ConfigError

_INHERITED = "_PACELINE_LOG_CONFIG"  # a parent's config itself, since its file may change or go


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
    if inherited := os.environ.get(_INHERITED):
        _apply(json.loads(inherited))
    else:
        _add_defaults()


def use_config_file(path: str) -> None:
    """A `dictConfig` in JSON, for this process and for those that it starts from now on."""
    try:
        config = _translated(json.loads(Path(path).read_bytes()))
        for handler in config.get("handlers", {}).values():
            if "filename" in handler:  # several processes write to it, so none may cut it short
                handler["mode"] = "a"
        text = json.dumps(config)
        _apply(config)
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        cause = f"{error}: {error.__cause__}" if error.__cause__ else error
        raise ConfigError(f"The log config {path!r} cannot be used: {cause}") from None
    os.environ[_INHERITED] = text


def _translated(config: Any) -> dict[str, Any]:
    """A file that was written for vLLM names its loggers, and may name its formatter."""
    if not isinstance(config, dict):
        raise TypeError("it is not a JSON object")
    for formatter in config.get("formatters", {}).values():
        for key in ("class", "()"):
            if formatter.get(key, "").startswith("vllm."):
                del formatter[key]
        if "format" in formatter:
            formatter["format"] = formatter["format"].replace("%(fileinfo)", "%(filename)")
    loggers = config.get("loggers", {}).items()
    renamed = {re.sub(r"^vllm(?=\.|$)", "paceline", name): one for name, one in loggers}
    return {"disable_existing_loggers": False, **config, "loggers": renamed}


def _apply(config: dict[str, Any]) -> None:
    from logging.config import dictConfig

    logger = logging.getLogger("paceline")
    logger.setLevel(logging.NOTSET)
    has_root_level = "level" in config.get("root", config["loggers"].get("", {}))
    dictConfig(config)
    _add_defaults(has_root_level)


def _add_defaults(has_root_level: bool = False) -> None:
    logger = logging.getLogger("paceline")
    if not logger.handlers and logger.propagate:
        handler = _DefaultHandler()
        layout = "%(asctime)s %(levelname)s paceline: %(message)s"
        handler.setFormatter(logging.Formatter(layout, "%H:%M:%S"))
        logger.addHandler(handler)
    if logger.level == logging.NOTSET and not has_root_level:
        logger.setLevel(logging.INFO)
        _read_level(logger)


def _read_level(logger: logging.Logger) -> None:
    for variable in ("VLLM_LOGGING_LEVEL", "PACELINE_LOGGING_LEVEL"):  # the last one wins
        level = os.environ.get(variable, "").upper()
        if level in logging.getLevelNamesMapping():
            logger.setLevel(level)
        elif level:
            logger.warning("%s=%r is ignored: use DEBUG, INFO, WARNING or ERROR.", variable, level)
