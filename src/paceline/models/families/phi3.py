"""Phi-3, 3.5 and 4: fused projections, and heads that may rotate only in part."""

from functools import partial

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.layers import Mlp, Scope
from paceline.models.layers.attention import window_size


def phi3(model: Scope) -> Decoder:
    model, mlp = model.with_defaults(rms_norm_eps=1e-5), partial(Mlp, up=("gate_up_proj",))
    blocks = [
        llama_block(
            at, mlp, qkv=("qkv_proj",), bias=False, rotary="partial", window=window_size(at)
        )
        for at in model.blocks()
    ]
    return Decoder(model, blocks)
