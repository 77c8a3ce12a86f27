"""Reads a checkpoint's quantization config: which schemes it has, and which modules take each."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from paceline.config import ModelConfig
from paceline.models.loading import readers
from paceline.models.loading.checkpoint import HEAD
from paceline.models.loading.gguf_readers import GGUF_SCHEMES
from paceline.models.loading.readers import Scheme
from paceline.platforms.weights import FP4_GROUPS, Kind

MODELOPT_FILE = "hf_quant_config.json"  # older exports have only this
REGEX = "re:"  # begins a pattern that is a regular expression

_INTEGERS: dict[Any, Kind] = {4: "int4", 8: "int8"}
_BYTE_SCHEMES = "dynamic", "static"  # of activations


@dataclass(frozen=True)
class QuantConfig:
    """Its patterns are modules' names as stored, globs, or regular expressions."""

    default: Scheme | None  # for every projection that no pattern matches
    skipped: list[str]  # modules that stay floats
    targets: dict[str, Scheme] = field(default_factory=dict)
    is_exact: bool = False  # otherwise a name also matches a module's children, and its last parts
    method: str = ""

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(filter(None, [self.default, *self.targets.values()])))


def read_quant_config(config: ModelConfig) -> QuantConfig | None:
    """None if the checkpoint is not quantized."""
    settings = config.section("quantization_config")
    method = settings.get("quant_method")
    if isinstance(method, str) and method.startswith("modelopt"):
        method = "modelopt"  # some exports add the algorithm
    names_algorithm = bool({"quant_algo", "quantization"} & set(settings.fields))
    if method in (None, "modelopt") and names_algorithm:
        method = "modelopt"
    elif method in (None, "modelopt") and config.files.probe(MODELOPT_FILE):
        fields = config.files.read_json(MODELOPT_FILE)
        method, settings = "modelopt", replace(config, fields=fields, source=MODELOPT_FILE)
    elif not settings.fields:
        return None
    if not isinstance(method, str) or method not in _METHODS:
        raise settings.bad_field("quant_method", method, f"one of {', '.join(_METHODS)}")
    if method == "fp8":  # DeepSeek V4 states it outside
        settings = settings.with_defaults(expert_dtype=config.get("expert_dtype"))
    return replace(_METHODS[method](settings), method=method)


def _fp8(settings: ModelConfig) -> QuantConfig:
    settings.choice("fmt", "e4m3", "float8_e4m3fn", None)
    has_fp4 = settings.choice("expert_dtype", "fp8", "fp4", None) == "fp4"
    rows, group = _block(settings, "weight_block_size")
    scheme = Scheme("fp8", readers.read_bytes, group, rows, scale_type=torch.float32)
    scheme = replace(scheme, rounds_inputs=settings.get("activation_scheme") in _BYTE_SCHEMES)
    experts = {"experts": Scheme("mxfp4", readers.read_fp4)} if has_fp4 else {}
    return QuantConfig(scheme, _not_converted(settings), experts)


def _mxfp4(settings: ModelConfig) -> QuantConfig:
    experts = {"experts": Scheme("mxfp4", readers.read_fp4_blocks)}
    return QuantConfig(None, _not_converted(settings), experts)


def _gguf(settings: ModelConfig) -> QuantConfig:
    """Only the config that a GGUF file implies has this method. It lists each module's type."""
    modules = settings.section("modules")
    targets = {name: GGUF_SCHEMES[modules.choice(name, *GGUF_SCHEMES)] for name in modules.fields}
    return QuantConfig(None, [], targets, is_exact=True)


def _awq(settings: ModelConfig) -> QuantConfig:
    settings.choice("bits", 4)
    for name in ("version", "format"):
        settings.choice(name, "gemm", "GEMM", None)
    scheme = Scheme(
        "int4", readers.read_awq, _group(settings), has_zeros=True, scale_type=torch.float16
    )
    return QuantConfig(scheme, _not_converted(settings))


def _gptq(settings: ModelConfig) -> QuantConfig:
    """`dynamic` changes the settings of the modules that match each key, or with -: skips them."""
    layout = settings.choice("checkpoint_format", "gptq", "gptq_v2", None)
    reader = readers.read_gptq_v2 if layout == "gptq_v2" else readers.read_gptq

    def scheme(own: ModelConfig) -> Scheme:
        kind, has_zeros = _INTEGERS[own.choice("bits", 4, 8)], not own.get("sym", True)
        return Scheme(kind, reader, _group(own), has_zeros=has_zeros, scale_type=torch.float16)

    default, dynamic = scheme(settings), settings.section("dynamic")
    skipped, targets = [] if settings.get("lm_head") else _not_converted(settings), {}
    for key in dynamic.fields:
        pattern = _checked(settings, "dynamic", REGEX + key.removeprefix("+:").removeprefix("-:"))
        if key.startswith("-:"):
            skipped.append(pattern)
        else:
            targets[pattern] = scheme(settings.with_fields(**dynamic.section(key).fields))
    return QuantConfig(default, skipped, targets)


def _compressed_tensors(settings: ModelConfig) -> QuantConfig:
    settings.choice("format", *_COMPRESSED_FORMATS, "mixed-precision")
    settings.section("sparsity_config").choice("format", "dense", None)
    settings.choice("transform_config", {}, None)
    groups = settings.section("config_groups")
    targets: dict[str, Scheme] = {}
    for group in map(groups.section, groups.fields):
        if group.get("weights") is not None:  # or else it quantizes only activations
            scheme = _compressed_scheme(group, settings.get("format"))
            targets |= dict.fromkeys(_patterns(group, "targets") or ["Linear"], scheme)
    if not targets:
        raise settings.bad_field("config_groups", list(groups.fields), "schemes for weights")
    default = targets.pop("Linear", None)
    return QuantConfig(default, _patterns(settings, "ignore"), targets, is_exact=True)


_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)


def _compressed_scheme(group: ModelConfig, overall: str) -> Scheme:
    weights = group.section("weights")
    layout = group.choice("format", *_COMPRESSED_FORMATS, default=overall)
    has_zeros = not weights.get("symmetric", True)
    if layout == "pack-quantized":
        weights.choice("type", "int")
        kind = _INTEGERS[weights.choice("num_bits", 4, 8)]
        return Scheme(kind, readers.read_packed_integers, _group(weights), has_zeros=has_zeros)
    if (kind := layout.partition("-")[0]) in FP4_GROUPS:
        weights.choice("type", "float")
        weights.choice("num_bits", 4)
        weights.choice("symmetric", True, None)
        weights.choice("group_size", FP4_GROUPS[kind])
        return Scheme(kind, readers.read_fp4)
    weights.choice("num_bits", 8)
    rows, inputs = _block(weights, "block_structure")
    if inputs is None and (inputs := _group(weights)):
        rows = 1
    number = weights.choice("type", "int", "float")
    activations = group.section("input_activations")
    rounds_inputs = (activations.get("type"), activations.get("num_bits")) == (number, 8)
    if number == "int":  # asymmetric activations would lose a bit to a symmetric scale
        rounds_inputs &= bool(activations.get("symmetric", True))
        return Scheme(
            "int8", readers.read_bytes, inputs, rows, has_zeros, rounds_inputs=rounds_inputs
        )
    return Scheme("fp8", readers.read_bytes, inputs, rows, rounds_inputs=rounds_inputs)


_NVFP4 = Scheme("nvfp4", readers.read_fp4)
_FP8 = Scheme("fp8", readers.read_bytes, scale_type=torch.float32)
# By `quant_algo`. Activations are never rounded to 4 bits.
_MODELOPT_SCHEMES = {
    "FP8": replace(_FP8, rounds_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": replace(_FP8, rounds_inputs=True),
    "FP8_PB_WO": replace(_FP8, group=128, block_rows=128),
    "MXFP8": replace(_FP8, group=32, block_rows=1, scale_type=torch.bfloat16),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def _modelopt(settings: ModelConfig) -> QuantConfig:
    """Takes the layout of `quantization_config`, and that of the file of its own."""

    def scheme(own: ModelConfig, *others: str | None) -> Scheme | None:
        found = _MODELOPT_SCHEMES.get(own.choice("quant_algo", *_MODELOPT_SCHEMES, *others))
        if found is _NVFP4:
            own.choice("group_size", FP4_GROUPS["nvfp4"], None)
        return found

    if "quantization" in settings.fields:
        settings = settings.section("quantization")
    elif "quant_algo" not in settings.fields:
        raise settings.bad_field("quant_algo", None, f"given there or in {MODELOPT_FILE}")
    default = scheme(settings, "MIXED_PRECISION", None)  # null: only the KV cache is quantized
    layers = settings.section("quantized_layers")
    if settings.get("quant_algo") == "MIXED_PRECISION" and not layers.fields:
        raise settings.bad_field("quantized_layers", None, "given for MIXED_PRECISION")
    targets = {
        _checked(settings, "quantized_layers", name): one
        for name in layers.fields
        if (one := scheme(layers.section(name)))
    }
    skipped = _patterns(settings, "ignore") + _patterns(settings, "exclude_modules")
    return QuantConfig(default, skipped, targets)


_METHODS: dict[str, Callable[[ModelConfig], QuantConfig]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gguf": _gguf,
}


def _group(settings: ModelConfig) -> int | None:
    """None stands for a whole row."""
    return None if settings.get("group_size", -1) == -1 else settings.size("group_size")


def _block(settings: ModelConfig, name: str) -> tuple[int, int] | tuple[None, None]:
    sizes = settings.integers(name, [])
    if sizes and (len(sizes) != 2 or min(sizes) < 1):
        raise settings.bad_field(name, sizes, "two positive integers")
    return (sizes[0], sizes[1]) if sizes else (None, None)


def _not_converted(settings: ModelConfig) -> list[str]:
    """transformers takes these as regular expressions. Most are names, or work as globs."""
    listed = _patterns(settings, "modules_to_not_convert") + _patterns(settings, "ignored_layers")
    patterns = [
        rf"{REGEX}(?:{one})\b" if re.search(r"[\\(|^$+]", one) else one.replace(".*", "*")
        for one in listed
    ]
    return [HEAD, *(_checked(settings, "modules_to_not_convert", one) for one in patterns)]


def _patterns(settings: ModelConfig, name: str) -> list[str]:
    patterns = settings.get(name, [])
    if not isinstance(patterns, list) or not all(isinstance(one, str) for one in patterns):
        raise settings.bad_field(name, patterns, "a list of modules' names")
    return [_checked(settings, name, one) for one in patterns]


def _checked(settings: ModelConfig, name: str, pattern: str) -> str:
    if pattern.startswith(REGEX):
        try:
            re.compile(pattern.removeprefix(REGEX))
        except re.error as error:
            raise settings.bad_field(name, pattern, f"a regular expression ({error})") from None
    return pattern
