"""`Updater`: writes tensors that arrive one at a time into a loaded model, in place.

Several tensors can make one weight, as q_proj, k_proj and v_proj do. They wait here until the last
has come, and the weight then loads as it did at start-up. A tensor that an update leaves out keeps
its value, which is read from a copy of the last update that had it, or else from the checkpoint.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch

from paceline.checks import did_you_mean
from paceline.config.parallel import Place
from paceline.exceptions import ModelLoadError, ValidationError, WeightsMissingError
from paceline.models.loading.checkpoint import Checkpoint
from paceline.models.loading.manifest import Expected, Loadable, Manifest, MemoryCheckpoint
from paceline.models.loading.weight_files import type_name

# Gives a tensor's committed value. None stands for one that was changed, and has no copy.
Reader: TypeAlias = Callable[[], torch.Tensor] | None

# Trainers send no buffers, so a mixture with a bias in a buffer never gets its last tensor.
# Past this many bytes, weights that lack only vectors stop waiting for them.
_MOST_WAITING_BYTES = 2**30
_COMPARED_ROWS = 256  # of a tied matrix that comes under both of its names
_HOST = torch.device("cpu")


class _Key(NamedTuple):
    network: int
    name: str  # as that network declares it; of a tied pair, always the same one


_Form: TypeAlias = dict[_Key, tuple[str, Expected]]  # with the name that the weight asks for


@dataclass(eq=False)
class _Target:
    weight: Loadable
    network: int
    forms: list[_Form]  # the first is the checkpoint's
    committed: _Form = field(init=False)  # the one that its committed value came in

    def form_with(self, keys: Iterable[_Key]) -> _Form | None:
        wanted = set(keys)
        return next((f for f in (self.committed, *self.forms) if wanted <= f.keys()), None)


class Updater:
    def __init__(
        self, manifests: Sequence[Manifest], open_checkpoint: Callable[[], Checkpoint], place: Place
    ) -> None:
        """The first manifest is the model's own."""
        self._manifests, self._open_checkpoint, self._place = manifests, open_checkpoint, place
        self._ties: dict[_Key, str] = {}  # by module
        self._targets: list[_Target] = []
        self._readers: dict[_Key, list[_Target]] = {}
        self._expected: dict[_Key, Expected] = {}
        for network, manifest in enumerate(manifests):
            for weight in manifest.forms:
                modules = weight.tied_modules()
                self._ties |= {_Key(network, module): min(modules) for module in modules}
            for weight in manifest.forms:
                self._add_target(network, weight)
        self._keys: dict[str, list[_Key]] = {}  # by the names that trainers have used
        self._committed: dict[_Key, Reader] = {}  # of tensors that differ from the checkpoint
        self._stale: set[_Target] = set()  # whose memory holds nothing of use
        self._checkpoints: dict[int, Checkpoint] = {}  # open during an update, by network
        # Of the update under way.
        self._sent: set[_Key] = set()
        self._waiting: dict[_Target, dict[_Key, torch.Tensor]] = {}
        self._waiting_bytes = 0
        self._written: set[_Target] = set()
        self._tied_rows: dict[_Key, tuple[str, torch.Tensor]] = {}

    def tensor_sizes(self, dtype: torch.dtype) -> list[int]:
        """In bytes, of a full update in the checkpoint's form whose floats have this type."""
        loaded = {key: one for target in self._targets for key, (_, one) in target.forms[0].items()}
        return [
            math.prod(shape) * (dtype.itemsize if "F32" in types else 1)
            for shape, types in loaded.values()
        ]

    def knows(self, name: str) -> bool:
        """Whether this rank has a use for the tensor."""
        return bool(self._keys_of(name))

    def check(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Raises ValidationError for a tensor that does not belong to the model."""
        keys = self._keys_of(name)
        if not keys and not self._may_skip(name):
            hint = did_you_mean(name, [key.name for key in self._expected])
            raise ValidationError(f"The model has no tensor {name[:200]!r}.{hint}")
        for wanted, types in map(self._expected.__getitem__, keys):
            if tuple(shape) != wanted or type_name(dtype) not in types:
                kind = "floats" if "F32" in types else " or ".join(types)
                raise ValidationError(
                    f"The new {name} is {type_name(dtype)} {list(shape)}, but the model has {kind} "
                    f"of shape {list(wanted)}. Send whole tensors, in the checkpoint's format."
                )

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """The caller may reuse the tensor's memory in later work on the same stream."""
        self.check(name, tensor.shape, tensor.dtype)
        tensor = tensor.detach()
        for key in self._keys_of(name):
            self._require_twins_equal(key, name, tensor)
            self._sent.add(key)
            copy = None
            for target in self._readers[key]:
                arrived = self._waiting.setdefault(target, {})
                self._waiting_bytes += 0 if key in arrived else tensor.nbytes
                arrived[key] = tensor
                if any(arrived.keys() == form.keys() for form in target.forms):
                    self._write(target)
                else:
                    arrived[key] = copy = tensor.clone() if copy is None else copy
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            for target in list(filter(self._lacks_only_vectors, self._waiting))[:-1]:
                self._write(target)

    def finish(self) -> None:
        """Write every weight that still waits or is stale, or raise WeightsMissingError."""
        due = [one for one in self._targets if one in self._waiting or one in self._stale]
        if lacking := list(dict.fromkeys(name for one in due for name in self._lacking(one))):
            more = f" and {len(lacking) - 1} more tensors" if len(lacking) > 1 else ""
            raise WeightsMissingError(
                f"The engine lacks the current value of {lacking[0]}{more}. Send an update that "
                "has every tensor: the checkpoint's values are out of date."
            )
        try:
            for target in due:
                self._write(target)
        finally:
            self._checkpoints.clear()

    def abandon(self) -> None:
        """Drop the update under way. What it has written is stale."""
        self._stale |= self._written
        self._end_update()

    def commit(self, tensors: Mapping[str, Reader], *, are_loaded: bool) -> None:
        """`tensors` are all that differ from the checkpoint, the latest last.

        Unless they `are_loaded`, as after `finish`, the weights that they make become stale.
        """
        self._end_update()
        self._committed = {}
        for target in self._targets:
            target.committed = target.forms[0]
        for name, reader in tensors.items():
            for key in self._keys_of(name):
                self._committed[key] = reader
                for target in self._readers[key]:
                    if key not in target.committed:
                        target.committed = target.form_with([key]) or target.committed
                    if not are_loaded:
                        self._stale.add(target)

    def lose_all(self) -> None:
        """The weights' memory has been given up."""
        self._stale = set(self._targets)

    def _add_target(self, network: int, weight: Loadable) -> None:
        loaded = self._manifests[network].forms[weight]
        forms = [
            {self._key(network, name): (name, expected) for name, expected in form.items()}
            for form in (loaded, *weight.other_forms(loaded))
        ]
        self._targets.append(target := _Target(weight, network, forms))
        target.committed = forms[0]
        for key, (_, expected) in {k: v for form in forms[::-1] for k, v in form.items()}.items():
            self._expected[key] = expected
            self._readers.setdefault(key, []).append(target)

    def _key(self, network: int, declared: str) -> _Key:
        module, _, part = declared.rpartition(".")
        tied = self._ties.get(_Key(network, module))
        return _Key(network, declared if tied is None else f"{tied}.{part}")

    def _keys_of(self, name: str) -> list[_Key]:
        if name in self._keys:
            return self._keys[name]
        keys = (self._key(at, one.naming.declared(name)) for at, one in enumerate(self._manifests))
        if known := [key for key in keys if key in self._expected]:
            self._keys[name] = known
        return known

    def _may_skip(self, name: str) -> bool:
        """Whether a tensor that this rank does not read still belongs to the model.

        A stage's first rank reads a part of nearly every tensor, so only it refuses any.
        """
        model, place = self._manifests[0], self._place
        name = model.naming.declared(name)
        if place.shard > 0 or name in model.ignored or model.naming.is_unused(name):
            return True
        if place.num_ranks > 1 and name.startswith(tuple(model.elsewhere)):
            return True
        try:
            checkpoint = self._open_checkpoint()
        except (WeightsMissingError, ModelLoadError):
            return False
        checkpoint.use_names(model.naming)
        return checkpoint.shape_of(name) is not None  # loading left it unread too

    def _require_twins_equal(self, key: _Key, name: str, tensor: torch.Tensor) -> None:
        if _Key(key.network, key.name.rpartition(".")[0]) not in self._ties or tensor.ndim < 2:
            return
        rows = tensor[:: -(-len(tensor) // _COMPARED_ROWS)].to(_HOST, torch.bfloat16, copy=True)
        twin, twin_rows = self._tied_rows.get(key, (name, rows))
        if twin != name and not rows.equal(twin_rows):
            raise ValidationError(
                f"The new {name} differs from {twin}, but the model ties them, and holds one "
                "matrix. Train them tied, or start an engine with tie_word_embeddings false."
            )
        self._tied_rows[key] = name, rows

    def _lacks_only_vectors(self, target: _Target) -> bool:
        arrived = self._waiting[target]
        form = target.form_with(arrived) or {}
        are_vectors = all(len(form[key][1].shape) < 2 for key in form.keys() - arrived.keys())
        return are_vectors and not self._lacking(target)

    def _lacking(self, target: _Target) -> list[str]:
        """The tensors that it needs, and whose value is nowhere to be read."""
        arrived = self._waiting.get(target, {})
        if (form := target.form_with(arrived)) is None:  # some experts came stacked, and some not
            return [name for key, (name, _) in target.committed.items() if key not in arrived]

        def can_be_read(key: _Key) -> bool:
            if key in self._sent or key not in target.committed:
                return False
            if key in self._committed:
                return self._committed[key] is not None
            return key in target.forms[0]

        return [name for key, (name, _) in form.items() if not (key in arrived or can_be_read(key))]

    def _write(self, target: _Target) -> None:
        arrived = self._waiting.pop(target, {})
        self._waiting_bytes -= sum(tensor.nbytes for tensor in arrived.values())
        form = target.form_with(arrived)
        assert form is not None
        self._stale.add(target)  # in case it fails half way
        self._written.add(target)
        checkpoint: Checkpoint
        if form and not any(key in arrived or key in self._committed for key in form):
            checkpoint = self._checkpoint(target.network)
        else:
            checkpoint = MemoryCheckpoint(
                {
                    name: arrived[key] if key in arrived else self._read(key, name, expected)
                    for key, (name, expected) in form.items()
                }
            )
        self._manifests[target.network].reload(target.weight, checkpoint)
        self._stale.remove(target)

    def _read(self, key: _Key, name: str, expected: Expected) -> torch.Tensor:
        if reader := self._committed.get(key):
            return reader()
        checkpoint, device = self._checkpoint(key.network), self._manifests[key.network].device
        return checkpoint.read(name, expected.shape, device, expected.types)

    def _checkpoint(self, network: int) -> Checkpoint:
        if network not in self._checkpoints:
            self._checkpoints[network] = checkpoint = self._open_checkpoint()
            checkpoint.use_names(self._manifests[network].naming)
        return self._checkpoints[network]

    def _end_update(self) -> None:
        self._sent, self._written, self._waiting, self._waiting_bytes = set(), set(), {}, 0
        self._tied_rows, self._checkpoints = {}, {}
