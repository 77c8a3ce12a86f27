"""OLMoE: experts, and one norm across all query heads and one across all key heads."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.layout import Layout, common_layout


def olmoe(config: ModelConfig) -> Layout:
    if (limit := config.get("clip_qkv")) is not None:
        raise config.bad_field("clip_qkv", limit, "null, unless model_impl is 'transformers'")
    layout = replace(common_layout(config.with_defaults(rms_norm_eps=1e-5)), qk_norm="projection")
    return layout.with_experts(config, layout.intermediate_size, bool(config.get("norm_topk_prob")))
