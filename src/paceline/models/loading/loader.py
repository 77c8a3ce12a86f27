"""`Loader`: reads the parts of a checkpoint's modules that a rank holds, and quantizes them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from paceline.models.loading.checkpoint import Checkpoint, Window
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.quantize import quantize
from paceline.models.loading.shard import Cut, as_slice
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Tensor
from paceline.platforms.weights import QUANTUM, Quantized, Weights, as_floats, stack_rows

_MATRIX_TENSORS = ("weight", "qweight", "weight_packed")


@dataclass(frozen=True)
class Loader:
    ops: Ops
    checkpoint: Checkpoint
    weight_format: WeightFormat
    max_len: int  # the most positions in a sequence
    transposed: bool = False  # whether projections are stored as [inputs, outputs]
    constants: dict[object, Tensor] = field(default_factory=dict)  # that several layers share

    def has_module(self, name: str) -> bool:
        """Whether it is stored. With dummy weights, none is."""
        return any(self.checkpoint.shape_of(f"{name}.{x}") is not None for x in _MATRIX_TENSORS)

    def tensor(self, name: str, *shape: int, window: Window = ()) -> torch.Tensor:
        return self.checkpoint.read(name, shape, self.ops.load_device, window=window)

    def stored(
        self, name: str, outputs: int, inputs: int, window: Window = (), transposed: bool = False
    ) -> Weights:
        """A module's matrix, quantized only if the checkpoint has it so."""
        device, shape = self.ops.load_device, (outputs, inputs)
        quantized = self.weight_format.read(self.checkpoint, name, shape, device, window)
        if quantized is not None:
            return quantized
        if transposed:
            return self.tensor(f"{name}.weight", inputs, outputs, window=window[::-1]).T
        return self.tensor(f"{name}.weight", outputs, inputs, window=window)

    def are_equal(self, first: str, second: str, shape: tuple[int, int], rows: range) -> bool:
        """Whether two modules' matrices have the same values in `rows`."""
        if first == second:
            return True
        window = as_slice(rows), slice(None)
        one, other = (as_floats(self.stored(name, *shape, window)) for name in (first, second))
        return one.equal(other.to(one.dtype))

    def vocabulary(self, name: str, shape: tuple[int, int], rows: range, padded: int) -> Weights:
        """Some `rows` of an embedding or an output head, then zeros up to `padded` rows."""
        matrix = self.stored(name, *shape, (as_slice(rows), slice(None)))
        return self._shrink(_pad(matrix, padded), is_vocabulary=True)

    def matrix(self, outputs: dict[str, int], inputs: int, cut: Cut) -> Weights:
        """A cut of the matrix that stacks the named projections, with so many outputs each."""

        def read(columns: slice) -> Weights:
            parts = [
                self.stored(name, outputs[name], inputs, (as_slice(rows), columns), self.transposed)
                for name, rows in cut.by_module(outputs)
            ]
            return stack_rows(parts)

        return self._shrunk_columns(read, cut.columns, inputs)

    def matrices(
        self, tensor: str, shape: tuple[int, int, int], wanted: range, cut: Cut
    ) -> list[Weights]:
        """A cut of each of the `wanted` ones in a stack of matrices."""

        def read(index: int, columns: slice) -> Weights:
            windows = [(slice(index, index + 1), as_slice(rows), columns) for rows in cut.rows]
            return stack_rows([self.tensor(tensor, *shape, window=one)[0] for one in windows])

        return [self._shrunk_columns(partial(read, i), cut.columns, shape[2]) for i in wanted]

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


def _pad(matrix: Weights, rows: int) -> Weights:
    count, width = rows - matrix.shape[0], matrix.shape[1]
    if count <= 0:
        return matrix
    if not isinstance(matrix, Quantized):
        return torch.cat([matrix, matrix.new_zeros(count, width)])
    spare = matrix[matrix.values.new_zeros(count, dtype=torch.int64)]
    return stack_rows([matrix, replace(spare, scales=torch.zeros_like(spare.scales))])
