"""`ModelConfig`: a model's config.json, checked."""

import math
from dataclasses import dataclass
from typing import Any, Self

from paceline.config.args import EngineArgs
from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError


@dataclass(frozen=True)
class ModelConfig:
    """Families read their own fields; the few that all of paceline needs have names here."""

    files: ModelFiles
    fields: dict[str, Any]

    @classmethod
    def load(cls, args: EngineArgs) -> Self:
        files = ModelFiles(args.model, args.revision, args.download_dir)
        files.require("config.json")
        return cls(files, files.read_json("config.json") | (args.hf_overrides or {}))

    @property
    def model_type(self) -> str:
        return str(self.fields.get("model_type"))

    @property
    def vocab_size(self) -> int:
        return self.size("vocab_size")

    @property
    def context_length(self) -> int:
        return self.size("max_position_embeddings")

    @property
    def dtype(self) -> str:
        """The weights' type as config.json claims it."""
        return str(self.fields.get("dtype") or self.fields.get("torch_dtype") or "float32")

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or value <= 0:
            raise self.bad_field(name, value, "a positive integer")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.bad_field(name, value, "a positive number")
        return float(value)

    def get(self, name: str, default: Any = None) -> Any:
        """A field's value, with null counted as absent."""
        value = self.fields.get(name)
        return default if value is None else value

    def bad_field(self, name: str, value: object, expected: str) -> ModelLoadError:
        found = "is missing" if value is None else f"is {value!r}"
        return ModelLoadError(
            f"In {self.files.model}'s config.json, {name} {found}, but must be {expected}."
        )
