"""The metadata of one GGUF file, and where its tensors lie.

The gguf library's reader makes arrays of every token, which takes many seconds for a large
vocabulary. So the header is parsed here, and a list is decoded only when it is asked for.
"""

import math
import mmap
import os
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.config.gguf.library import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFValueType,
    dequantize,
)
from paceline.config.gguf.names import MAGIC
from paceline.exceptions import ModelLoadError

FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.int16}  # NumPy has no bfloat16
QUANTIZED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
QUANTIZED_TYPES += ("IQ4_NL", "IQ4_XS", "MXFP4")  # type: ignore[assignment]

_LENGTH = struct.Struct("<Q")
_VERSIONS = 2, 3
_LONGEST_NAME = 2**16 - 1  # in bytes, by the format's specification
_LARGEST_HEADER = 2**28  # real ones have up to about 16 MB; a damaged length could ask for any size
_USUAL_ALIGNMENT = 32  # of the tensors' data
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
# By the name of a value's type. All are little-endian.
_NUMBERS = {"UINT8": "<u1", "UINT16": "<u2", "UINT32": "<u4", "UINT64": "<u8"}
_NUMBERS |= {"INT8": "<i1", "INT16": "<i2", "INT32": "<i4", "INT64": "<i8"}
_NUMBERS |= {"FLOAT32": "<f4", "FLOAT64": "<f8", "BOOL": "?"}


class StoredTensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]  # in weights, with a row's last
    path: Path
    offset: int

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """A quantized row is counted in bytes."""
        if self.type in FLOAT_TYPES:
            return self.shape
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return *self.shape[:-1], self.shape[-1] // weights * size

    @property
    def num_bytes(self) -> int:
        return math.prod(self.stored_shape) * int(np.dtype(self._element).itemsize)

    @property
    def _element(self) -> Any:
        return FLOAT_TYPES.get(self.type, np.uint8)

    def map(self) -> np.ndarray:
        """Its own mapping, whose pages count as our memory only while it lives."""
        try:
            with self.path.open("rb") as file:
                mapped = np.memmap(file, self._element, "c", self.offset, self.stored_shape)
                return np.asarray(mapped)
        except (OSError, ValueError) as error:
            raise ModelLoadError(f"Cannot read {self.name} from {self.path} ({error}).") from None

    def floats(self, *index: slice) -> np.ndarray:
        """float32. `index` is for the axes before the last."""
        stored = self.map()[index].view(np.uint8)
        return np.array(dequantize(stored, GGMLQuantizationType[self.type]))


class _Value(NamedTuple):
    """One value of the metadata, yet to be decoded."""

    type: str  # of the value, or of a list's items
    is_list: bool
    data: bytes  # a copy, since the file may be replaced while this is kept

    def decode(self) -> Any:
        if self.type == "STRING":
            items = _strings(self.data)
        else:
            numbers = np.frombuffer(self.data, _NUMBERS[self.type])
            if self.type == "FLOAT32" and not self.is_list:
                return float(str(numbers[0]))  # 1e-05, and not 9.999999747378752e-06
            items = numbers.tolist()
        return items if self.is_list else items[0]


class Header:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: list[StoredTensor] = []
        self._values: dict[str, _Value] = {}
        try:
            with path.open("rb") as file:
                if file.read(len(MAGIC)) != MAGIC:
                    raise ModelLoadError(f"{path} is not a GGUF file. Download it again.")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    self._parse(_Cursor(data, len(MAGIC)))
        except ModelLoadError:
            raise
        except OSError as error:
            raise ModelLoadError(f"Cannot read {path}: {error.strerror}.") from None
        except EOFError:
            raise ModelLoadError(f"{path} is cut short or damaged. Download it again.") from None
        except ValueError as error:
            raise self.malformed(error) from None

    def get(self, key: str, default: Any = None) -> Any:
        return self._values[key].decode() if key in self._values else default

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise self.malformed(f"it has no {key}")
        return value

    def malformed(self, cause: object) -> ModelLoadError:
        return ModelLoadError(f"{self.path} is malformed ({str(cause)[:120]}). Download it again.")

    def _parse(self, cursor: "_Cursor") -> None:
        if (version := cursor.integer(4)) not in _VERSIONS:
            raise ValueError(f"it has version {version}" if version % 2**16 else "it is big-endian")
        num_tensors, num_values = cursor.integer(8), cursor.integer(8)
        for _ in range(num_values):
            if (key := cursor.name()) in self._values:
                raise ValueError(f"it has {key!r} twice")
            self._values[key] = cursor.value()
        listed: dict[str, StoredTensor] = {}
        for _ in range(num_tensors):
            if (tensor := self._next_tensor(cursor)).name in listed:
                raise ValueError(f"it has {tensor.name!r} twice")
            listed[tensor.name] = tensor
        self._require_supported({tensor.type for tensor in listed.values()})
        alignment = self.get("general.alignment", _USUAL_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")
        start = cursor.position + -cursor.position % alignment
        for tensor in listed.values():
            if tensor.shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type]][0]:
                raise ValueError(f"the rows of {tensor.name!r} are not whole groups")
            if start + tensor.offset + tensor.num_bytes > cursor.size:
                raise EOFError
            self.tensors.append(tensor._replace(offset=start + tensor.offset))

    def _next_tensor(self, cursor: "_Cursor") -> StoredTensor:
        """Its offset counts from the start of the tensors' data."""
        name, num_axes = cursor.name(), cursor.integer(4)
        sizes = [cursor.integer(8) for _ in range(num_axes)] if num_axes <= 4 else []
        if not sizes or not all(sizes):
            raise ValueError(f"{name!r} has an impossible shape")
        number, offset = cursor.integer(4), cursor.integer(8)
        kind = _TYPE_NAMES.get(number, f"number {number}")
        return StoredTensor(name, kind, tuple(reversed(sizes)), self.path, offset)

    def _require_supported(self, types: set[str]) -> None:
        supported = (*FLOAT_TYPES, *QUANTIZED_TYPES)
        if others := sorted(types.difference(supported)):
            raise ModelLoadError(
                f"{self.path} has tensors of type {', '.join(others[:8])}, which is not "
                f"supported. Choose a file with only these: {', '.join(supported)}."
            )


def read_header(path: Path) -> Header:
    """A process reads a file's header once, however many of its parts ask for the model."""
    status = os.stat(path)
    return _read_header(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(16)
def _read_header(path: Path, stamp: tuple[int, ...]) -> Header:
    return Header(path)


class _Cursor:
    """Reads a header's fields in order. It raises EOFError for one that passes the file's end."""

    def __init__(self, data: mmap.mmap, position: int) -> None:
        self._data, self.position, self.size = data, position, len(data)

    def integer(self, num_bytes: int) -> int:
        return int.from_bytes(self._take(num_bytes), "little")

    def name(self) -> str:
        if (length := self.integer(8)) > _LONGEST_NAME:
            raise EOFError
        return self._take(length).decode()

    def value(self) -> _Value:
        kind, count = GGUFValueType(self.integer(4)).name, 1
        if is_list := kind == "ARRAY":
            kind, count = GGUFValueType(self.integer(4)).name, self.integer(8)
        if kind == "ARRAY":
            raise ValueError("it has a list of lists")
        if kind == "STRING":
            return _Value(kind, is_list, self._take(self._size_of_strings(count)))
        return _Value(kind, is_list, self._take(count * np.dtype(_NUMBERS[kind]).itemsize))

    def _take(self, num_bytes: int) -> bytes:
        start, self.position = self.position, self.position + num_bytes
        if self.position > min(self.size, _LARGEST_HEADER):
            raise EOFError
        return self._data[start : self.position]

    def _size_of_strings(self, count: int) -> int:
        """Each is its length, and then so many bytes."""
        data, end, unpack = self._data, self.position, _LENGTH.unpack_from
        if count * _LENGTH.size > _LARGEST_HEADER:
            raise EOFError
        try:
            for _ in range(count):
                end += 8 + unpack(data, end)[0]
        except (struct.error, OverflowError):
            raise EOFError from None
        return end - self.position


def _strings(data: bytes) -> list[str]:
    found, at, unpack = [], 0, _LENGTH.unpack_from
    while at < len(data):
        start = at + 8
        at = start + unpack(data, at)[0]
        found.append(data[start:at].decode(errors="replace"))
    return found
