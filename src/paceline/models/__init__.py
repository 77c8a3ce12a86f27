"""Model families. The config's `model_type` names the file."""

from paceline.config import ModelConfig
from paceline.exceptions import ModelLoadError
from paceline.models.decoder import Decoder
from paceline.models.llama import Llama
from paceline.models.qwen3 import Qwen3

_FAMILIES: dict[str, type[Decoder]] = {"llama": Llama, "qwen3": Qwen3}


def find_family(config: ModelConfig) -> type[Decoder]:
    family = _FAMILIES.get(config.model_type)
    named = config.get("architectures") or []
    if family is None or (named and family.architecture not in named):
        supported = ", ".join(family.architecture for family in _FAMILIES.values())
        raise ModelLoadError(
            f"{config.files.model} has an unsupported architecture: {named or 'unnamed'} "
            f"(model_type {config.model_type!r}). Use a model of one of these: {supported}."
        )
    if config.get("quantization_config"):
        raise ModelLoadError(
            f"{config.files.model} is quantized (config.json has a quantization_config), which is "
            "not supported. Use the bfloat16, float16 or float32 checkpoint."
        )
    return family
