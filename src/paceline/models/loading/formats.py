"""`WeightFormat`: how each of a checkpoint's matrices is stored, and what it becomes as it loads.

Stored tensors say whether a module is quantized, and the config offers the schemes. Dummy weights
and the size estimate have no tensors, so they go by the config's patterns of names.
"""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Generic, TypeVar

from paceline.config import EngineArgs, ModelConfig
from paceline.config.gguf.names import HAS_OTHER_HEAD_ORDER
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.models.loading.checkpoint import HEAD, Naming
from paceline.models.loading.quant_config import REGEX, QuantConfig, read_quant_config
from paceline.models.loading.quantize import ROUNDED_BITS, BitBudget, RoundedKind, rounded_kind
from paceline.models.loading.readers import Scheme, StoredMatrix
from paceline.platforms.weights import Kind, Weights

_Value = TypeVar("_Value")

_STACK = re.compile(r"(.*\bexperts)\.[a-z_]+(\.weight)?")
# vLLM's names for a method's kernels or algorithms, which `quantization` also takes.
_VARIANTS = re.compile(r"^gpt_oss_|_marlin$|(?<=^modelopt)_.*")


@dataclass(frozen=True)
class WeightFormat:
    rounding: RoundedKind | None = None  # what stored floats are quantized to as they load
    stored: QuantConfig | None = None
    naming: Naming = field(default_factory=Naming)  # for the names in `stored`
    budget: BitBudget = field(default_factory=BitBudget)

    @property
    def kinds(self) -> list[Kind]:
        """Of the matrices that a platform will be given."""
        if self.rounding:
            return [self.rounding]
        return list(dict.fromkeys(scheme.kind for scheme in self._schemes))

    def read(self, matrix: StoredMatrix) -> Weights | None:
        """None if it is stored as floats.

        Schemes differ in their tensors' names, types or shapes. The one that the config names for
        the module comes first, and its error stands if no other fits.
        """
        if not self._schemes:
            return None
        matrix.ignore_unused()
        named = self.scheme_of(matrix.name) if len(self._schemes) > 1 else None
        errors = []
        for scheme in sorted(self._schemes, key=lambda one: one != named):
            try:
                if (weights := scheme.reader(scheme, matrix)) is not None:
                    return scheme.marked(weights)
            except ModelLoadError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    def scheme_of(self, name: str, is_vocabulary: bool = False) -> Scheme | None:
        """What the config says of a module or a stack. An embedding must be named to count."""
        if self.stored is None or self._skipped.find(name):
            return None
        is_embedding = is_vocabulary and name != HEAD
        return self._targets.find(name) or (None if is_embedding else self.stored.default)

    def least_bits(self, name: str, float_bits: int, is_vocabulary: bool = False) -> float:
        """What each of a module's weights takes. It errs low, since it can refuse a model."""
        if self.rounding:
            return ROUNDED_BITS[rounded_kind(self.rounding, is_vocabulary)]
        if scheme := self.scheme_of(name, is_vocabulary):
            return scheme.bits
        if not self._schemes or is_vocabulary or self._skipped.find(name):
            return float_bits
        return min(scheme.bits for scheme in self._schemes)  # a pattern may spell it another way

    @cached_property
    def _schemes(self) -> list[Scheme]:
        return self.stored.schemes if self.stored else []

    @cached_property
    def _skipped(self) -> "_Patterns[bool]":
        assert self.stored is not None
        return _Patterns(dict.fromkeys(self.stored.skipped, True), self.stored, self.naming)

    @cached_property
    def _targets(self) -> "_Patterns[Scheme]":
        assert self.stored is not None
        return _Patterns(self.stored.targets, self.stored, self.naming)


def choose_format(config: ModelConfig, args: EngineArgs) -> WeightFormat:
    asked = args.quantization and _VARIANTS.sub("", args.quantization)
    stored = read_quant_config(config)
    if args.enable_lora and config.get(HAS_OTHER_HEAD_ORDER):
        raise ConfigError(
            f"{args.model} has its heads in another order than adapters do, so enable_lora is not "
            "supported. Use the model's safetensors checkpoint."
        )
    if stored is None:
        asked = None if asked == "gguf" and config.files.gguf else asked
        if asked is None or asked in ROUNDED_BITS:
            is_tied = bool(config.get("tie_word_embeddings", True))  # some families' default
            budget = BitBudget(config.size("num_hidden_layers", 1) if asked else 0, is_tied)
            return WeightFormat(asked, budget=budget)  # type: ignore[arg-type]
        raise ConfigError(
            f"quantization {args.quantization!r} needs a checkpoint in that format, but "
            f"{args.model} is not quantized. To quantize it as it loads, use int8, int4 or fp8."
        )
    if asked not in (None, stored.method):
        raise ConfigError(
            f"quantization is {args.quantization!r}, but {args.model} is already quantized, "
            f"with {stored.method}. Leave the option out."
        )
    return WeightFormat(None, stored)


class _Patterns(Generic[_Value]):
    """Values by module. Plain names are hashed, since a config can list every expert's."""

    def __init__(self, values: Mapping[str, _Value], config: QuantConfig, naming: Naming) -> None:
        self._is_exact = config.is_exact
        self._names: dict[str, _Value] = {}
        self._regexes: dict[re.Pattern[str], _Value] = {}
        for pattern, value in values.items():
            for spelling in _spellings(pattern, naming):
                if spelling.startswith(REGEX):
                    self._regexes[re.compile(spelling.removeprefix(REGEX))] = value
                elif re.search(r"[*?\[]", spelling):
                    self._regexes[re.compile(fnmatch.translate(spelling))] = value
                else:
                    self._names[spelling] = value

    def find(self, name: str) -> _Value | None:
        """A stack of experts also goes by the name of its first one, as most configs have it."""
        stack = _STACK.fullmatch(name)
        names = [name, stack[1], f"{stack[1]}.0.down_proj"] if stack else [name]
        if not self._is_exact:
            names = [run for one in names for run in _runs(one)]
        for one in names:
            if one in self._names:
                return self._names[one]
        matches = (value for regex, value in self._regexes.items() if any(map(regex.match, names)))
        return next(matches, None)


def _spellings(pattern: str, naming: Naming) -> Iterator[str]:
    """As the config has it, and with the names that the family's layers declare."""
    yield pattern
    prefix = REGEX if pattern.startswith(REGEX) else ""
    text = pattern.removeprefix(prefix).replace(r"\.", ".").removeprefix("^")
    declared = naming.declared_module(text)
    if not declared.endswith(text):  # more than the root was added
        yield prefix + declared


def _runs(name: str) -> list[str]:
    """Every run of a dotted name's parts, the longest first."""
    parts = name.split(".")
    runs = [".".join(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2)]
    return sorted(runs, key=len, reverse=True)
