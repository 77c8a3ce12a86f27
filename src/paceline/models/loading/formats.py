"""Reads the matrices of quantized checkpoints into the one form that platforms take.

Which modules are quantized is told by the tensors that they have. Only weights are: scales for
activations and for the KV cache are not read.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import torch

from paceline.config import EngineArgs, ModelConfig
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.models.loading.checkpoint import FLOATS, Checkpoint, Window
from paceline.platforms.weights import QUANTUM, Quantized, Weights

Kind: TypeAlias = Literal["int4", "int8", "fp8"]

_INTEGERS: dict[Any, Kind] = {4: "int4", 8: "int8"}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns
_UNUSED = ("input_scale", "input_zero_point", "weight_shape")


@dataclass(frozen=True)
class _Module:
    """One projection's tensors, of which only some rows and columns may be wanted."""

    checkpoint: Checkpoint
    name: str
    rows: "_Axis"
    columns: "_Axis"
    device: torch.device

    def shape_of(self, part: str) -> tuple[int, ...] | None:
        return self.checkpoint.shape_of(f"{self.name}.{part}")

    def read(self, part: str, *axes: "_Axis", types: tuple[str, ...] = FLOATS) -> torch.Tensor:
        shape = tuple(axis.size for axis in axes)
        window = tuple(slice(axis.start, axis.stop) for axis in axes)
        return self.checkpoint.read(f"{self.name}.{part}", shape, self.device, types, window)

    def unpack(
        self, part: str, *axes: "_Axis", bits: int, along: int, places: list[int] | None = None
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
        self, kind: Kind, values: torch.Tensor, scales: torch.Tensor, zeros: Any, group: int
    ) -> Weights:
        """Groups are made equal; ones that the kernels cannot take are widened to floats."""
        wanted = self.columns
        is_one_group = wanted.per(group).count == 1
        step = wanted.count if is_one_group else math.gcd(group, wanted.start, wanted.stop)
        columns = wanted.owners(group, self.device)[::step]
        zeros = None if zeros is None or not zeros.any() else zeros[:, columns]
        matrix = Quantized(kind, values.contiguous(), scales[:, columns], zeros)
        return matrix.dequantize() if step % QUANTUM else matrix


@dataclass(frozen=True)
class _Axis:
    """Its size, and the run of it that is wanted."""

    size: int
    start: int
    stop: int

    @property
    def count(self) -> int:
        return self.stop - self.start

    def per(self, run: int) -> "_Axis":
        """The axis that has an element for each `run` of this one's."""
        return _Axis(-(-self.size // run), self.start // run, -(-self.stop // run))

    def owners(self, run: int, device: torch.device) -> torch.Tensor:
        """For each wanted element, which of those wanted from `per(run)` stands for it."""
        return torch.arange(self.start, self.stop, device=device) // run - self.start // run


@dataclass(frozen=True)
class WeightFormat:
    """How a checkpoint's matrices are stored, and what they become as they load."""

    kind: Kind | None = None
    reader: Callable[[_Module], Weights | None] | None = None  # None: they are stored as floats

    def read(
        self,
        checkpoint: Checkpoint,
        name: str,
        shape: tuple[int, int],
        device: torch.device,
        window: Window = (),
    ) -> Weights | None:
        """None if the module is stored as plain floats."""
        if self.reader is None:
            return None
        for part in _UNUSED:
            checkpoint.ignore(f"{name}.{part}")
        rows, columns = (
            _Axis(size, *part.indices(size)[:2])
            for size, part in zip(shape, window or [slice(None)] * 2, strict=True)
        )
        return self.reader(_Module(checkpoint, name, rows, columns, device))


def choose_format(config: ModelConfig, args: EngineArgs) -> WeightFormat:
    asked = args.quantization and args.quantization.removesuffix("_marlin")
    settings = config.section("quantization_config")
    method = settings.get("quant_method")
    if not settings.fields:
        if asked in (None, "int4", "int8", "fp8"):
            return WeightFormat(asked)  # type: ignore[arg-type]
        raise ConfigError(
            f"quantization {args.quantization!r} needs a checkpoint in that format, but "
            f"{args.model} is not quantized. To quantize it as it loads, use int8, int4 or fp8."
        )
    if not isinstance(method, str) or method not in _METHODS:
        raise settings.bad_field("quant_method", method, f"one of {', '.join(_METHODS)}")
    if asked not in (None, method):
        raise ConfigError(
            f"quantization is {args.quantization!r}, but {args.model} is already quantized, "
            f"with {method}. Leave the option out."
        )
    reader, kind = _METHODS[method](settings)
    return WeightFormat(kind, None if args.load_format == "dummy" else reader)


_Method: TypeAlias = tuple[Callable[[_Module], Weights | None], Kind]


def _fp8(settings: ModelConfig) -> _Method:
    return partial(_read_bytes, "fp8", _block(settings, "weight_block_size")), "fp8"


def _awq(settings: ModelConfig) -> _Method:
    _require(settings, "bits", 4)
    for name in ("version", "format"):
        _require(settings, name, "gemm", "GEMM", None)
    return partial(_read_awq, _group(settings)), "int4"


def _gptq(settings: ModelConfig) -> _Method:
    bits = _require(settings, "bits", 4, 8)
    layout = _require(settings, "checkpoint_format", "gptq", "gptq_v2", None)
    return partial(_read_gptq, bits, _group(settings), layout != "gptq_v2"), _INTEGERS[bits]


def _compressed_tensors(settings: ModelConfig) -> _Method:
    formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
    is_packed = _require(settings, "format", *formats) == "pack-quantized"
    _require(settings.section("sparsity_config"), "format", "dense", None)
    _require(settings, "transform_config", {}, None)
    groups = settings.section("config_groups")
    schemes = [groups.section(name).section("weights") for name in groups.fields]
    shared = "type", "num_bits", "group_size", "block_structure"
    if len({str([scheme.get(name) for name in shared]) for scheme in schemes}) != 1:
        raise settings.bad_field("config_groups", list(groups.fields), "one scheme for all weights")
    scheme = schemes[0]
    if is_packed:
        _require(scheme, "type", "int")
        bits = _require(scheme, "num_bits", 4, 8)
        return partial(_read_packed, bits, _group(scheme)), _INTEGERS[bits]
    _require(scheme, "num_bits", 8)
    kind: Kind = "fp8" if _require(scheme, "type", "int", "float") == "float" else "int8"
    block = _block(scheme, "block_structure") or ((1, g) if (g := _group(scheme)) else None)
    return partial(_read_bytes, kind, block), kind


_METHODS = {"fp8": _fp8, "awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors}


def _require(settings: ModelConfig, name: str, *choices: Any) -> Any:
    if (value := settings.get(name)) not in choices:
        expected = " or ".join(repr(choice) for choice in choices if choice is not None)
        raise settings.bad_field(name, value, expected)
    return value


def _group(settings: ModelConfig) -> int | None:
    """None stands for a whole row."""
    return None if settings.get("group_size", -1) == -1 else settings.size("group_size")


def _block(settings: ModelConfig, name: str) -> tuple[int, int] | None:
    sizes = settings.integers(name, [])
    if sizes and (len(sizes) != 2 or min(sizes) < 1):
        raise settings.bad_field(name, sizes, "two positive integers")
    return (sizes[0], sizes[1]) if sizes else None


def _signed(fields: torch.Tensor, bits: int) -> torch.Tensor:
    return (fields - (1 << bits - 1)).view(torch.int8)


def _read_bytes(kind: Kind, block: tuple[int, int] | None, module: _Module) -> Weights | None:
    """A byte a weight, with a scale for the tensor, for each row, or for each block."""
    part = "weight_scale" if module.shape_of("weight_scale_inv") is None else "weight_scale_inv"
    if (stored := module.shape_of(part)) is None:
        return None
    n, k = module.rows, module.columns
    values = module.read("weight", n, k, types=("F8_E4M3" if kind == "fp8" else "I8",))
    rows, group = block or (n.size if math.prod(stored) == 1 else 1, k.size)
    down, across = n.per(rows), k.per(group)

    def by_row(part: str, types: tuple[str, ...]) -> torch.Tensor:
        if len(stored) < 2 and math.prod(stored) == down.size * across.size:  # stored flat
            flat = module.read(part, *(_Axis(size, 0, size) for size in stored), types=types)
            grid = flat.reshape(down.size, -1)[down.start : down.stop, across.start : across.stop]
        else:
            grid = module.read(part, down, across, types=types)
        return grid[n.owners(rows, module.device)]

    has_zeros = kind == "int8" and module.shape_of("weight_zero_point") is not None
    scales = by_row(part, FLOATS)
    zeros = by_row("weight_zero_point", ("I8",)) if has_zeros else None
    return module.assemble(kind, values, scales, zeros, group)


def _read_awq(group: int | None, module: _Module) -> Weights | None:
    if module.shape_of("qweight") is None:
        return None
    n, k, group = module.rows, module.columns, group or module.columns.size

    def columns(part: str, rows: _Axis) -> torch.Tensor:
        return _signed(module.unpack(part, rows, n, bits=4, along=1, places=_AWQ_PLACES), 4).T

    scales = module.read("scales", k.per(group), n).T
    zeros = columns("qzeros", k.per(group))
    return module.assemble("int4", columns("qweight", k), scales, zeros, group)


def _read_gptq(
    bits: int, group: int | None, zeros_less_one: bool, module: _Module
) -> Weights | None:
    if module.shape_of("qweight") is None:
        return None
    n, k, group = module.rows, module.columns, group or module.columns.size
    _refuse_reordered(module, "g_idx", group)
    values = module.unpack("qweight", k, n, bits=bits, along=0).T
    scales = module.read("scales", k.per(group), n).T
    zeros = module.unpack("qzeros", k.per(group), n, bits=bits, along=1).T
    zeros = _signed((zeros + zeros_less_one) & (2**bits - 1), bits)
    return module.assemble(_INTEGERS[bits], _signed(values, bits), scales, zeros, group)


def _read_packed(bits: int, group: int | None, module: _Module) -> Weights | None:
    if module.shape_of("weight_packed") is None:
        return None
    n, k, group = module.rows, module.columns, group or module.columns.size
    _refuse_reordered(module, "weight_g_idx", group)
    values = _signed(module.unpack("weight_packed", n, k, bits=bits, along=1), bits)
    scales, zeros = module.read("weight_scale", n, k.per(group)), None
    if module.shape_of("weight_zero_point") is not None:
        fields = module.unpack("weight_zero_point", n, k.per(group), bits=bits, along=0)
        zeros = _signed(fields, bits)
    return module.assemble(_INTEGERS[bits], values, scales, zeros, group)


def _refuse_reordered(module: _Module, part: str, group: int) -> None:
    if module.shape_of(part) is not None:
        k = module.columns
        groups = module.read(part, k, types=("I32", "I64"))
        if (groups != torch.arange(k.start, k.stop, device=module.device) // group).any():
            raise ModelLoadError(
                f"{module.name}.{part} scatters each group over the inputs (desc_act, or actorder "
                "'group'), which is not supported. Use a checkpoint quantized without that."
            )
