"""`PoolingParams`: how one request's embedding or score is finished."""

from dataclasses import dataclass
from typing import Literal, get_args

from paceline import checks
from paceline.sampling_params import Side

Padding = Literal["max_length", "do_not_pad"]


@dataclass(frozen=True)
class LateChunkingParams:
    """With the task token_embed: one vector for each run of `chunk_size` tokens, their mean."""

    chunk_size: int

    def __post_init__(self) -> None:
        checks.integer("chunk_size", self.chunk_size, 1)


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None  # keep so many of a Matryoshka embedding's leading values
    use_activation: bool | None = None  # normalise an embedding, or apply a score's sigmoid
    truncate_prompt_tokens: int | None = None  # -1 keeps what fits the context
    truncation_side: Side | None = None  # None is the tokenizer's, which is mostly "right"
    padding: Padding | None = None  # "max_length" fills the context with the pad token
    prompt_name: str | None = None  # one of the model's saved prompts, or "" for none
    late_chunking_params: LateChunkingParams | None = None

    def __post_init__(self) -> None:
        if not isinstance(chunking := self.late_chunking_params, LateChunkingParams | None):
            raise checks.wrong("late_chunking_params", "a LateChunkingParams", chunking)
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1)
        if not isinstance(self.prompt_name, str | None):
            raise checks.wrong("prompt_name", "text", self.prompt_name)
        if self.use_activation is not None:
            checks.flag("use_activation", self.use_activation)
        if (keep := self.truncate_prompt_tokens) is not None:
            if not checks.is_integer(keep) or not (keep == -1 or keep > 0):
                raise checks.wrong("truncate_prompt_tokens", "a positive integer, or -1", keep)
            self.truncate_prompt_tokens = int(keep)
        for name, kind in (("truncation_side", Side), ("padding", Padding)):
            if (value := getattr(self, name)) is not None:
                checks.choice(name, value, get_args(kind))
