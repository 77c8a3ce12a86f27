"""Finds an adapter's files, and tells one version of them from another."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.config.checkpoint_files import content_digest, file_stamp
from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError
from paceline.messages import AdapterSpec

CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_CURE = "Give a folder that PEFT's save_pretrained wrote."


def open_adapter(path: str, revision: str | None, download_dir: str | None) -> ModelFiles:
    if path.startswith((".", "/", "~")) and not os.path.isdir(os.path.expanduser(path)):
        raise ModelLoadError(f"{path!r} is not a folder. {_CURE}")
    return ModelFiles(path, revision, download_dir)


def locate(name: str, files: ModelFiles) -> AdapterSpec:
    if (config := files.find(CONFIG_FILE)) is None:
        raise files.missing(CONFIG_FILE, _CURE)
    if (weights := next(filter(None, map(files.probe, _WEIGHT_FILES)), None)) is None:
        raise files.missing(" or ".join(_WEIGHT_FILES), _CURE)
    paths = str(config.absolute()), str(weights.absolute())
    with _explained():
        stamp = _stamp(paths)  # first, so that a write during the digest shows
        return AdapterSpec(name, *paths, _digest(paths), stamp)


def check_unchanged(adapter: AdapterSpec) -> None:
    """Other weights under the same spec would reuse the prefixes that the old ones cached."""
    paths = adapter.config_path, adapter.weights_path
    with _explained():
        is_same = _stamp(paths) == adapter.stamp or _digest(paths) == adapter.version
    if not is_same:
        folder = Path(adapter.config_path).parent
        raise ModelLoadError(f"Its files in {folder} have changed. Load it again.")


def _stamp(paths: tuple[str, str]) -> str:
    return str([file_stamp(path) for path in paths])


def _digest(paths: tuple[str, str]) -> str:
    return " ".join(map(content_digest, paths))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelLoadError(f"Cannot read {error.filename}: {error.strerror}.") from None
