"""`Loader`: reads a checkpoint's modules by name, and packs them for the platform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from paceline.models.checkpoint import Checkpoint, Window
from paceline.models.formats import WeightFormat
from paceline.models.quantize import quantize
from paceline.models.shard import WHOLE, Cut, Shard, as_slice
from paceline.platforms.collectives import Group
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Activation, ExpertWeights, LinearWeight, Norm, Routing
from paceline.platforms.weights import QUANTUM, Quantized, Weights, as_floats, format_of, stack_rows


@dataclass(frozen=True)
class Loader:
    ops: Ops
    checkpoint: Checkpoint
    weight_format: WeightFormat = field(default_factory=WeightFormat)
    shard: Shard = WHOLE  # what a decoder is to load

    @property
    def group(self) -> Group | None:
        """The ranks that hold the other parts of this shard's layers, if there are any."""
        return self.ops.shards if self.shard.place.num_shards > 1 else None

    def first_present(self, names: Sequence[str], tensor: str = "") -> str:
        """The first name with `tensor` under it, or else a weight; if none, the very first."""
        endings = [tensor] if tensor else [".weight", ".qweight", ".weight_packed"]
        present = (name for name in names if any(name + e in self.checkpoint for e in endings))
        return next(present, names[0])

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        has_bias: bool = False,
        activation: Activation | None = None,
        transposed: bool = False,
        cut: Cut | None = None,
    ) -> LinearWeight:
        """One weight from the named projections, stacked in order.

        Ranks that share out the columns add up their results, so only the first has the bias.
        """
        cut = cut or Cut.whole(sum(outputs.values()), inputs)
        biases = [
            self._read(f"{name}.bias", outputs[name], window=(as_slice(rows),))
            for name, rows in cut.by_module(outputs)
            if has_bias and cut.columns.start == 0
        ]
        matrix = self.matrix(outputs, inputs, transposed, cut)
        return self.ops.pack_linear(matrix, torch.cat(biases) if biases else None, activation)

    def vocabulary(
        self, name: str, size: int, width: int, rows: range | None = None, padded: int = 0
    ) -> LinearWeight:
        """An embedding or an output head; or `rows` of one, then zeros up to `padded` rows."""
        window = () if rows is None else (as_slice(rows), slice(None))
        matrix = _pad(self._stored(name, size, width, window=window), padded)
        return self.ops.pack_linear(self._shrink(matrix, True))

    def table(self, name: str, size: int, width: int, first_row: int = 0) -> LinearWeight:
        """A small embedding, which is not worth quantizing."""
        return self.ops.pack_linear(self._stored(name, size, width)[first_row:])

    def matrix(
        self, outputs: dict[str, int], inputs: int, transposed: bool = False, cut: Cut | None = None
    ) -> Weights:
        cut = cut or Cut.whole(sum(outputs.values()), inputs)

        def read(columns: slice) -> Weights:
            parts = [
                self._stored(name, outputs[name], inputs, transposed, (as_slice(rows), columns))
                for name, rows in cut.by_module(outputs)
            ]
            return stack_rows(parts)

        return self._shrunk_columns(read, cut.columns, inputs)

    def matrices(
        self, tensor: str, shape: tuple[int, int, int], wanted: range, cut: Cut
    ) -> list[Weights]:
        """The `wanted` ones from a stack of matrices."""

        def read(index: int, columns: slice) -> Weights:
            windows = [(slice(index, index + 1), as_slice(rows), columns) for rows in cut.rows]
            return stack_rows([self._read(tensor, *shape, window=one)[0] for one in windows])

        return [self._shrunk_columns(partial(read, i), cut.columns, shape[2]) for i in wanted]

    def experts(
        self,
        router: str,
        count: int,
        gate_ups: list[Weights],
        downs: list[Weights],
        routing: Routing,
    ) -> ExpertWeights:
        """The router is for all `count` experts, of which the lists may hold only some."""
        matrix = as_floats(self._stored(router, count, downs[0].shape[0]))
        return self.ops.pack_experts(matrix, _alike(gate_ups), _alike(downs), routing)

    def norm(
        self,
        name: str,
        size: int,
        eps: float,
        *,
        has_bias: bool = False,
        offset: float = 0.0,
        scale: float = 1.0,
        window: Window = (),
    ) -> Norm:
        """Its gain is the stored one plus `offset`, and its result is multiplied by `scale`."""
        gain, bias = self._read(f"{name}.weight", size, window=window), None
        if (offset, scale) != (0, 1):
            gain = (gain.float() + offset) * scale
        if has_bias:
            bias = self.ops.pack_vector(self._read(f"{name}.bias", size, window=window) * scale)
        return Norm(self.ops.pack_vector(gain), eps, bias)

    def _stored(
        self, name: str, outputs: int, inputs: int, transposed: bool = False, window: Window = ()
    ) -> Weights:
        device, shape = self.ops.load_device, (outputs, inputs)
        quantized = self.weight_format.read(self.checkpoint, name, shape, device, window)
        if quantized is not None:
            return quantized
        if transposed:
            return self._read(f"{name}.weight", inputs, outputs, window=window[::-1]).T
        return self._read(f"{name}.weight", outputs, inputs, window=window)

    def _shrunk_columns(
        self, read: Callable[[slice], Weights], columns: range, inputs: int
    ) -> Weights:
        """Columns that share a scale are rounded together, however the matrix is split."""
        if not self._quantizes or inputs % QUANTUM:
            return read(as_slice(columns))
        run = inputs if self.weight_format.kind == "fp8" else QUANTUM
        start, stop = columns.start // run * run, -(-columns.stop // run) * run
        matrix = self._shrink(read(slice(start, stop)))
        if len(columns) == stop - start:
            return matrix
        own = slice(columns.start - start, columns.stop - start)
        if isinstance(matrix, Quantized) and run == inputs and not len(columns) % QUANTUM:
            return replace(matrix, values=matrix.values[:, own].contiguous())
        return as_floats(matrix)[:, own]

    @property
    def _quantizes(self) -> bool:
        return self.weight_format.kind is not None and self.weight_format.reader is None

    def _shrink(self, matrix: Weights, is_vocabulary: bool = False) -> Weights:
        kind = self.weight_format.kind
        if kind is None or not self._quantizes:
            return matrix
        return quantize(as_floats(matrix), kind, is_vocabulary=is_vocabulary)

    def _read(self, name: str, *shape: int, window: Window = ()) -> torch.Tensor:
        return self.checkpoint.read(name, shape, self.ops.load_device, window=window)


def _pad(matrix: Weights, rows: int) -> Weights:
    count, width = rows - matrix.shape[0], matrix.shape[1]
    if count <= 0:
        return matrix
    if not isinstance(matrix, Quantized):
        return torch.cat([matrix, matrix.new_zeros(count, width)])
    spare = matrix[matrix.values.new_zeros(count, dtype=torch.int64)]
    return stack_rows([matrix, replace(spare, scales=torch.zeros_like(spare.scales))])


def _alike(matrices: list[Weights]) -> Sequence[Weights]:
    """A quantizer can leave out an expert that its samples never reached."""
    return matrices if len(set(map(format_of, matrices))) == 1 else [*map(as_floats, matrices)]
