"""`Manifest`: which tensors each weight of a network read, so that updates can find it by name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import torch

from paceline.models.loading.checkpoint import FLOATS, Checkpoint, Naming, Window
from paceline.models.loading.loader import Loader


class Expected(NamedTuple):
    shape: tuple[int, ...]
    types: Sequence[str] = FLOATS  # by their names in safetensors


Form: TypeAlias = dict[str, Expected]  # tensors, by declared name, that make one weight together


class Loadable(Protocol):
    """The part of `Weight` that loading needs."""

    def load(self, loader: Loader) -> None: ...

    def other_forms(self, loaded: Form) -> list[Form]: ...

    def tied_modules(self) -> tuple[str, ...]: ...


class Manifest:
    """It outlives the checkpoint, and holds nothing of it."""

    def __init__(self, loader: Loader, naming: Naming, elsewhere: Sequence[str]) -> None:
        self.naming, self.device = naming, loader.ops.load_device
        self.forms: dict[Loadable, Form] = {}
        self.ignored: set[str] = set()  # names that a checkpoint may have, and nothing reads
        self.elsewhere = list(elsewhere)  # prefixes of the names that other ranks read
        self._blanks: list[Loadable] = []
        self._loader = replace(loader, checkpoint=MemoryCheckpoint({}))

    def load(self, weight: Loadable, checkpoint: Checkpoint, is_blank: bool = False) -> None:
        """Load a weight, and note what it reads.

        A blank one is checked and laid out, so that kernels can be compiled for it, but holds NaN
        until it is read again.
        """
        recording = _RecordingCheckpoint(checkpoint, self, is_blank)
        self.reload(weight, recording)
        self.forms[weight] = recording.form
        if is_blank:
            self._blanks.append(weight)

    def take_blanks(self, checkpoint: Checkpoint) -> Iterator[Callable[[], None]]:
        """The calls that fill the blank weights, if they are made in order."""
        blanks, self._blanks = self._blanks, []
        if blanks:  # a drafter may have read it under other names since
            yield partial(checkpoint.use_names, self.naming)
        for weight in blanks:
            yield partial(self.reload, weight, checkpoint)

    def reload(self, weight: Loadable, checkpoint: Checkpoint) -> None:
        weight.load(replace(self._loader, checkpoint=checkpoint))


class MemoryCheckpoint(Checkpoint):
    """Whole tensors in memory, whose shapes and types the caller has checked."""

    dtype = "float32"

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._tensors[name].shape) if name in self._tensors else None

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device,
        types: Sequence[str] = FLOATS,
        window: Window = (),
    ) -> torch.Tensor:
        return self._tensors[name][window].to(device)


class _RecordingCheckpoint(Checkpoint):
    """Passes reads on to another checkpoint, and records them in `form`."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, is_blank: bool) -> None:
        self.dtype, self.is_random = checkpoint.dtype, checkpoint.is_random
        self.form: Form = {}
        self._checkpoint, self._manifest, self._is_blank = checkpoint, manifest, is_blank

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._checkpoint.shape_of(name)

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device,
        types: Sequence[str] = FLOATS,
        window: Window = (),
    ) -> torch.Tensor:
        if self._is_blank and types == FLOATS:
            mapped = self._checkpoint.read(name, shape, torch.device("cpu"), types, window)
            tensor = torch.full(mapped.shape, torch.nan, dtype=mapped.dtype, device=device)
        else:
            tensor = self._checkpoint.read(name, shape, device, types, window)
        self.form[name] = Expected(shape, types)
        return tensor

    def ignore(self, name: str) -> None:
        if name in self._checkpoint:
            self._manifest.ignored.add(name)
        self._checkpoint.ignore(name)

    def pass_over(self, *prefixes: str) -> None:
        self._manifest.elsewhere += prefixes
        self._checkpoint.pass_over(*prefixes)
