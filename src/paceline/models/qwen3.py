"""Qwen3: a norm on each query and key head."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.decoder import Decoder, Layout


class Qwen3(Decoder):
    architecture = "Qwen3ForCausalLM"
    default_head_dim = 128

    @classmethod
    def read_layout(cls, config: ModelConfig) -> Layout:
        if config.get("use_sliding_window"):
            raise config.bad_field("use_sliding_window", True, "false: windows are not supported")
        return replace(super().read_layout(config), qk_norm=True)
