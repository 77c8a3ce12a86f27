"""Where a model's tensors come from: safetensors files, or a random generator."""

import logging
import math
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError

logger = logging.getLogger(__name__)

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}


class Checkpoint(Protocol):
    dtype: str  # of most of the weights

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor: ...

    def ignore(self, name: str) -> None:
        """Note that a tensor, if it is there, is left unread on purpose."""

    def finish(self) -> None:
        """Note that the model has read all that it wants."""


class SafetensorsCheckpoint:
    def __init__(self, files: ModelFiles) -> None:
        self._model = files.model
        self._paths: dict[str, Path] = {}
        elements: Counter[str] = Counter()
        for path in _weight_files(files):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    self._paths[name] = path
                    header = file.get_slice(name)
                    elements[header.get_dtype()] += math.prod(header.get_shape())
        self.dtype = _FLOAT_TYPES.get(
            max(elements, key=elements.__getitem__, default=""), "float32"
        )
        self._unread = {name for name in self._paths if not name.endswith(".inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        if name not in self._paths:
            raise ModelLoadError(
                f"The tensor {name} is missing from {self._model}. "
                "Download the model again, or check that its config.json belongs to its weights."
            )
        path = self._paths[name]
        # Opened anew each time: mapped pages count as our memory until the file is closed.
        with _open(path) as file:
            header = file.get_slice(name)
            found = tuple(header.get_shape())
            if found != shape or header.get_dtype() not in _FLOAT_TYPES:
                raise ModelLoadError(
                    f"The tensor {name} in {path} is {header.get_dtype()} {list(found)}, but "
                    f"config.json calls for floats of shape {list(shape)}. "
                    "Check that the config belongs to these weights."
                )
            tensor: torch.Tensor = file.get_tensor(name)
        self.ignore(name)
        return tensor.to(device)

    def ignore(self, name: str) -> None:
        self._unread.discard(name)

    def finish(self) -> None:
        if self._unread:
            logger.warning(
                "%s has %d tensors that its config.json does not call for, such as %s.",
                self._model,
                len(self._unread),
                min(self._unread),
            )


class DummyCheckpoint:
    """Random values at the scale of trained ones: zeros would run faster and hide faults."""

    def __init__(self, dtype: str, seed: int) -> None:
        self.dtype = dtype if dtype in _FLOAT_TYPES.values() else "float32"
        self._seed = seed % 2**63
        self._generator: torch.Generator | None = None

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, name: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        if self._generator is None:
            self._generator = torch.Generator(device).manual_seed(self._seed)
        low, high = (0.9, 1.1) if name.endswith("norm.weight") else (-0.035, 0.035)
        values = torch.empty(shape, dtype=getattr(torch, self.dtype), device=device)
        return values.uniform_(low, high, generator=self._generator)

    def ignore(self, name: str) -> None:
        """Nothing is stored, so nothing is left over."""

    def finish(self) -> None:
        """Nothing is stored, so nothing is left over."""


def _weight_files(files: ModelFiles) -> list[Path]:
    """The files that transformers would load. Stray weight files beside them are left alone."""
    if single := files.find(_SINGLE_FILE):
        return [single]
    if files.find(_INDEX_FILE) is None:
        raise ModelLoadError(
            f"{files.model} has neither {_SINGLE_FILE} nor {_INDEX_FILE}. Only safetensors weights "
            "are supported: convert the model, or pass load_format 'dummy' for random ones."
        )
    shards = files.read_json(_INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_inside_folder, shards.values())):
        raise ModelLoadError(
            f"{files.model}'s {_INDEX_FILE} needs a weight_map from tensor names to files "
            "in the model's folder. Download the model again."
        )
    return [files.require(name) for name in sorted(set(shards.values()))]


def _is_inside_folder(name: object) -> bool:
    return isinstance(name, str) and not {"/", ".."} & set(PurePosixPath(name).parts)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except OSError as error:
        raise ModelLoadError(f"Cannot read {path}: {error}. Check its permissions.") from None
    except SafetensorError as error:
        with path.open("rb") as file:
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
        if is_pointer:
            raise ModelLoadError(
                f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull' in its folder."
            ) from None
        raise ModelLoadError(
            f"{path} is truncated or damaged ({error}). Download it again."
        ) from None
