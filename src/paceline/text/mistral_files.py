"""Deciding whether a model's tokenizer is read by mistral-common, and from which file."""

import logging
from importlib.util import find_spec
from pathlib import Path

from paceline.config.files import ModelFiles
from paceline.exceptions import ConfigError, install_command

logger = logging.getLogger(__name__)

TEKKEN_FILE = "tekken.json"

_INSTALL = install_command("mistral")
# The newest first. A SentencePiece file's name is all that gives its version.
_FILES = (TEKKEN_FILE, *(f"tokenizer.model.{v}" for v in ("v7m1", "v7", "v3", "v2", "v1")))


def choose(files: ModelFiles, mode: str) -> Path | None:
    """The file for mistral-common, or None to read tokenizer.json."""
    if mode not in ("auto", "mistral"):
        return None
    has_other = mode == "auto" and files.probe("tokenizer.json") is not None
    if has_other and not _is_in_mistral_layout(files):
        return None
    path = next(filter(None, map(files.probe, _FILES)), None)
    if path is None:
        if mode == "mistral":
            raise files.missing(
                f"{TEKKEN_FILE} or tokenizer.model.v*", "Leave tokenizer_mode at auto."
            )
        return None
    needed = (
        ("mistral_common",) if path.name == TEKKEN_FILE else ("mistral_common", "sentencepiece")
    )
    if all(map(find_spec, needed)):
        return path
    if not has_other:
        raise ConfigError(f"Reading {path.name} needs mistral-common. Run {_INSTALL}.")
    logger.warning("Reading tokenizer.json. For Mistral's own %s, run %s.", path.name, _INSTALL)
    return None


def _is_in_mistral_layout(files: ModelFiles) -> bool:
    if files.folder is not None:
        return any(files.folder.glob("consolidated*.safetensors"))
    # Finding a hub file downloads it, so look for the small one that goes with those weights.
    return files.probe("params.json") is not None
