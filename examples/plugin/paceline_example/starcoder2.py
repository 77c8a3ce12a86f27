"""StarCoder2, stated as its departures from Llama. It then runs on every platform's kernels."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.families import Family
from paceline.models.layout import Layout, Names, common_layout


def read_layout(config: ModelConfig) -> Layout:
    config = config.with_defaults(tie_word_embeddings=True, use_bias=True)
    has_bias = bool(config.get("use_bias"))
    return replace(
        common_layout(config, "gelu_tanh").with_windows(config, lambda index: True),
        norm_kind="layer",
        norm_eps=config.number("norm_epsilon", 1e-5),
        qkv_bias=has_bias,
        output_bias=has_bias,
        mlp_bias=has_bias,
        names=Names(up=("mlp.c_fc",), down="mlp.c_proj"),
    )


FAMILY = Family("Starcoder2ForCausalLM", read_layout)
