"""The weights that most layers are made of: norms, projections and small embeddings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import torch

from paceline.exceptions import ModelLoadError
from paceline.models.layers.base import Forward, Layer, Scope, Weight
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.loader import Loader
from paceline.models.loading.shard import Cut, as_slice
from paceline.ops import keep_columns
from paceline.platforms import tensors
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Activation, LinearWeight, Tensor
from paceline.platforms.weights import Mixed, Weights, format_of


class Norm(Weight, Layer):
    """An RMS norm; with `centers`, a LayerNorm. Products take it as an argument, and fuse it."""

    def __init__(
        self,
        at: Scope,
        size: int | None = None,
        *,
        eps: float | None = None,
        centers: bool = False,
        offset: float = 0.0,
        columns: range | None = None,
    ) -> None:
        """Its gain is the stored one plus `offset`. This rank holds `columns` of the `size`."""
        self.sources, self.width = (at.name,), size or at.width
        self._columns = columns or range(self.width)
        self.size = len(self._columns)
        self._eps = eps or at.config.number("rms_norm_eps", 1e-6)
        self._centers, self._offset = centers, offset
        self.scale = 1.0  # multiplies the result
        self.order: torch.Tensor | None = None  # of its input's columns, as `Linear.order` has it

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        return step.ops.normalize(x, self.packed)

    def read(self, loader: Loader) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The gain and the bias."""
        [name], window = self.sources, (as_slice(self._columns),)
        gain = loader.tensor(f"{name}.weight", self.width, window=window)
        if (self._offset, self.scale) != (0, 1):
            gain = (gain.float() + self._offset) * self.scale
        if self.order is not None:
            gain = gain[self.order.to(gain.device)]
        if not self._centers:
            return gain, None
        return gain, loader.tensor(f"{name}.bias", self.width, window=window) * self.scale

    def load(self, loader: Loader) -> None:
        ops, (gain, bias) = loader.ops, self.read(loader)
        packed_bias = None if bias is None else ops.pack_vector(bias)
        self._keep(ops, tensors.Norm(ops.pack_vector(gain), self._eps, packed_bias))


class BareNorm(Norm):
    """An RMS norm with no stored gain."""

    def read(self, loader: Loader) -> tuple[torch.Tensor, None]:
        return torch.full((self.size,), self.scale, device=loader.ops.load_device), None


# Makes a family's kind of norm, given its place and perhaps its size.
NormKind: TypeAlias = Callable[..., Norm]


class Floats(Weight):
    """A small tensor that is kept in float32. This rank holds the `own` part of its first axis."""

    def __init__(self, at: Scope, *shape: int, own: range | None = None) -> None:
        self._name, self._shape, self._own = at.name, shape, own or range(shape[0])
        self.sources = (at.name.rpartition(".")[0],)
        self.size = len(self._own) * math.prod(shape[1:])

    def load(self, loader: Loader) -> None:
        values = loader.tensor(self._name, *self._shape, window=(as_slice(self._own),))
        self._keep(loader.ops, loader.ops.upload(values.float().cpu().numpy()))


class MatrixWeight(Weight):
    """A weight that may be quantized. Its format decides its layout, so a reload must keep it."""

    is_in_encoder = False  # of images or audio
    _formats: list[object] | None = None

    def _keep_format(self, *matrices: Weights | Mixed) -> None:
        formats = [format_of(matrix) for matrix in matrices]
        if self._formats not in (None, formats):
            raise ModelLoadError(
                f"The new {self.sources[0]} is not quantized as the loaded one is, "
                "so it cannot take its place. Start a new engine."
            )
        self._formats = formats

    def _pack(
        self,
        ops: Ops,
        matrix: Weights,
        bias: torch.Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        self._keep_format(matrix)
        if self.packed is None:
            pack = ops.pack_encoder_linear if self.is_in_encoder else ops.pack_linear
            self.packed = pack(matrix, bias, activation)
        else:
            ops.repack_linear(self.packed, matrix, bias, activation)


class LoraStack(NamedTuple):
    """The A and B matrices of all LoRA slots. Each slot owns a run of `width` of A's outputs."""

    a: LinearWeight  # [slots * width, inputs]
    b: LinearWeight  # [outputs, slots * width]: within a slot, block-diagonal over fused modules
    width: int


@dataclass(eq=False)
class Linear(MatrixWeight):
    """Projections of one input, stacked into one matrix. LoRA adapts these."""

    outputs: dict[str, int]  # each module's name and its number of rows, in the order they stack
    inputs: int
    cut: Cut  # the part of the stacked matrix that this rank holds
    has_bias: bool = False
    activation: Activation | None = None
    lora: LoraStack | None = None
    order: torch.Tensor | None = None  # int64: for each output, its row of the cut; may repeat
    is_rounded: bool = True  # whether quantizing on loading applies to it

    def __post_init__(self) -> None:
        self.sources = tuple(self.outputs)
        rows = sum(map(len, self.cut.rows)) if self.order is None else len(self.order)
        self.size = rows * len(self.cut.columns)
        self._is_mixed = False  # if so, `packed` is a list, with an entry for each run of rows

    def __call__(
        self, x: Tensor, step: Forward, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """As `Ops.linear`, plus what each token's adapter adds before the activation."""
        ops, fused = step.ops, norm.packed if norm else None
        if self._is_mixed:  # it has no activation, so the adapter's part can come after
            assert residual is None, "what adds to the stream is a single module"
            y = ops.linear_side_by_side(x, self.packed, norm=fused)
            return self._adapted(x, step, fused, y)
        return ops.linear(
            x, self.packed, norm=fused, residual=self._adapted(x, step, fused, residual)
        )

    def _adapted(
        self, x: Tensor, step: Forward, norm: tensors.Norm | None, y: Tensor | None
    ) -> Tensor | None:
        """y, plus what each token's adapter makes of x."""
        ops, lora = step.ops, self.lora
        if lora is None or step.adapter_slots is None:
            return y
        low = ops.linear(x, lora.a, norm=norm)
        low = keep_columns(ops, low, step.adapter_slots, width=lora.width)
        return ops.linear(low, lora.b, residual=y)

    def add_to(self, x: Tensor, inner: Tensor, step: Forward, norm: Norm | None = None) -> Tensor:
        """x + norm(self(inner)). Ranks that each hold some columns add up their results."""
        group = step.group
        adds_x = norm is None and (group is None or group.rank == 0)
        y = self(inner, step, residual=x if adds_x else None)
        if group is not None:
            y = group.sum(y)
        return y if norm is None else step.ops.normalize(y, norm.packed, residual=x)

    def least_bits(self, weight_format: WeightFormat, float_bits: int) -> float:
        return len(self.cut.columns) * sum(
            len(rows) * weight_format.least_bits(name, float_bits)
            for name, rows in self.cut.by_module(self.outputs)
        )

    def read(self, loader: Loader) -> tuple[Weights | Mixed, torch.Tensor | None]:
        """The matrix and the bias. Of ranks that add up their results, the first has the bias."""
        biases = [
            loader.tensor(f"{name}.bias", self.outputs[name], window=(as_slice(rows),))
            for name, rows in self.cut.by_module(self.outputs)
            if self.has_bias and self.cut.columns.start == 0
        ]
        if not self.is_rounded and loader.weight_format.rounding:
            loader = replace(loader, weight_format=WeightFormat())
        read = loader.matrix if self.activation else loader.mixed_matrix
        matrix = read(self.outputs, self.inputs, self.cut)
        bias = torch.cat(biases) if biases else None
        if self.order is None:
            return matrix, bias
        order = self.order.to(loader.ops.load_device)
        return matrix[order], None if bias is None else bias[order]

    def load(self, loader: Loader) -> None:
        ops, (matrix, bias) = loader.ops, self.read(loader)
        if not isinstance(matrix, Mixed):
            self._pack(ops, matrix, bias, self.activation)
            return
        self._keep_format(matrix)
        heights = matrix.heights
        biases = [None] * len(heights) if bias is None else bias.split_with_sizes(heights)
        parts = list(zip(matrix.parts, biases, strict=True))
        if self.packed is None:
            self.packed, self._is_mixed = [ops.pack_linear(*part) for part in parts], True
        else:
            for packed, part in zip(self.packed, parts, strict=True):
                ops.repack_linear(packed, *part)


def from_stream(
    at: Scope,
    names: tuple[str, ...],
    parts: list[tuple[int, range]],
    has_bias: bool,
    activation: Activation | None = None,
) -> Linear:
    """A projection of the residual stream, split over ranks by its rows.

    Each of `parts` is a number of outputs, and the run of them that this rank holds. There is a
    module for each part, or a single one that holds them all.
    """
    sizes, modules = [size for size, _ in parts], [(at / name).name for name in names]
    outputs = dict(zip(modules, sizes if len(names) > 1 else [sum(sizes)], strict=True))
    cut = Cut(stacked_rows(parts), range(at.width))
    return Linear(outputs, at.width, cut, has_bias, activation)


def stacked_rows(parts: list[tuple[int, range]]) -> tuple[range, ...]:
    """This rank's rows of a matrix that stacks such parts."""
    rows, start = [], 0
    for size, own in parts:
        rows.append(range(start + own.start, start + own.stop))
        start += size
    return tuple(rows)


def unsplit(
    at: Scope,
    outputs: int,
    inputs: int,
    has_bias: bool = False,
    activation: Activation | None = None,
) -> Linear:
    """A projection that every rank holds whole, so that its result needs no sum over them."""
    return Linear({at.name: outputs}, inputs, Cut.whole(outputs, inputs), has_bias, activation)


def to_stream(at: Scope, inputs: int, own: range, has_bias: bool) -> Linear:
    """A projection that adds to the residual stream. This rank holds its columns `own`."""
    return Linear({at.name: at.width}, inputs, Cut((range(at.width),), own), has_bias)


class Table(MatrixWeight):
    """An embedding of positions or token types, which is too small to split or quantize."""

    def __init__(self, at: Scope, rows: int, first_row: int = 0) -> None:
        self.sources, self._shape, self._first_row = (at.name,), (rows, at.width), first_row
        self.size = (rows - first_row) * at.width

    def add_to(self, x: Tensor, indices: Tensor, step: Forward) -> Tensor:
        return step.ops.embed(self.packed, indices, residual=x)

    def load(self, loader: Loader) -> None:
        self._pack(loader.ops, loader.stored(self.sources[0], *self._shape)[self._first_row :])
