"""`ModelConfig`: a model's config.json, checked."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from paceline.config import overrides, rope
from paceline.config.args import EngineArgs
from paceline.config.files import ModelFiles
from paceline.exceptions import ConfigError, ModelLoadError

# Published configs leave out what equals transformers' defaults, even these two.
_UNSTATED = {"gemma3": {"vocab_size": 262208, "max_position_embeddings": 131072}}

_OLDER_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


@dataclass(frozen=True)
class ModelConfig:
    """Families read their own fields; the few that all of paceline needs have names here.

    After `load`, the fields include `hf_overrides` and have one spelling, that of transformers 5.
    Those of a multimodal model's text tower are at the top. All rotary settings are in
    `rope_parameters`, which `rope` reads.
    """

    files: ModelFiles
    fields: dict[str, Any]
    source: str = "config.json"  # the file that errors name

    @classmethod
    def load(cls, args: EngineArgs) -> Self:
        files = ModelFiles(args.model, args.revision, args.download_dir)
        files.require("config.json")
        return cls(files, files.read_json("config.json")).canonical(args.hf_overrides or {})

    def canonical(self, changes: dict[str, Any]) -> Self:
        """Turns fields as a file has them into those that model code reads."""
        for name, value in _malformed_sections(self.fields):
            raise self.bad_field(name, value, "an object")
        for name, value in _malformed_sections(changes):
            raise ConfigError(f"In hf_overrides, {name} must be an object, but is {value!r}.")
        config = replace(self, fields=overrides.canonical(self.fields, changes))
        return config.with_defaults(**_UNSTATED.get(config.model_type, {}))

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
        """With the rotary settings at the top. If layer types differ, those of full attention."""
        parameters = self.section("rope_parameters")
        if rope.is_layered(parameters.fields):
            parameters = parameters.section(rope.FULL)
        return self.with_fields(**{"rope_type": "default"} | parameters.fields)

    @property
    def dtype(self) -> str:
        """The weights' type as config.json claims it."""
        return str(self.get("dtype", "float32"))

    def with_fields(self, /, **fields: Any) -> Self:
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

    def per_layer(self, name: str) -> list[Any] | None:
        """A list that has an entry for each layer, or None if the field is left out."""
        if (entries := self.get(name)) is None:
            return None
        count = self.size("num_hidden_layers")
        if not isinstance(entries, list) or len(entries) < count:
            raise self.bad_field(name, entries, f"a list of {count}, one for each layer")
        return entries[:count]

    def layer_types(self, known: Sequence[str], name: str = "layer_types") -> list[str] | None:
        """As `per_layer`, for entries that are among `known`. Older names become present ones."""
        if (entries := self.per_layer(name)) is None:
            return None
        kinds = [_OLDER_LAYER_TYPES.get(str(entry), entry) for entry in entries]
        if any(kind not in known for kind in kinds):
            raise self.bad_field(name, entries, f"a list of {len(kinds)} from {known}")
        return kinds

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.bad_field(name, value, "a positive number")
        return float(value)

    def get(self, name: str, default: Any = None) -> Any:
        """A field's value, with null counted as absent."""
        value = self.fields.get(name)
        return default if value is None else value

    def choice(self, name: str, *choices: Any, default: Any = None) -> Any:
        """With no `default`, the field may be left out only if None is among `choices`."""
        if (value := self.get(name, default)) not in choices:
            expected = " or ".join(repr(choice) for choice in choices if choice is not None)
            raise self.bad_field(name, value, expected)
        return value

    def require(self, **values: Any) -> None:
        """Refuses any of these fields that is stated with another value."""
        for name, value in values.items():
            if (stated := self.get(name, value)) != value:
                raise self.bad_field(name, stated, "left out" if value is None else repr(value))

    def bad_field(self, name: str, value: object, expected: str) -> ModelLoadError:
        found = "is missing" if value is None else f"is {value!r}"
        return ModelLoadError(
            f"In {self.files.model}'s {self.source}, {name} {found}, but must be {expected}."
        )

    def unsupported(self, advice: str) -> ModelLoadError:
        named = ", ".join(self.architectures) or "unnamed"
        return ModelLoadError(
            f"{self.files.model} has an unsupported architecture: {named} "
            f"(model_type {self.model_type!r}). {advice}"
        )


def _malformed_sections(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The names and values of the sections that the merge opens, and that are not objects."""
    for name in ("text_config", *rope.SECTIONS):
        if not isinstance(fields.get(name), dict | None):
            yield name, fields[name]
    if isinstance(text := fields.get("text_config"), dict):
        yield from _malformed_sections(text)
