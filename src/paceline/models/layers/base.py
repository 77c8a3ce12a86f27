"""What every layer is made from, what it declares, and what it is handed in a forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from paceline.config import ModelConfig
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.loader import Loader
from paceline.models.loading.manifest import Form
from paceline.models.loading.shard import WHOLE, Shard
from paceline.platforms.collectives import Group
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import (
    AttentionSpec,
    Batch,
    LayerCache,
    LayerState,
    StateSpec,
    Tensor,
)

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Scope:
    """A place in a checkpoint, such as `model.layers.3.mlp`, with the config that applies there."""

    config: ModelConfig
    shard: Shard = WHOLE
    name: str = "model"
    index: int = 0  # of the block that this place is in

    def __truediv__(self, child: str) -> Self:
        return replace(self, name=f"{self.name}.{child}")

    @property
    def width(self) -> int:
        """Of the residual stream."""
        return self.config.size("hidden_size")

    def blocks(self, child: str = "layers") -> list[Self]:
        count = self.config.size("num_hidden_layers")
        return [replace(self / f"{child}.{index}", index=index) for index in range(count)]

    def layer_type(self, *known: str, field: str = "layer_types") -> str | None:
        """This block's entry in `ModelConfig.layer_types`, or None if there is no such list."""
        kinds = self.config.layer_types(known, field)
        return None if kinds is None else kinds[self.index]

    def layer_setting(self, field: str, default: Any = None) -> Any:
        """This block's entry in `ModelConfig.per_layer`, or `default` if there is no such list."""
        entries = self.config.per_layer(field)
        return default if entries is None else entries[self.index]

    def blocks_after(self, count: int) -> tuple[str, ...]:
        """Name prefixes of so many blocks past the last, where checkpoints keep MTP heads.

        No model has more than a few, so a wrong count costs nothing.
        """
        first = self.config.size("num_hidden_layers")
        return tuple(f"layers.{index}." for index in range(first, first + min(count, 64)))

    def named(self, name: str) -> Self:
        return replace(self, name=name)

    def sibling(self, name: str) -> Self:
        return self.named(f"{self.name.rpartition('.')[0]}.{name}")

    def with_fields(self, **fields: Any) -> Self:
        return replace(self, config=self.config.with_fields(**fields))

    def with_defaults(self, **fields: Any) -> Self:
        return replace(self, config=self.config.with_defaults(**fields))

    def with_default_rope(self, parameters: dict[str, Any]) -> Self:
        """For a config that states no rotary setting at all."""
        is_unstated = self.config.get("rope_parameters") == {"rope_type": "default"}
        return self.with_fields(rope_parameters=parameters) if is_unstated else self

    def with_rope_of(self, layer_type: str) -> Self:
        """Where layer types rotate differently, layers made here rotate as this type does."""
        stated = self.config.section("rope_parameters")
        return self.with_fields(rope_parameters=stated.get(layer_type, stated.fields))


class Weight:
    """Tensors of a checkpoint that become one value on the device."""

    packed: Any = None  # that value, in the platform's layout, once it is loaded
    sources: tuple[str, ...] = ()  # the modules that hold the tensors
    size: int = 0  # the number of elements that this rank keeps

    def load(self, loader: Loader) -> None:
        """Set `packed`. A later call writes to the same addresses, so that graphs stay valid."""
        raise NotImplementedError

    def other_forms(self, loaded: Form) -> list[Form]:
        """Other sets of tensors that `load` can read in place of those that it has `loaded`."""
        return []

    def tied_modules(self) -> tuple[str, ...]:
        """Names of one and the same module, if it has several."""
        return ()

    def least_bits(self, weight_format: WeightFormat, float_bits: int) -> float:
        """What it will take in memory, where a float takes `float_bits`."""
        return self.size * float_bits

    def _keep(self, ops: Ops, value: Any) -> None:
        """Make a small value that is already on the device the `packed` one."""
        if self.packed is None:
            self.packed = value
        else:
            ops.overwrite(self.packed, value)


@dataclass(frozen=True, eq=False)
class KvCache:
    """A layer's claim on the KV cache, and its key in `Forward.caches`."""

    spec: AttentionSpec


@dataclass(frozen=True, eq=False)
class StateCache:
    """A recurrent layer's claim on the state blocks, and its key in `Forward.states`."""

    spec: StateSpec


@dataclass
class Forward:
    """One forward pass, as its layers see it."""

    ops: Ops
    group: Group | None = None  # the ranks that hold the other parts of these layers
    batch: Batch | None = None  # None in a pass that does not attend
    caches: Mapping[KvCache, LayerCache] = field(default_factory=dict)
    states: Mapping[StateCache, LayerState] = field(default_factory=dict)
    state_plan: Tensor | None = None  # from `plan_states`, if there are recurrent layers
    token_rows: Tensor | None = None  # from `find_rows`, once a layer has asked for them
    adapter_slots: Tensor | None = None  # int32 [T]: each token's LoRA slot, or -1
    keep: Tensor | None = None  # int32: set in the last block, to the rows that will be read
    block_inputs: Tensor | None = None  # [T, any]: what the first block leaves for all to read
    chosen: Tensor | None = None  # int32 [T, any]: the positions that the last indexer picked
    # Only with media. A decoder has the last two only in steps that reach into an image.
    angles: Tensor | None = None  # float32 [T, R]: in place of the layers' rotary tables
    segments: Sequence[Any] = ()  # an encoder's plans, from `Ops.plan_segments`
    sees_ahead: Tensor | None = None  # see `AttentionLayer`
    placeholders: Tensor | None = None  # int32: the tokens that took an encoder's rows

    def trim(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Drop the rows that are not in `keep`. A layer calls this once it has mixed tokens."""
        keep, self.keep = self.keep, None
        if keep is None:
            return tensors
        if self.adapter_slots is not None:
            self.adapter_slots = self.ops.take(self.adapter_slots, keep)
        if self.block_inputs is not None:
            self.block_inputs = self.ops.take(self.block_inputs, keep)
        return tuple(self.ops.take(tensor, keep) for tensor in tensors)


class Module:
    """Declares weights, caches, ops and other modules by keeping them in public attributes."""

    def find(self, kind: type[_Part]) -> list[_Part]:
        """All that is declared here and below, once each, in the order it was declared in."""
        return list(dict.fromkeys(part for part in self._parts() if isinstance(part, kind)))

    def _parts(self) -> Iterator[object]:
        for name, value in vars(self).items():
            if not name.startswith("_"):
                for part in value if isinstance(value, list) else [value]:
                    yield part
                    if isinstance(part, Module):
                        yield from part._parts()


class Layer(Module, ABC):
    @abstractmethod
    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        """The residual stream [T, width] after this layer. It may overwrite `x`."""


class Block(Layer):
    """Layers that run in turn: one of a config's `num_hidden_layers`."""

    def __init__(self, *layers: Layer) -> None:
        self.layers = list(layers)

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        for layer in self.layers:
            x = layer(x, step)
        return x
