"""Reads a matrix from the tensors of a quantized checkpoint, in each producer's layout.

A reader gives None if the tensor that marks its layout is absent. Scales for activations are not
read: a platform that rounds them finds the scales as it goes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from paceline.exceptions import ModelLoadError
from paceline.models.loading.checkpoint import FLOATS, Checkpoint
from paceline.platforms.ggml import GGML_GROUPS, GgmlMatrix
from paceline.platforms.weights import FP4_GROUPS, QUANTUM, Kind, Quantized, Weights, powers_of_two

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns
_EXPONENTS = ("U8", "F8_E8M0")  # the types of scales that are powers of two
_UNUSED = (
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "weight_shape",
)


@dataclass(frozen=True)
class Scheme:
    """How one of a checkpoint's matrices is quantized."""

    kind: Kind
    reader: Callable[["Scheme", "StoredMatrix"], Weights | None]
    group: int | None = None  # inputs that share a scale. None: all of a row's.
    block_rows: int | None = None  # rows that share it. None: one or all, as the tensor shows.
    has_zeros: bool = False
    scale_type: torch.dtype | None = None  # for dummy weights. None: the checkpoint's own.
    rounds_inputs: bool = False  # see `Quantized`

    def marked(self, weights: Weights) -> Weights:
        if self.rounds_inputs and isinstance(weights, Quantized):
            return replace(weights, rounds_inputs=True)
        return weights

    @property
    def bits(self) -> float:
        """The fewest that a weight takes in memory, with its share of the scales."""
        if size := GGML_GROUPS.get(self.kind):
            return 8 * size.bytes / size.weights
        if self.kind in FP4_GROUPS:
            return 4 + 8 / FP4_GROUPS[self.kind]
        return (4 if self.kind == "int4" else 8) + (16 / self.group if self.group else 0)


@dataclass(frozen=True)
class Axis:
    """Its size, and the run of it that is wanted."""

    size: int
    start: int
    stop: int

    @classmethod
    def of(cls, size: int, wanted: slice = slice(None)) -> "Axis":
        return cls(size, *wanted.indices(size)[:2])

    @property
    def count(self) -> int:
        return self.stop - self.start

    @property
    def wanted(self) -> slice:
        return slice(self.start, self.stop)

    def per(self, run: int) -> "Axis":
        """The axis that has an element for each `run` of this one's."""
        return Axis(-(-self.size // run), self.start // run, -(-self.stop // run))

    def times(self, run: int) -> "Axis":
        """The axis that has `run` elements for each of this one's."""
        return Axis(self.size * run, self.start * run, self.stop * run)

    def whole_runs(self, run: int) -> "Axis":
        """With all of each run that the wanted part touches."""
        runs = self.per(run)
        return Axis(self.size, runs.start * run, min(runs.stop * run, self.size))

    def owners(self, run: int, device: torch.device) -> torch.Tensor:
        """For each wanted element, which of those wanted from `per(run)` stands for it."""
        return torch.arange(self.start, self.stop, device=device) // run - self.start // run


class StackPlace(NamedTuple):
    """Of one matrix in tensors that hold every expert's."""

    height: int  # the number of matrices
    number: int
    transposed: bool  # whether the axes after the first are [inputs, outputs]


@dataclass(frozen=True)
class StoredMatrix:
    """One projection's tensors, of which only some rows and columns may be wanted."""

    checkpoint: Checkpoint
    name: str  # of a module, or of a stack's tensor
    rows: Axis
    columns: Axis
    device: torch.device
    stack: StackPlace | None = None

    def name_of(self, part: str) -> str:
        if self.stack is None:
            return f"{self.name}.{part}"
        # Beside a stack `up`, weight_scale is named `up_weight_scale` or `up_scale`.
        long, short = f"{self.name}_{part}", self.name + part.removeprefix("weight")
        is_short = part.startswith("weight") and self.checkpoint.shape_of(long) is None
        return short if is_short else long

    def has(self, part: str) -> bool:
        return self.name_of(part) in self.checkpoint

    def shape_of(self, part: str) -> tuple[int, ...]:
        """Of this matrix's share of a tensor that is there."""
        shape = self.checkpoint.shape_of(self.name_of(part)) or ()
        if self.stack is None or shape[:1] != (self.stack.height,):
            return shape
        return shape[:0:-1] if self.stack.transposed else shape[1:]

    def read(self, part: str, *axes: Axis, types: tuple[str, ...] = FLOATS) -> torch.Tensor:
        name, stack = self.name_of(part), self.stack
        if stack and self.checkpoint.shape_of(name) in {(), (1,)} - {(stack.height,)}:
            stack = None  # one number for every expert
        if stack:
            own = Axis(stack.height, stack.number, stack.number + 1)
            axes = own, *(axes[::-1] if stack.transposed else axes)
        shape, window = tuple(axis.size for axis in axes), tuple(axis.wanted for axis in axes)
        tensor = self.checkpoint.read(name, shape, self.device, types, window)
        if stack is None:
            return tensor
        return tensor[0].t() if stack.transposed else tensor[0]

    def read_floats(self, transposed: bool = False) -> torch.Tensor:
        if transposed:
            return self.read("weight", self.columns, self.rows).T
        return self.read("weight", self.rows, self.columns)

    def read_grid(
        self, part: str, down: Axis, across: Axis, types: tuple[str, ...] = FLOATS
    ) -> torch.Tensor:
        """As `read`, for a tensor that may have more or fewer axes of size 1."""
        stored, grid = self.shape_of(part), (down.size, across.size)
        if stored == grid or [n for n in stored if n > 1] != [n for n in grid if n > 1]:
            return self.read(part, down, across, types=types)
        whole = self.read(part, *map(Axis.of, stored), types=types)
        return whole.reshape(grid)[down.wanted, across.wanted]

    def unpack(
        self, part: str, *axes: Axis, bits: int, along: int, places: list[int] | None = None
    ) -> torch.Tensor:
        """Unsigned fields, which int32 words hold with the low bits first, or else at `places`."""
        packed, per_word = axes[along], 32 // bits
        stored = [packed.per(per_word) if i == along else axis for i, axis in enumerate(axes)]
        words = self.read(part, *stored, types=("I32",)).movedim(along, -1)
        fields = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        if bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], dim=-1).flatten(-2)
        if places is not None:
            fields = fields.reshape(len(fields), -1, per_word)[..., places].flatten(1)
        return fields.narrow(1, packed.start % per_word, packed.count).movedim(-1, along)

    def assemble(
        self,
        kind: Kind,
        values: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        group: int,
        block_rows: int = 1,
    ) -> Weights:
        """Groups are made equal; ones that the kernels cannot take are widened to floats."""
        wanted = self.columns
        is_one_group = wanted.per(group).count == 1
        step = wanted.count if is_one_group else math.gcd(group, wanted.start, wanted.stop)
        columns = wanted.owners(group, self.device)[::step]
        zeros = None if zeros is None or not zeros.any() else zeros[:, columns]
        run = math.gcd(block_rows, self.rows.start, self.rows.stop)
        matrix = Quantized(kind, values.contiguous(), scales[:, columns], zeros, block_rows=run)
        return matrix.dequantize() if step % QUANTUM else matrix

    def assemble_fp4(
        self, kind: Kind, values: torch.Tensor, scales: torch.Tensor, factor: torch.Tensor | None
    ) -> Weights:
        """From the whole groups that cover the wanted columns. `factor` is one number."""
        factors = None if factor is None else factor.float().reshape(1).repeat(self.rows.count)
        matrix = Quantized(kind, values.contiguous(), scales.contiguous(), None, factors)
        return self.own_columns(matrix)

    def own_columns(self, groups: Quantized) -> Weights:
        """From the whole groups that cover the wanted columns. A cut through one widens them."""
        skipped, count = self.columns.start % groups.group_size, self.columns.count
        if groups.shape[1] == count and not count % QUANTUM:
            return groups
        return groups.dequantize()[:, skipped : skipped + count]

    def ignore_unused(self) -> None:
        for part in _UNUSED:
            self.checkpoint.ignore(self.name_of(part))


def read_bytes(scheme: Scheme, matrix: StoredMatrix) -> Weights | None:
    """A byte a weight, with a scale for the tensor, for each row, or for each block."""
    part = "weight_scale_inv" if matrix.has("weight_scale_inv") else "weight_scale"
    if not matrix.has(part):
        return None
    n, k, stored = matrix.rows, matrix.columns, matrix.shape_of(part)
    values = matrix.read("weight", n, k, types=("F8_E4M3" if scheme.kind == "fp8" else "I8",))
    group = scheme.group or k.size
    rows = scheme.block_rows or (1 if math.prod(stored) == n.size else n.size)
    down, owners = n.per(rows), n.owners(rows, matrix.device)
    half, per_half = n.size // 2, -(-(n.size // 2) // rows)
    if matrix.stack and down.size != 2 * per_half and stored[:1] == (2 * per_half,):
        # Gate and up were quantized apart and then joined, so each begins a block.
        wanted = torch.arange(n.start, n.stop, device=matrix.device)
        down, owners = Axis.of(2 * per_half), wanted // half * per_half + wanted % half // rows
        rows = math.gcd(rows, half)

    scales = matrix.read_grid(part, down, k.per(group), (*FLOATS, *_EXPONENTS))
    if scales.element_size() == 1:  # bfloat16 holds every power of two
        scales = powers_of_two(scales.view(torch.uint8)).bfloat16()
    zeros = None
    if scheme.kind == "int8" and matrix.has("weight_zero_point"):
        zeros = matrix.read_grid("weight_zero_point", down, k.per(group), ("I8",))[owners]
    return matrix.assemble(scheme.kind, values, scales[owners], zeros, group, rows)


def read_fp4(scheme: Scheme, matrix: StoredMatrix) -> Weights | None:
    """ModelOpt's `weight`, or compressed-tensors' `weight_packed`.

    The first multiplies by its global scale, and the second divides.
    """
    if not matrix.has("weight_scale"):
        return None
    kind, n, one = scheme.kind, matrix.rows, Axis.of(1)
    k, is_packed = matrix.columns.whole_runs(FP4_GROUPS[kind]), matrix.has("weight_packed")
    part = "weight_packed" if is_packed else "weight"
    values = matrix.read(part, n, k.per(2), types=("U8", "I8")).view(torch.uint8)
    types = _EXPONENTS if kind == "mxfp4" else ("F8_E4M3",)
    scales = matrix.read("weight_scale", n, k.per(FP4_GROUPS[kind]), types=types)
    if kind == "mxfp4":
        return matrix.assemble_fp4(kind, values, scales.view(torch.uint8), None)
    factor = matrix.read_grid("weight_global_scale" if is_packed else "weight_scale_2", one, one)
    return matrix.assemble_fp4(kind, values, scales, 1 / factor.float() if is_packed else factor)


def read_fp4_blocks(scheme: Scheme, matrix: StoredMatrix) -> Weights | None:
    """gpt-oss's MXFP4: 16 bytes for each group, and outputs first however floats are stored."""
    if matrix.stack is None or not matrix.has("blocks"):
        return None
    matrix = replace(matrix, stack=matrix.stack._replace(transposed=False))
    n, groups = matrix.rows, matrix.columns.per(FP4_GROUPS["mxfp4"])
    values = matrix.read("blocks", n, groups, Axis.of(16), types=("U8",)).flatten(1)
    scales = matrix.read("scales", n, groups, types=_EXPONENTS).view(torch.uint8)
    return matrix.assemble_fp4("mxfp4", values, scales, None)


def read_awq(scheme: Scheme, matrix: StoredMatrix) -> Weights | None:
    if not matrix.has("qweight"):
        return None
    n, k, group = matrix.rows, matrix.columns, scheme.group or matrix.columns.size

    def columns(part: str, rows: Axis) -> torch.Tensor:
        return _signed(matrix.unpack(part, rows, n, bits=4, along=1, places=_AWQ_PLACES), 4).T

    scales = matrix.read("scales", k.per(group), n).T
    zeros = columns("qzeros", k.per(group))
    return matrix.assemble("int4", columns("qweight", k), scales, zeros, group)


def read_gptq(scheme: Scheme, matrix: StoredMatrix, zeros_less_one: bool = True) -> Weights | None:
    if not matrix.has("qweight"):
        return None
    n, k, group = matrix.rows, matrix.columns, scheme.group or matrix.columns.size
    bits = 4 if scheme.kind == "int4" else 8
    _refuse_reordered(matrix, "g_idx", group)
    values = matrix.unpack("qweight", k, n, bits=bits, along=0).T
    scales = matrix.read("scales", k.per(group), n).T
    zeros = matrix.unpack("qzeros", k.per(group), n, bits=bits, along=1).T
    zeros = _signed((zeros + zeros_less_one) & (2**bits - 1), bits)
    return matrix.assemble(scheme.kind, _signed(values, bits), scales, zeros, group)


def read_gptq_v2(scheme: Scheme, matrix: StoredMatrix) -> Weights | None:
    return read_gptq(scheme, matrix, zeros_less_one=False)


def read_packed_integers(scheme: Scheme, matrix: StoredMatrix) -> Weights | None:
    if not matrix.has("weight_packed"):
        return None
    n, k, group = matrix.rows, matrix.columns, scheme.group or matrix.columns.size
    bits = 4 if scheme.kind == "int4" else 8
    _refuse_reordered(matrix, "weight_g_idx", group)
    values = _signed(matrix.unpack("weight_packed", n, k, bits=bits, along=1), bits)
    scales, zeros = matrix.read("weight_scale", n, k.per(group)), None
    if matrix.has("weight_zero_point"):
        fields = matrix.unpack("weight_zero_point", n, k.per(group), bits=bits, along=0)
        zeros = _signed(fields, bits)
    return matrix.assemble(scheme.kind, values, scales, zeros, group)


def make_up(scheme: Scheme, matrix: StoredMatrix) -> Weights:
    """Dummy weights in a scheme, with a deviation of about 0.02. Any bits are valid values."""
    kind, n, k = scheme.kind, matrix.rows, matrix.columns
    if size := GGML_GROUPS.get(kind):
        rows = matrix.read("weight", n, k.per(size.weights).times(size.bytes), types=("U8",))
        return matrix.own_columns(GgmlMatrix.of_noise(kind, rows))
    if kind in FP4_GROUPS:  # whose values have a deviation of 2.9
        k = k.whole_runs(FP4_GROUPS[kind])
        values = matrix.read("weight", n, k.per(2), types=("U8",))
        bits = matrix.read("weight_scale", n, k.per(FP4_GROUPS[kind]), types=("U8",))
        if kind == "mxfp4":
            return matrix.assemble_fp4(kind, values, (bits & 1) + 119, None)
        scales = (bits & 7 | 0x70).view(torch.float8_e4m3fn)  # from 128 to 240
        return matrix.assemble_fp4(kind, values, scales, torch.tensor(4e-5, device=matrix.device))
    group, values = scheme.group or k.size, matrix.read("weight", n, k, types=("U8",))
    if kind == "fp8":  # from 2 to 30, of either sign
        values, deviation = (values & 0x9F | 0x40).view(torch.float8_e4m3fn), 13.0
    else:
        values, deviation = values.view(torch.int8), 74.0
        if kind == "int4":
            values, deviation = values >> 4, deviation / 16
    run = scheme.block_rows or 1
    scales = matrix.read("weight_scale", n.per(run), k.per(group))
    scales = scales if run == 1 else scales[n.owners(run, matrix.device)]
    scales = (scales.float() / deviation).to(scheme.scale_type or scales.dtype)
    zeros = None
    if scheme.has_zeros:
        zeros = matrix.read("weight_zero_point", n, k.per(group), types=("U8",))
        zeros = zeros.view(torch.int8) >> 6
    return scheme.marked(matrix.assemble(kind, values, scales, zeros, group, run))


def _signed(fields: torch.Tensor, bits: int) -> torch.Tensor:
    return (fields - (1 << bits - 1)).view(torch.int8)


def _refuse_reordered(matrix: StoredMatrix, part: str, group: int) -> None:
    if matrix.has(part):
        k = matrix.columns
        groups = matrix.read(part, k, types=("I32", "I64"))
        if (groups != torch.arange(k.start, k.stop, device=matrix.device) // group).any():
            raise ModelLoadError(
                f"{matrix.name_of(part)} scatters each group over the inputs (desc_act, or "
                "actorder 'group'), which is not supported. Use a checkpoint quantized without it."
            )
