"""The metadata of one GGUF file, and where its tensors lie."""

import math
import os
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paceline.config.gguf.library import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    ReaderField,
    dequantize,
)
from paceline.config.gguf.names import MAGIC
from paceline.exceptions import ModelLoadError

FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.int16}  # NumPy has no bfloat16
QUANTIZED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
QUANTIZED_TYPES += ("IQ4_NL", "IQ4_XS", "MXFP4")  # type: ignore[assignment]

_LENGTH = struct.Struct("<Q")
_FAULTS = ValueError, LookupError, OverflowError, struct.error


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

    def map(self) -> np.ndarray:
        """Its own mapping, whose pages count as our memory only while it lives."""
        kind: Any = FLOAT_TYPES.get(self.type, np.uint8)
        try:
            with self.path.open("rb") as file:
                return np.asarray(np.memmap(file, kind, "c", self.offset, self.stored_shape))
        except (OSError, ValueError) as error:
            raise ModelLoadError(f"Cannot read {self.name} from {self.path} ({error}).") from None

    def floats(self, *index: slice) -> np.ndarray:
        """float32. `index` is for the axes before the last."""
        stored = self.map()[index].view(np.uint8)
        return np.array(dequantize(stored, GGMLQuantizationType[self.type]))


class Header:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                if file.read(len(MAGIC)) != MAGIC:
                    raise ModelLoadError(f"{path} is not a GGUF file. Download it again.")
            reader = _Reader(path)
        except ModelLoadError:
            raise
        except OSError as error:
            raise ModelLoadError(f"Cannot read {path}: {error.strerror}.") from None
        except EOFError:
            raise ModelLoadError(f"{path} is cut short or damaged. Download it again.") from None
        except _FAULTS as error:
            raise self.malformed(error) from None
        self._fields = reader.fields
        self.tensors = [
            StoredTensor(
                one.name,
                one.tensor_type.name,
                tuple(one.shape.tolist()[::-1]),
                path,
                one.data_offset,
            )
            for one in reader.tensors
        ]

    def get(self, key: str, default: Any = None) -> Any:
        if (field := self._fields.get(key)) is None:
            return default
        if field.types[0] == GGUFValueType.STRING:
            return field.parts[-1].tobytes().decode(errors="replace")
        if field.types[0] == GGUFValueType.FLOAT32:
            return float(str(field.parts[-1][0]))  # 1e-05, and not 9.999999747378752e-06
        if field.types[0] != GGUFValueType.ARRAY:
            return field.contents()
        if field.types[1] == GGUFValueType.STRING:
            return _strings(field.parts[-1].tobytes())
        return field.parts[-1].tolist()

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise self.malformed(f"it has no {key}")
        return value

    def malformed(self, cause: object) -> ModelLoadError:
        return ModelLoadError(f"{self.path} is malformed ({str(cause)[:120]}). Download it again.")


def read_header(path: Path) -> Header:
    """A process reads a file's header once, however many of its parts ask for the model."""
    status = os.stat(path)
    return _read_header(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(16)
def _read_header(path: Path, stamp: tuple[int, ...]) -> Header:
    return Header(path)


class _Reader(GGUFReader):
    """The library makes arrays of each token, which for a large vocabulary takes many seconds.

    Here a list is one part, and is decoded when it is asked for.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(path)

    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> np.ndarray:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.STRING:
            items = self._get(start, np.uint8, self._end_of_strings(start, count) - start)
        elif kind == GGUFValueType.ARRAY:
            raise ValueError("it has a list of lists")
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
        return 12 + items.nbytes, [items], [0], [GGUFValueType.ARRAY, kind]

    def _end_of_strings(self, at: int, count: int) -> int:
        self._get(at, np.uint64, count)  # each has a length at least
        data, unpack = self.data.data, _LENGTH.unpack_from
        try:
            for _ in range(count):
                at += 8 + unpack(data, at)[0]
        except (struct.error, OverflowError):
            raise EOFError from None
        return at

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        names = {kind.value: kind.name for kind in GGMLQuantizationType}
        supported, others = (*FLOAT_TYPES, *QUANTIZED_TYPES), set()
        for field in fields:
            *_, sizes, number, offset = field.parts
            if not 0 < len(sizes) <= 4 or not sizes.all():
                raise ValueError(f"{field.name} has an impossible shape")
            if max(math.prod(sizes.tolist()) // 8, int(offset[0])) > len(self.data):
                raise EOFError
            if (name := names.get(int(number[0]), f"number {number[0]}")) not in supported:
                others.add(name)
        if others:
            raise ModelLoadError(
                f"{self._path} has tensors of type {', '.join(sorted(others)[:8])}, which is not "
                f"supported. Choose a file with only these: {', '.join(supported)}."
            )
        super()._build_tensors(int(start_offs), fields)


def _strings(data: bytes) -> list[str]:
    found, at, unpack = [], 0, _LENGTH.unpack_from
    while at < len(data):
        start = at + 8
        at = start + unpack(data, at)[0]
        found.append(data[start:at].decode(errors="replace"))
    return found
