"""Where a model's tensors come from: its weight files, or a random generator."""

import logging
import math
import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import torch

from paceline.config import EngineArgs, ModelConfig
from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError
from paceline.models.loading.weight_files import TensorEntry, list_tensors
from paceline.platforms.staging import FileReader

if TYPE_CHECKING:
    from paceline.models.loading.manifest import Manifest

logger = logging.getLogger(__name__)

_FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}
FLOATS = tuple(_FLOAT_TYPES)
HEAD = "lm_head"  # the output head's name, which is outside a model's root
_NEVER_NEEDED = (".inv_freq", ".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".output_scale")

Window: TypeAlias = tuple[slice, ...]  # a part of a tensor: a slice of each leading axis


@dataclass(frozen=True)
class Naming:
    """How a family's checkpoints may differ from the names and shapes that its layers declare."""

    # Regexes and their replacements, which turn other names for a tensor into the declared one.
    renames: Mapping[str, str] = field(default_factory=dict)
    foreign: tuple[str, ...] = ()  # parts of names that mark tensors with no use here
    transposed: bool = False  # whether projections are stored as [inputs, outputs]

    def declared(self, stored: str) -> str:
        for pattern, replacement in self.renames.items():
            stored = re.sub(pattern, replacement, stored)
        return stored

    def declared_module(self, stored: str) -> str:
        """`renames` are written for the names of tensors, so a module's goes by its weight's."""
        return self.declared(f"{stored}.weight").removesuffix(".weight")

    def is_unused(self, declared: str) -> bool:
        return declared.endswith(_NEVER_NEEDED) or any(part in declared for part in self.foreign)


class Checkpoint(ABC):
    """The methods that keep track of unread tensors do nothing where none are stored."""

    dtype: str  # of most of the weights that are not quantized
    is_random = False
    file_reader: FileReader | None = None  # the device's quicker way to read a file, if it has one
    reads_late = False  # whether projections are left blank until `reading_late`

    @cached_property
    def manifests(self) -> "list[Manifest]":
        """One for each network that has loaded from it, in that order."""
        return []

    @contextmanager
    def reading_late(self, initializer: Callable[[], None] | None) -> Iterator[None]:
        """Another thread reads the blank weights, which are whole once this ends.

        Each is a job of its own, so that a failure or an interrupt waits for only one.
        """
        thread = ThreadPoolExecutor(1, "paceline-load", initializer)
        in_our_mode = torch.inference_mode(torch.is_inference_mode_enabled())  # it is per thread
        try:
            reads = [read for manifest in self.manifests for read in manifest.take_blanks(self)]
            jobs = [thread.submit(in_our_mode(read)) for read in reads]
            yield
            for job in jobs:
                job.result()
        finally:
            thread.shutdown(cancel_futures=True)

    def use_names(self, naming: Naming) -> None:  # noqa: B027
        """From now on, know each tensor by its declared name."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """None if there is no such tensor."""

    @abstractmethod
    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device,
        types: Sequence[str] = FLOATS,
        window: Window = (),
    ) -> torch.Tensor:
        """`types` are the ones allowed, by their names in safetensors. `shape` is the whole's."""

    def ignore(self, name: str) -> None:  # noqa: B027
        """Note that a tensor, if it is there, is left unread on purpose."""

    def pass_over(self, *prefixes: str) -> None:  # noqa: B027
        """Note that other ranks read the tensors whose names start in these ways."""

    def share_read(self) -> float:
        """From 0 to 1, for a progress bar. Another thread may ask."""
        return 0.0

    def finish(self) -> None:  # noqa: B027
        """Warn of the tensors that nothing has read, ignored or passed over."""


def open_checkpoint(config: ModelConfig, args: EngineArgs) -> Checkpoint:
    if args.load_format == "dummy":
        return DummyCheckpoint(config.dtype, args.seed or 0)
    checkpoint = StoredCheckpoint(config.files, args.load_format)
    if config.files.gguf is not None:  # its norms and routers are float32, whatever the model was
        checkpoint.dtype = config.dtype
    return checkpoint


class StoredCheckpoint(Checkpoint):
    def __init__(self, files: ModelFiles, load_format: str = "auto") -> None:
        self._model = files.model
        self._stored: dict[str, TensorEntry] = list_tensors(files, load_format)
        elements: Counter[str] = Counter()
        for entry in self._stored.values():
            if entry.dtype in _FLOAT_TYPES:
                elements[_FLOAT_TYPES[entry.dtype]] += math.prod(entry.shape)
        self.dtype = max(elements, key=elements.__getitem__, default="float32")
        self.use_names(Naming())

    def use_names(self, naming: Naming) -> None:
        self._stored_names = {naming.declared(name): name for name in self._stored}
        self._tensors = {new: self._stored[old] for new, old in self._stored_names.items()}
        self._unread = {name for name in self._tensors if not naming.is_unused(name)}
        self._size = self._size_unread = sum(map(self._size_of, self._unread))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if name in self._tensors else None

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device,
        types: Sequence[str] = FLOATS,
        window: Window = (),
    ) -> torch.Tensor:
        if name not in self._tensors:
            raise ModelLoadError(
                f"The tensor {name} is missing from {self._model}. "
                "Download the model again, or check that its config.json belongs to its weights."
            )
        entry = self._tensors[name]
        if entry.shape != shape or entry.dtype not in types:
            raise ModelLoadError(
                f"The tensor {self._stored_names[name]} in {entry.path} is {entry.dtype} "
                f"{list(entry.shape)}, but config.json calls for "
                f"{'floats' if 'F32' in types else ' or '.join(types)} of shape {list(shape)}. "
                "Check that the config belongs to these weights."
            )
        self.ignore(name)
        return entry.read_onto(device, window, self.file_reader)

    def ignore(self, name: str) -> None:
        if name in self._unread:
            self._unread.remove(name)
            self._size_unread -= self._size_of(name)

    def pass_over(self, *prefixes: str) -> None:
        for name in [name for name in self._unread if name.startswith(prefixes)]:
            self.ignore(name)

    def share_read(self) -> float:
        return 1 - self._size_unread / max(self._size, 1)

    def finish(self) -> None:
        if spare := [self._stored_names[name] for name in self._unread]:
            logger.warning(
                "%s has %d tensors that its config.json does not call for, such as %s.",
                self._model,
                len(spare),
                min(spare),
            )

    def _size_of(self, name: str) -> int:
        return math.prod(self._tensors[name].shape)


class DummyCheckpoint(Checkpoint):
    """Random values at the scale of trained ones: zeros would run faster and hide faults."""

    is_random = True

    def __init__(self, dtype: str, seed: int) -> None:
        self.dtype = dtype if dtype in _FLOAT_TYPES.values() else "float32"
        self._seed = seed % 2**32

    def __contains__(self, name: str) -> bool:
        return True

    def shape_of(self, name: str) -> None:
        """A tensor has whatever shape is asked for."""

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device,
        types: Sequence[str] = FLOATS,
        window: Window = (),
    ) -> torch.Tensor:
        if len(shape) == 3 and window:  # of a stack, only the matrices in the window are made
            names = [f"{name}.{index}" for index in range(shape[0])[window[0]]]
            return torch.stack([self.read(n, shape[1:], device, types, window[1:]) for n in names])
        # Seeded by name, so that ranks, which read different tensors, hold parts of one model.
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode(), self._seed))
        if "U8" in types:  # random bytes, which are drawn eight at a time
            words = torch.empty(-(-math.prod(shape) // 8), dtype=torch.int64, device=device)
            words.random_(-(2**63), None, generator=generator)
            return _own_part(words.view(torch.uint8)[: math.prod(shape)].view(shape), window)
        is_gain = len(shape) == 1 and name.endswith(".weight")
        low, high = (0.9, 1.1) if is_gain else (-0.035, 0.035)
        values = torch.empty(shape, dtype=getattr(torch, self.dtype), device=device)
        values.uniform_(low, high, generator=generator)
        return _own_part(values, window)


def _own_part(whole: torch.Tensor, window: Window) -> torch.Tensor:
    """A copy, so that the rest can be freed."""
    part = whole[window]
    return part if part.shape == whole.shape else part.clone()
