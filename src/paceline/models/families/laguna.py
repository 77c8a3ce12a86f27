"""Laguna: softplus gates on attention, heads that vary by block, and sigmoid routing."""

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.layers import Block, Experts, Gate, Mlp, Norm, Router, Scope
from paceline.models.layers.attention import read_window
from paceline.models.layers.experts import has_experts
from paceline.models.loading.checkpoint import Naming

_DEFAULTS = {
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "sliding_window": 512,
    "num_experts_per_tok": 8,
}
_ROPE = {
    "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 1e4},
}
# From the names of published checkpoints to those that transformers has in memory.
_NAMING = Naming(
    {
        r"\.experts\.e_score_correction_bias$": ".gate.e_score_correction_bias",
        r"\.shared_expert\.": ".shared_experts.",
    }
)


def laguna(model: Scope) -> Decoder:
    model = model.with_defaults(**_DEFAULTS).with_default_rope(_ROPE)
    config = model.config
    config.require(moe_apply_router_weight_on_input=False, swa_attention_sink_enabled=False)
    config.require(swa_rope_parameters=None)
    gating = config.choice("gating", True, "per-head", "per-element", default=True)
    gate = Gate("g_proj", per_head=gating != "per-element", function="softplus")

    def block(at: Scope) -> Block:
        field = "num_attention_heads_per_layer"
        heads = config.with_fields(**{field: at.layer_setting(field)}).size(
            field, config.size("num_attention_heads")
        )
        if (window := read_window(at)) is not None:
            at = at.with_rope_of("sliding_attention")
        return llama_block(
            at.with_fields(num_attention_heads=heads),
            _experts if has_experts(at, at.index > 0) else Mlp,
            head_norm=Norm,
            rotary="partial",
            window=window,
            gate=gate,
        )

    return Decoder(model, map(block, model.blocks()), naming=_NAMING)


def _experts(at: Scope, norm: Norm) -> Experts:
    config, cap, shared = at.config, "moe_router_logit_softcapping", None
    router = Router(
        at / "gate",
        renormalize=True,
        sigmoid=True,
        selection_bias=at / "gate.e_score_correction_bias",
        softcap=config.number(cap) if config.get(cap) else None,
        scale=config.number("moe_routed_scaling_factor", 1),
    )
    if inner := config.size("shared_expert_intermediate_size", least=0):
        shared = Mlp(at / "shared_experts", None, inner=inner)
    return Experts(at, norm, router, inner=config.size("moe_intermediate_size"), shared=shared)
