"""GPT-2: learned positions, LayerNorm, biases everywhere and an MLP with no gate."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.layout import LayerLayout, Layout, Names, common_layout

_NAMES = Names(
    roots=("transformer.", ""),
    foreign=(".attn.bias", ".attn.masked_bias"),  # causal masks
    transposed=True,
    embedding="wte",
    positions="wpe",
    layers="h",
    final_norm="ln_f",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
)


def gpt2(config: ModelConfig) -> Layout:
    config = config.with_defaults(
        intermediate_size=config.size("n_inner", 4 * config.size("hidden_size")),
        hidden_act=config.get("activation_function"),
        tie_word_embeddings=True,
    )

    def rescale(index: int, layer: LayerLayout) -> LayerLayout:
        scale = layer.attention.scale if config.get("scale_attn_weights", True) else 1
        if config.get("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1
        return LayerLayout(replace(layer.attention, scale=scale), rotary=None)

    return replace(
        common_layout(config, "gelu_tanh").with_layers(rescale),
        norm_kind="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        num_positions=config.context_length,
        names=_NAMES,
    )
