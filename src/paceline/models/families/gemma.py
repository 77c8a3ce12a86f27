"""Gemma 2 and 3: a norm after each block too, gains stored less one, and interleaved windows."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.layout import Layout, Names, common_layout
from paceline.models.rotary import read_rotary

_NAMES = Names(
    output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    down_norm="post_feedforward_layernorm",
)
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma2(config: ModelConfig) -> Layout:
    config = config.with_defaults(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    return _gemma(config, period=2)


def gemma3(config: ModelConfig) -> Layout:
    """A norm on each head, and a rotation of their own for the sliding layers."""
    local = config.with_fields(rope_scaling=None, rope_theta=config.get("rope_local_base_freq"))
    whole = _for_layers(config.with_defaults(rope_theta=1e6), "full_attention")
    layout = _gemma(whole, period=config.size("sliding_window_pattern", 6))
    rotary = read_rotary(
        _for_layers(local, "sliding_attention"), layout.layers[0].attention.head_dim
    )
    return replace(layout, qk_norm="head").with_layers(
        lambda _, layer: replace(layer, rotary=rotary) if layer.attention.window else layer
    )


def gemma3_multimodal(config: ModelConfig) -> Layout:
    """The text tower alone."""
    names = replace(
        _NAMES,
        roots=("language_model.model.", "model.language_model."),
        heads=("language_model.lm_head", "lm_head"),
        foreign=("vision_tower.", "multi_modal_projector."),
    )
    return replace(gemma3(config), names=names)


def _for_layers(config: ModelConfig, kind: str) -> ModelConfig:
    """transformers 5 keeps each kind of layer's rotary settings under its name."""
    settings = config.section("rope_parameters")
    return config.with_fields(rope_parameters=settings.get(kind))


def _gemma(config: ModelConfig, period: int) -> Layout:
    if config.get("use_bidirectional_attention"):
        raise config.bad_field("use_bidirectional_attention", True, "false")
    config = config.with_defaults(**_DEFAULTS)
    config = config.with_fields(hidden_act=config.get("hidden_activation"))
    attention_cap, logit_cap = (
        None if config.get(name) is None else config.number(name)
        for name in ("attn_logit_softcapping", "final_logit_softcapping")
    )
    layout = replace(
        common_layout(config, "gelu_tanh_gate"),
        norm_kind="rms_plus_one",
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_softcap=logit_cap,
        names=_NAMES,
    )
    scale = config.number("query_pre_attn_scalar") ** -0.5
    layout = layout.with_attention(scale=scale, softcap=attention_cap)
    return layout.with_windows(config, lambda index: (index + 1) % period != 0)
