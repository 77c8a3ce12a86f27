"""Phi-3, 3.5 and 4: fused projections."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.layout import Layout, Names, common_layout


def phi3(config: ModelConfig) -> Layout:
    layout = common_layout(config.with_defaults(rms_norm_eps=1e-5))
    names = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    return replace(layout, names=names).with_windows(config, lambda _: True)
