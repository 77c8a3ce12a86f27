"""Granite, dense and with experts: constant multipliers."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.layout import ExpertNames, Layout, common_layout

_EXPERTS = ExpertNames(
    routers=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
    separate=(),
    stacked=(
        ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
    ),
)


def granite(config: ModelConfig) -> Layout:
    layout = common_layout(config).with_attention(scale=config.number("attention_multiplier", 1))
    # Each block's output is multiplied by this. Dividing the residual stream by it instead is
    # the same, and free: the stream is only read through RMS norms.
    multiplier = config.number("residual_multiplier", 1)
    return replace(
        layout,
        embedding_scale=config.number("embedding_multiplier", 1) / multiplier,
        norm_eps=layout.norm_eps / multiplier**2,
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def granite_moe(config: ModelConfig) -> Layout:
    layout = granite(config)
    return layout.with_experts(config, layout.intermediate_size, True, _EXPERTS)
