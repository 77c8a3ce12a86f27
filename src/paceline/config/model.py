"""`ModelConfig`: a model's config.json, checked."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from paceline.config.args import EngineArgs
from paceline.config.files import ModelFiles
from paceline.exceptions import ModelLoadError

_OTHER_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "max_seq_len": "max_position_embeddings",
}
# Published configs leave out what equals transformers' defaults, even these two.
_UNSTATED = {"gemma3": {"vocab_size": 262208, "max_position_embeddings": 131072}}


@dataclass(frozen=True)
class ModelConfig:
    """Families read their own fields; the few that all of paceline needs have names here."""

    files: ModelFiles
    fields: dict[str, Any]

    @classmethod
    def load(cls, args: EngineArgs) -> Self:
        """The fields of a multimodal model's text tower are brought to the top."""
        files, overrides = (
            ModelFiles(args.model, args.revision, args.download_dir),
            args.hf_overrides,
        )
        files.require("config.json")
        stored = cls(files, files.read_json("config.json"))
        text = stored.section("text_config").fields.items()
        outer = "model_type", "architectures"
        inner = {name: value for name, value in text if value is not None and name not in outer}
        config = cls(files, stored.fields | inner | (overrides or {}))
        renamed = {new: config.get(old) for old, new in _OTHER_NAMES.items() if config.get(old)}
        return config.with_defaults(**renamed | _UNSTATED.get(config.model_type, {}))

    @property
    def model_type(self) -> str:
        return str(self.fields.get("model_type"))

    @property
    def architectures(self) -> list[str]:
        named = self.get("architectures", [])
        return [str(name) for name in named] if isinstance(named, list) else [str(named)]

    @property
    def vocab_size(self) -> int:
        return self.size("vocab_size")

    @property
    def context_length(self) -> int:
        """The most positions that the model was made for."""
        rope, length = self.rope, self.size("max_position_embeddings")
        if rope.get("rope_type") == "yarn":
            return max(length, int(rope.original_context_length * rope.number("factor", 1)))
        return length

    @property
    def default_context_length(self) -> int:
        """LongRoPE's long setting changes short prompts' results too, so it has to be asked for."""
        if self.rope.get("rope_type") == "longrope":
            return min(self.rope.original_context_length, self.context_length)
        return self.context_length

    @property
    def original_context_length(self) -> int:
        return self.size("original_max_position_embeddings", self.get("max_position_embeddings"))

    @property
    def rope(self) -> Self:
        """With the rotary settings at the top: transformers 4 and 5 keep them in other places."""
        newer, older = self.section("rope_parameters"), self.section("rope_scaling")
        scaling = older if older.fields else newer
        kind = str(scaling.get("rope_type") or scaling.get("type") or "default")
        if self.model_type == "phi3" and kind in ("su", "yarn"):
            kind = "longrope"
        fields = self.fields | newer.fields | older.fields | {"rope_type": kind}
        if original := self.get("original_max_position_embeddings"):
            fields["original_max_position_embeddings"] = original
        return replace(self, fields=fields)

    @property
    def dtype(self) -> str:
        """The weights' type as config.json claims it."""
        return str(self.fields.get("dtype") or self.fields.get("torch_dtype") or "float32")

    def with_fields(self, **fields: Any) -> Self:
        return replace(self, fields=self.fields | fields)

    def with_defaults(self, **fields: Any) -> Self:
        """For fields that are left out. A stated null stays: it often switches a feature off."""
        return replace(self, fields=fields | self.fields)

    def section(self, name: str) -> Self:
        """The object under `name`, or an empty one."""
        if not isinstance(fields := self.get(name, {}), dict):
            raise self.bad_field(name, fields, "an object")
        return replace(self, fields=fields)

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            raise self.bad_field(name, value, f"an integer of at least {least}")
        return value

    def integers(self, name: str, default: list[int]) -> list[int]:
        values = self.get(name, default)
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.bad_field(name, values, "a list of integers")
        return values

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

    def unsupported(self, advice: str) -> ModelLoadError:
        named = ", ".join(self.architectures) or "unnamed"
        return ModelLoadError(
            f"{self.files.model} has an unsupported architecture: {named} "
            f"(model_type {self.model_type!r}). {advice}"
        )
