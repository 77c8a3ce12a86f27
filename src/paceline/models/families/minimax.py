"""MiniMax M2: sigmoid routing, and OLMoE's norms across all query heads and all key heads."""

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.families.olmoe import JointlyNormedAttention
from paceline.models.layers import Experts, Norm, Router, Scope
from paceline.models.loading.checkpoint import Naming

_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "num_experts_per_tok": 8, "rope_theta": 5e6}
# The published code has these switches, and transformers has only these values of them.
_FIXED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
}


def minimax_m2(model: Scope) -> Decoder:
    model = model.with_defaults(**_DEFAULTS)
    config = model.config
    config.require(**_FIXED)
    if set(kinds := config.integers("attn_type_list", [1])) != {1}:
        raise config.bad_field("attn_type_list", kinds, "all 1, which is full attention")
    dim = config.size("head_dim")
    model = model.with_defaults(partial_rotary_factor=config.size("rotary_dim", dim) / dim)
    blocks = [
        llama_block(at, _experts, JointlyNormedAttention, bias=False, rotary="partial")
        for at in model.blocks()
    ]
    drafting = model.blocks_after(config.size("num_mtp_modules", 0, least=0))
    return Decoder(model, blocks, naming=Naming({r"\.mlp\.": ".block_sparse_moe."}, drafting))


def _experts(at: Scope, norm: Norm) -> Experts:
    at = at.sibling("block_sparse_moe")
    bias = at / "e_score_correction_bias"
    router = Router(at / "gate", renormalize=True, sigmoid=True, selection_bias=bias)
    return Experts(at, norm, router, separate=("w1", "w3", "w2"))
