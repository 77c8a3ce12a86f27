"""Finds an adapter's files, and tells one version of them from another."""

import os
from pathlib import Path

from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError
from paceline.messages import AdapterSpec

CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_CURE = "Give a folder that PEFT's save_pretrained wrote."


def locate(name: str, path: str, download_dir: str | None) -> AdapterSpec:
    if path.startswith((".", "/", "~")) and not os.path.isdir(os.path.expanduser(path)):
        raise ModelLoadError(f"{path!r} is not a folder. {_CURE}")
    files = ModelFiles(path, None, download_dir)
    if (config := files.find(CONFIG_FILE)) is None:
        raise files.missing(CONFIG_FILE, _CURE)
    if (weights := next(filter(None, map(files.find, _WEIGHT_FILES)), None)) is None:
        raise files.missing(" or ".join(_WEIGHT_FILES), _CURE)
    paths = str(config.absolute()), str(weights.absolute())
    return AdapterSpec(name, *paths, _version(*paths))


def check_unchanged(adapter: AdapterSpec) -> None:
    """Other weights under the same spec would meet prefixes that the old ones cached."""
    if _version(adapter.config_path, adapter.weights_path) != adapter.version:
        folder = Path(adapter.config_path).parent
        raise ModelLoadError(f"Its files in {folder} have changed. Load it again.")


def _version(*paths: str) -> str:
    try:
        stats = [os.stat(path) for path in paths]
    except OSError as error:
        raise ModelLoadError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return str([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])
