"""Mistral and Ministral: sliding windows. Mixtral: experts too."""

from paceline.config import ModelConfig
from paceline.models.layout import ExpertNames, Layout, common_layout

_EXPERTS = ExpertNames(
    routers=("block_sparse_moe.gate", "mlp.gate"),
    separate=tuple(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2")),
)


def mistral(config: ModelConfig) -> Layout:
    config = config.with_defaults(sliding_window=4096, num_key_value_heads=8)
    return common_layout(config).with_windows(config, lambda _: True)


def mixtral(config: ModelConfig) -> Layout:
    config = config.with_defaults(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5)
    layout = mistral(config)
    return layout.with_experts(config, layout.intermediate_size, True, _EXPERTS)
