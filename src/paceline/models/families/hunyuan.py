"""Hy3: Qwen3's attention, and sigmoid routing beside a shared expert."""

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block, llama_mlp
from paceline.models.layers import Block, Experts, Mlp, Norm, Router, Scope
from paceline.models.layers.experts import has_experts
from paceline.models.loading.checkpoint import Naming

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 11158840.0,
}
# From the names of published checkpoints to those that transformers has in memory.
_RENAMES = {
    r"\.mlp\.router\.gate\b": ".mlp.gate",
    r"\.mlp\.expert_bias$": ".mlp.e_score_correction_bias",
    r"\.mlp\.shared_mlp\.": ".mlp.shared_experts.",
}


def hy_v3(model: Scope) -> Decoder:
    model = model.with_defaults(**_DEFAULTS)
    config = model.config
    config.require(qk_norm=True, route_norm=True, moe_router_use_sigmoid=True)

    def block(at: Scope) -> Block:
        is_sparse = has_experts(at, at.index >= config.size("first_k_dense_replace", 1, least=0))
        return llama_block(at, _experts if is_sparse else llama_mlp, head_norm=Norm)

    drafting = model.blocks_after(config.size("num_nextn_predict_layers", 1, least=0))
    return Decoder(model, map(block, model.blocks()), naming=Naming(_RENAMES, drafting))


def _experts(at: Scope, norm: Norm) -> Experts:
    config, bias = at.config, at / "e_score_correction_bias"
    scale = config.number("router_scaling_factor", 2.826)
    router = Router(at / "gate", renormalize=True, sigmoid=True, selection_bias=bias, scale=scale)
    inner, shared = config.size("moe_intermediate_size", config.get("expert_hidden_dim")), None
    if count := config.size("num_shared_experts", 1, least=0):
        has_bias = bool(config.get("mlp_bias"))
        shared = Mlp(at / "shared_experts", None, inner=count * inner, bias=has_bias)
    return Experts(at, norm, router, inner=inner, shared=shared)
