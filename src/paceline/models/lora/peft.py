"""Reads a PEFT adapter's files into the pairs of matrices that it adds to a model's modules."""

import logging
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from paceline import checks
from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError
from paceline.lora.files import CONFIG_FILE, check_unchanged
from paceline.messages import AdapterSpec
from paceline.models.loading.checkpoint import FLOATS, Naming
from paceline.models.loading.weight_files import TensorEntry, list_file

logger = logging.getLogger(__name__)

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_MERGE = "Merge the adapter into the model with PEFT's merge_and_unload, and serve that."
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "bias": "trained biases",
    "lora_bias": "a bias on lora_B",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained token embeddings",
    "layer_replication": "repeated layers",
    "target_parameters": "adapted parameters, such as experts",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# PEFT changes the base model's weights when it loads an adapter that began in these ways.
_BASE_CHANGING_STARTS = ("pissa", "olora", "corda", "loftq", "astra", "lora_ga")


class LowRank(NamedTuple):
    """A module's output grows by x @ a.T @ b.T."""

    a: torch.Tensor  # [rank, inputs]
    b: torch.Tensor  # [outputs, rank], with the scale folded in


Adapter: TypeAlias = dict[str, LowRank]  # by the module's declared name


class PeftReader:
    def __init__(
        self,
        shapes: Mapping[str, tuple[int, int]],
        naming: Naming,
        max_rank: int,
        dtype: torch.dtype,
        tower_modules: Collection[str] = (),
    ) -> None:
        """`shapes` has the outputs and inputs of each module that can be adapted.

        `tower_modules` are those of an image encoder that runs. It takes no adapter.
        """
        self._tower_modules = tower_modules
        self._shapes, self._naming, self._max_rank, self._dtype = shapes, naming, max_rank, dtype

    def read(self, spec: AdapterSpec) -> Adapter:
        check_unchanged(spec)
        settings, path = _Settings(Path(spec.config_path)), Path(spec.weights_path)
        halves: dict[str, dict[str, TensorEntry]] = {}
        tensors = list_file(path)
        for name, entry in tensors.items():
            if any(part in name for part in self._naming.foreign):
                continue
            match = _TENSOR.fullmatch(name)
            if match is None or self._naming.declared_module(match[1]) not in self._shapes:
                kinds = dict.fromkeys(module.rpartition(".")[2] for module in self._shapes)
                raise ModelLoadError(
                    f"The tensor {name} in {path} cannot be applied: only this model's "
                    f"{', '.join(kinds)} can be adapted, outside experts. {_MERGE}"
                )
            halves.setdefault(match[1], {})[match[2]] = entry
        if not halves:
            raise ModelLoadError(f"{path} holds no LoRA tensors for this model. Save it again.")
        adapter = {
            self._naming.declared_module(module): self._pair(module, entries, settings, path)
            for module, entries in halves.items()
        }
        if any(map(self._changes_tower, tensors, tensors.values())):
            logger.warning(
                "The adapter %r also adapts the image encoder. That part is not applied, so "
                "replies about images differ from PEFT's. %s",
                spec.name,
                _MERGE,
            )
        check_unchanged(spec)
        return adapter

    def _changes_tower(self, name: str, entry: TensorEntry) -> bool:
        """Training on text alone leaves the encoder's B matrices at zero."""
        match = _TENSOR.fullmatch(name)
        if match is None or match[2] != "B" or entry.dtype not in FLOATS:
            return False
        module = self._naming.declared_module(match[1])
        return module in self._tower_modules and bool(entry.read().any())

    def _pair(
        self, module: str, entries: dict[str, TensorEntry], settings: "_Settings", path: Path
    ) -> LowRank:
        outputs, inputs = self._shapes[self._naming.declared_module(module)]
        rank, scale = settings.rank_and_scale(module)
        if rank > self._max_rank:
            raise ModelLoadError(
                f"Its rank is {rank} for {module}, but max_lora_rank is {self._max_rank}. Raise it."
            )

        def half(letter: str, shape: tuple[int, int], factor: float) -> torch.Tensor:
            tensor = f"The tensor {module}.lora_{letter}.weight"
            if (entry := entries.get(letter)) is None:
                raise ModelLoadError(f"{tensor} is missing from {path}. Save the adapter again.")
            if entry.shape != shape or entry.dtype not in FLOATS:
                raise ModelLoadError(
                    f"{tensor} in {path} is {entry.dtype} {list(entry.shape)}, but the model and "
                    f"{CONFIG_FILE} call for floats of shape {list(shape)}. "
                    "Check that the adapter was trained on this model."
                )
            values = (entry.read().float() * factor).to(self._dtype)  # a copy, rounded only once
            if not values.isfinite().all():  # it would spoil other adapters' results too
                raise ModelLoadError(
                    f"{tensor} in {path} has values that are not finite in {self._dtype}. "
                    "Use an earlier checkpoint, or a wider dtype."
                )
            return values

        return LowRank(half("A", (rank, inputs), 1), half("B", (outputs, rank), scale))


class _Settings:
    """adapter_config.json."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fields = fields = ModelFiles(str(path.parent)).read_json(path.name)
        if fields.get("peft_type", "LORA") != "LORA":
            raise self._wrong("peft_type", fields["peft_type"], "'LORA'")
        for name, feature in _UNSUPPORTED.items():
            if fields.get(name) and fields[name] != "none":
                raise self._unsupported(name, feature)
        if str(fields.get("init_lora_weights")).startswith(_BASE_CHANGING_STARTS):
            raise self._unsupported("init_lora_weights", "changed base weights")

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._for_module(module, "rank_pattern", "r")
        alpha = self._for_module(module, "alpha_pattern", "lora_alpha")
        if not checks.is_integer(rank) or rank < 1:
            raise self._wrong("r", rank, "a positive integer")
        if not checks.is_number(alpha) or not abs(alpha) < checks.FLOAT32_MAX:
            raise self._wrong("lora_alpha", alpha, "a finite number")
        divisor = min(rank, checks.INT64_MAX)
        return rank, alpha / (math.sqrt(divisor) if self._fields.get("use_rslora") else divisor)

    def _for_module(self, module: str, patterns_field: str, usual_field: str) -> Any:
        """As in PEFT, the first pattern that matches the end of the name counts."""
        patterns = self._fields.get(patterns_field) or {}
        try:
            for pattern, value in patterns.items():
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return value
        except (AttributeError, re.error, OverflowError, RecursionError):
            raise self._wrong(patterns_field, patterns, "an object with regexes as keys") from None
        return self._fields.get(usual_field)

    def _wrong(self, name: str, value: object, expected: str) -> ModelLoadError:
        shown = checks.shown(value)
        return ModelLoadError(f"In {self._path}, {name} is {shown}, but must be {expected}.")

    def _unsupported(self, name: str, feature: str) -> ModelLoadError:
        return ModelLoadError(
            f"In {self._path}, {name} is {checks.shown(self._fields[name])}: that asks for "
            f"{feature}, which is not supported. {_MERGE}"
        )
