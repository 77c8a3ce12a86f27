"""Mistral and Ministral: sliding windows. Mixtral: experts too."""

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.layers import Experts, Norm, Router, Scope
from paceline.models.layers.attention import read_window, window_size
from paceline.models.loading.checkpoint import Naming


def mistral(model: Scope) -> Decoder:
    model = model.with_defaults(sliding_window=4096, num_key_value_heads=8)
    blocks = [llama_block(at, bias=False, window=read_window(at, True)) for at in model.blocks()]
    return Decoder(model, blocks)


def mixtral(model: Scope) -> Decoder:
    model = model.with_defaults(
        num_key_value_heads=8, num_experts_per_tok=2, rope_theta=1e6, rms_norm_eps=1e-5
    )

    def experts(at: Scope, norm: Norm) -> Experts:
        at = at.sibling("block_sparse_moe")
        return Experts(at, norm, Router(at / "gate", renormalize=True), separate=("w1", "w3", "w2"))

    blocks = [llama_block(at, experts, bias=False, window=window_size(at)) for at in model.blocks()]
    return Decoder(model, blocks, naming=Naming({r"\.mlp\.": ".block_sparse_moe."}))
