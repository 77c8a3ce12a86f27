"""Qwen2 and 2.5: biases on queries, keys and values. Qwen3: a norm on each head instead."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.layout import Layout, common_layout


def qwen2(config: ModelConfig) -> Layout:
    return replace(_windowed(config), qkv_bias=True, output_bias=False)


def qwen3(config: ModelConfig) -> Layout:
    return replace(_windowed(config.with_defaults(head_dim=128)), qk_norm="head")


def qwen3_moe(config: ModelConfig) -> Layout:
    dense, step = config.integers("mlp_only_layers", []), config.size("decoder_sparse_step", 1)
    return replace(_windowed(config, first_sliding=0), qk_norm="head").with_experts(
        config,
        config.size("moe_intermediate_size"),
        renormalize=bool(config.get("norm_topk_prob")),
        is_sparse=lambda index: index not in dense and (index + 1) % step == 0,
    )


def _windowed(config: ModelConfig, first_sliding: int | None = None) -> Layout:
    layout = common_layout(config)
    if not config.get("use_sliding_window"):
        return layout
    if first_sliding is None:
        first_sliding = config.size("max_window_layers", 28, least=0)
    config = config.with_defaults(sliding_window=4096)
    return layout.with_windows(config, lambda index: index >= first_sliding)
