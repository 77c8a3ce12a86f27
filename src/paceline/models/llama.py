"""Llama 1 to 3, SmolLM and SmolLM2."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.decoder import Decoder, Layout


class Llama(Decoder):
    architecture = "LlamaForCausalLM"

    @classmethod
    def read_layout(cls, config: ModelConfig) -> Layout:
        return replace(super().read_layout(config), mlp_bias=bool(config.get("mlp_bias")))
