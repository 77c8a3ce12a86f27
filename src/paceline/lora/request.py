"""`LoRARequest`: which adapter a request runs with."""

import os
from dataclasses import dataclass

from paceline import checks

_MAX_NAME_CHARS = 1024
_MAX_PATH_CHARS = 4096


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by its name and its files, so a reused id never gives old weights."""

    lora_name: str
    lora_int_id: int
    lora_path: str  # a PEFT folder, or a Hugging Face name
    base_model_name: str | None = None
    load_inplace: bool = False  # as in vLLM; files that have changed are read again regardless

    def __post_init__(self) -> None:
        checks.short_text("lora_name", self.lora_name, _MAX_NAME_CHARS)
        checks.integer("lora_int_id", self.lora_int_id, 1)
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fspath(self.lora_path))
        checks.short_text("lora_path", self.lora_path, _MAX_PATH_CHARS)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
