"""`Loader`: reads the parts of a checkpoint's modules that a rank holds, and quantizes them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from paceline.models.loading.checkpoint import Checkpoint, Window
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.quantize import quantize
from paceline.models.loading.readers import Axis, StackPlace, StoredMatrix, make_up
from paceline.models.loading.shard import Cut, as_slice
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Tensor
from paceline.platforms.weights import (
    QUANTUM,
    Mixed,
    Quantized,
    Weights,
    as_floats,
    format_of,
    join_rows,
    stack_rows,
)

logger = logging.getLogger(__name__)

_MATRIX_TENSORS = ("weight", "qweight", "weight_packed")


@dataclass(frozen=True)
class Loader:
    ops: Ops
    checkpoint: Checkpoint
    weight_format: WeightFormat
    max_len: int  # the most positions in a sequence
    transposed: bool = False  # whether projections are stored as [inputs, outputs]
    constants: dict[object, Tensor] = field(default_factory=dict)  # that several layers share
    _reasons_given: set[str] = field(default_factory=set)  # for widening a matrix

    def has_module(self, name: str) -> bool:
        """Whether it is stored. With dummy weights, none is."""
        return any(self.checkpoint.shape_of(f"{name}.{x}") is not None for x in _MATRIX_TENSORS)

    def has_stack(self, tensor: str) -> bool:
        """Whether `matrices` can read it. With dummy weights, it always can."""
        return any(tensor + suffix in self.checkpoint for suffix in ("", "_blocks", "_packed"))

    def tensor(self, name: str, *shape: int, window: Window = ()) -> torch.Tensor:
        return self.checkpoint.read(name, shape, self.ops.load_device, window=window)

    def stored(self, name: str, outputs: int, inputs: int, window: Window = ()) -> Weights:
        """A router or a table: quantized only if it is stored so, and never in dummy weights."""
        matrix = self._locate(name, (outputs, inputs), window)
        return matrix.read_floats() if self.checkpoint.is_random else self._read(matrix)

    def are_equal(self, first: str, second: str, shape: tuple[int, int], rows: range) -> bool:
        """Whether two modules' matrices have the same values in `rows`."""
        if first == second:
            return True
        window = as_slice(rows), slice(None)
        one, other = (as_floats(self.stored(name, *shape, window)) for name in (first, second))
        return one.equal(other.to(one.dtype))

    def vocabulary(self, name: str, shape: tuple[int, int], rows: range, padded: int) -> Weights:
        """Some `rows` of an embedding or an output head, then zeros up to `padded` rows."""
        located = self._locate(name, shape, (as_slice(rows), slice(None)))
        matrix = self._read(located, is_vocabulary=True)
        return self._shrink(name, _pad(matrix, padded), is_vocabulary=True)

    def matrix(self, outputs: dict[str, int], inputs: int, cut: Cut) -> Weights:
        """A cut of the matrix that stacks the named projections, with so many outputs each."""

        def read(columns: slice) -> Weights:
            parts = self._parts(outputs, inputs, cut, columns)
            return stack_rows(self.in_one_format(next(iter(outputs)), parts))

        return self._shrunk_columns(next(iter(outputs)), read, cut.columns, inputs)

    def mixed_matrix(self, outputs: dict[str, int], inputs: int, cut: Cut) -> Weights | Mixed:
        """As `matrix`, but each projection keeps its format if the platform can multiply so."""
        if self._has_budget and len(outputs) > 1:
            cuts = [(name, Cut((rows,), cut.columns)) for name, rows in cut.by_module(outputs)]
            return join_rows(
                [self.matrix({name: outputs[name]}, inputs, one) for name, one in cuts]
            )
        if self.weight_format.rounding or not self.ops.multiplies_side_by_side:
            return self.matrix(outputs, inputs, cut)
        return join_rows(self._parts(outputs, inputs, cut, as_slice(cut.columns)))

    def matrices(
        self,
        tensor: str,
        shape: tuple[int, int, int],
        wanted: range,
        cut: Cut,
        transposed: bool = False,
    ) -> list[Weights]:
        """A cut of each of the `wanted` ones in a stack of matrices [outputs, inputs].

        `transposed` says that each is stored as [inputs, outputs].
        """

        def read(index: int, columns: slice) -> Weights:
            place = StackPlace(shape[0], index, transposed)
            windows = [(as_slice(rows), columns) for rows in cut.rows]
            return stack_rows(
                [self._read(self._locate(tensor, shape[1:], w, place)) for w in windows]
            )

        return [
            self._shrunk_columns(tensor, partial(read, i), cut.columns, shape[2]) for i in wanted
        ]

    def in_one_format(self, name: str, matrices: Sequence[Weights]) -> list[Weights]:
        """For matrices that one kernel must read. If their formats differ, all are widened."""
        if len(set(map(format_of, matrices))) == 1:
            return list(matrices)
        self._warn_of_widening(name, "it is multiplied together with a matrix of another format")
        return [as_floats(matrix) for matrix in matrices]

    def _locate(
        self, name: str, shape: tuple[int, int], window: Window, stack: StackPlace | None = None
    ) -> StoredMatrix:
        rows, columns = map(Axis.of, shape, window or [slice(None)] * 2)
        return StoredMatrix(self.checkpoint, name, rows, columns, self.ops.load_device, stack)

    def _parts(
        self, outputs: dict[str, int], inputs: int, cut: Cut, columns: slice
    ) -> list[Weights]:
        located = [
            self._locate(name, (outputs[name], inputs), (as_slice(rows), columns))
            for name, rows in cut.by_module(outputs)
        ]
        return [self._read(matrix, transposed=self.transposed) for matrix in located]

    def _read(
        self, matrix: StoredMatrix, *, is_vocabulary: bool = False, transposed: bool = False
    ) -> Weights:
        if self.checkpoint.is_random:
            scheme = self.weight_format.scheme_of(matrix.name, is_vocabulary)
            weights = None if scheme is None else make_up(scheme, matrix)
        else:
            weights = self.weight_format.read(matrix)
        if weights is None:
            return matrix.read_floats(transposed)
        if not isinstance(weights, Quantized):
            reason = f"its groups or inputs are no multiple of {QUANTUM}, or ranks share a group"
            self._warn_of_widening(matrix.name, reason)
        return weights

    def _warn_of_widening(self, name: str, reason: str) -> None:
        if reason not in self._reasons_given:
            self._reasons_given.add(reason)
            logger.warning("%s, and any like it, is widened to floats: %s.", name, reason)

    def _shrunk_columns(
        self, name: str, read: Callable[[slice], Weights], columns: range, inputs: int
    ) -> Weights:
        """Columns that share a scale are rounded together, however the matrix is split."""
        if not self.weight_format.rounding or inputs % QUANTUM:
            return read(as_slice(columns))
        run = inputs if self.weight_format.rounding == "fp8" else QUANTUM
        start, stop = columns.start // run * run, -(-columns.stop // run) * run
        matrix = self._shrink(name, read(slice(start, stop)))
        if len(columns) == stop - start:
            return matrix
        own = slice(columns.start - start, columns.stop - start)
        if isinstance(matrix, Quantized) and run == inputs and not len(columns) % QUANTUM:
            return replace(matrix, values=matrix.values[:, own].contiguous())
        return as_floats(matrix)[:, own]

    @property
    def _has_budget(self) -> bool:
        return self.weight_format.rounding == "int4" and self.ops.rounds_as_it_packs

    def _shrink(self, name: str, matrix: Weights, is_vocabulary: bool = False) -> Weights:
        if (kind := self.weight_format.rounding) is None:
            return matrix
        if self._has_budget:
            return self.weight_format.budget.quantize(as_floats(matrix), name, is_vocabulary)
        return quantize(as_floats(matrix), kind, is_vocabulary=is_vocabulary)


def _pad(matrix: Weights, rows: int) -> Weights:
    count, width = rows - matrix.shape[0], matrix.shape[1]
    if count <= 0:
        return matrix
    if not isinstance(matrix, Quantized):
        return torch.cat([matrix, matrix.new_zeros(count, width)])
    spare, zeros = matrix[matrix.values.new_zeros(count, dtype=torch.int64)], torch.zeros_like
    return stack_rows(
        [matrix, replace(spare, values=zeros(spare.values), scales=zeros(spare.scales))]
    )
