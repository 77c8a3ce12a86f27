"""Lists the tensors in the files that transformers would load. Stray files are left alone."""

import json
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from paceline.config.checkpoint_files import WEIGHT_FILES, find_weight_files
from paceline.config.files import ModelFiles, refuse_lfs_pointer
from paceline.exceptions import ModelLoadError
from paceline.platforms.staging import FileReader

if TYPE_CHECKING:
    from paceline.config.gguf.model import GgufModel
    from paceline.config.gguf.views import View

_TYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.bool: "BOOL",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}
_TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}
_FILE_FAULTS = SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError


class TensorEntry(NamedTuple):
    path: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    read: Callable[..., torch.Tensor]  # given a slice of each leading axis, it reads only those
    offset: int | None = None  # of its first byte, if `read` maps it from the file as it lies there

    def read_onto(
        self, device: torch.device, window: tuple[slice, ...], reader: FileReader | None
    ) -> torch.Tensor:
        """`reader` takes the parts that lie in one run. For those, no mapped page is touched."""
        part = self.read(*window)
        if reader is None or reader.device != device or self.offset is None:
            return part.to(device)
        if not part.is_contiguous() or part.nbytes < reader.least_bytes:
            return part.to(device)
        offset = self.offset + int(part.storage_offset()) * part.itemsize
        with _explained(self.path, (OSError, EOFError)):  # the device's errors are not the file's
            return reader.read(self.path, offset, part.shape, part.dtype)


def type_name(dtype: torch.dtype) -> str:
    """As safetensors names it."""
    return _TYPE_NAMES.get(dtype, str(dtype))


def list_tensors(files: ModelFiles, load_format: str = "auto") -> dict[str, TensorEntry]:
    if files.gguf is not None:
        return _list_gguf(files.gguf)
    if paths := find_weight_files(files, load_format):
        return {key: entry for path in paths for key, entry in list_file(path).items()}
    wanted = [name for kind, name in WEIGHT_FILES.items() if load_format in ("auto", kind)]
    raise files.missing(
        f"weights: no {' or '.join(wanted)}, whole or in shards",
        "Download the model again, or pass load_format 'dummy' for random weights.",
    )


def list_file(path: Path) -> dict[str, TensorEntry]:
    with _explained(path):
        return _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path)


def _list_safetensors(path: Path) -> dict[str, TensorEntry]:
    # The library checks the header, but does not say where a tensor lies. To read through it
    # would keep every page mapped, or else parse the whole header again for each tensor.
    with safe_open(path, framework="pt") as checked, path.open("rb") as file:
        names = checked.keys()
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()

    def entry(name: str) -> TensorEntry:
        if not isinstance(header[name], dict):  # the library lets a list of the fields through
            raise ValueError(f"its header does not name the fields of {name}")
        dtype, shape = header[name]["dtype"], tuple(header[name]["shape"])
        span = slice(*(data_start + offset for offset in header[name]["data_offsets"]))
        read = partial(_map_tensor, path, span, dtype, shape)
        return TensorEntry(path, dtype, shape, read, span.start)

    return {name: entry(name) for name in names}


def _map_tensor(
    path: Path, span: slice, dtype: str, shape: tuple[int, ...], *window: slice
) -> torch.Tensor:
    """Each tensor has its own mapping, whose pages count as our memory only while it lives."""
    if dtype not in _TYPES:
        raise ModelLoadError(f"{path} has a tensor of type {dtype}, which paceline does not read.")
    with _explained(path):
        storage = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=span.stop)
    return torch.empty(0, dtype=_TYPES[dtype], device="cpu").set_(storage[span]).view(shape)[window]


def _list_gguf(model: "GgufModel") -> dict[str, TensorEntry]:
    """A quantized tensor has `_packed` after its name, and holds the bytes of each row."""
    return {
        name if view.type in _TYPES else f"{name}_packed": TensorEntry(
            view.sources[0].path, view.type, view.shape, partial(_read_view, view)
        )
        for name, view in model.views.items()
    }


def _read_view(view: "View", *window: slice) -> torch.Tensor:
    tensor = torch.from_numpy(view.read(*window))
    return tensor.view(_TYPES.get(view.type, tensor.dtype))


def _list_pickle(path: Path) -> dict[str, TensorEntry]:
    content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(content, dict):
        raise pickle.UnpicklingError
    return {
        name: TensorEntry(path, type_name(one.dtype), tuple(one.shape), partial(_part, one))
        for name, one in content.items()
        if isinstance(name, str) and isinstance(one, torch.Tensor)
    }


def _part(tensor: torch.Tensor, *window: slice) -> torch.Tensor:
    return tensor.detach()[window]


@contextmanager
def _explained(path: Path, faults: tuple[type[Exception], ...] = _FILE_FAULTS) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise ModelLoadError(f"Cannot read {path}: {error}. Check its permissions.") from None
    except pickle.UnpicklingError as error:
        refuse_lfs_pointer(path)
        if "not in the zipfile format" in str(error):
            raise ModelLoadError(
                f"{path} is damaged, or has the format from before PyTorch 1.6, which PyTorch "
                f"{torch.__version__} cannot load safely. Download it again, or convert the model "
                "to safetensors."
            ) from None
        raise ModelLoadError(
            f"{path} is damaged, or holds more than tensors: a pickle that could run code is "
            "never loaded. Download it again, or convert the model to safetensors."
        ) from None
    except faults as error:
        refuse_lfs_pointer(path)
        reason = str(error).split(". ")[0]
        raise ModelLoadError(
            f"{path} is truncated, damaged or unreadable ({reason}). Download it again."
        ) from None
