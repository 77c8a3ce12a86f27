"""Step 3.5, and 3.7's text model: gated heads, gains stored less one, and clamped experts."""

import re
from functools import partial

from paceline.config.rope import FULL, SLIDING, is_layered
from paceline.models.decoder import Decoder
from paceline.models.families.multimodal import text_tower
from paceline.models.layers import Attention, Block, Experts, Gate, Mlp, Norm, Router, Scope
from paceline.models.layers.attention import read_window
from paceline.models.layers.experts import has_experts
from paceline.models.layers.feed_forward import read_silu_limit

_DEFAULTS = {"num_attention_heads": 64, "head_dim": 128, "rms_norm_eps": 1e-5}
# The published code has these switches, and transformers has only these values of them.
_FIXED = {
    "att_impl_type": "GQA",
    "use_qk_norm": True,
    "use_head_wise_attn_gate": True,
    "use_rope_layers": [],
    "moe_router_activation": "sigmoid",
    "use_moe_router_bias": True,
    "norm_expert_weight": True,
    "gating": True,
}
# From the names that transformers has in memory to those of published checkpoints.
_RENAMES = {
    r"\.mlp\.gate\.e_score_correction_bias$": ".moe.router_bias",
    r"\.mlp\.gate\.weight$": ".moe.gate.weight",
    r"\.mlp\.experts\.": ".moe.experts.",
    r"\.mlp\.shared_experts\.": ".share_expert.",
}
_norm = partial(Norm, offset=1.0)


def step3p5(model: Scope) -> Decoder:
    config = model.config
    config.require(**_FIXED)
    model = model.with_defaults(
        **_DEFAULTS,
        num_key_value_heads=config.size("num_attention_groups", 8),
        num_experts_per_tok=config.size("moe_top_k", 8),
    )
    drafting = model.blocks_after(config.size("num_nextn_predict_layers", 0, least=0))
    naming = text_tower(_RENAMES, ("vision_model.", "vit_large_projector.", *drafting))
    return Decoder(model, map(_block, model.blocks()), norm=_norm(model / "norm"), naming=naming)


def _block(at: Scope) -> Block:
    config, window = at.config, read_window(at)
    kind = at.layer_type(FULL, SLIDING) or FULL
    attends = _with_rotation(at, kind)
    if kind == SLIDING:
        heads = config.section("attention_other_setting").get("num_attention_heads")
        heads = config.size(
            "num_sliding_attention_heads", heads or config.get("num_attention_heads")
        )
        attends = attends.with_fields(num_attention_heads=heads)
    attention = Attention(
        attends / "self_attn",
        _norm(at / "input_layernorm"),
        head_norm=_norm,
        rotary="partial",
        scale=config.number("query_pre_attn_scalar", config.size("head_dim")) ** -0.5,
        window=window,
        gate=Gate("g_proj", per_head=True),
    )
    norm, bias = _norm(at / "post_attention_layernorm"), bool(config.get("mlp_bias"))
    mlp = partial(Mlp, activation=read_silu_limit(at, "swiglu_limits_shared"), bias=bias)
    if not has_experts(at, _is_listed_as_sparse(at)):
        return Block(attention, mlp(at / "mlp", norm))
    router = Router(
        at / "moe.gate",
        renormalize=True,
        sigmoid=True,
        selection_bias=at / "moe.router_bias",
        scale=config.number("moe_router_scaling_factor", 1),
    )
    shared_inner = config.size("share_expert_dim", config.get("share_expert_dims", 1280))
    experts = Experts(
        at / "moe",
        norm,
        router,
        inner=config.size("moe_intermediate_size"),
        activation=read_silu_limit(at, "swiglu_limits"),
        shared=mlp(at / "share_expert", None, inner=shared_inner),
        stacked=("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
    )
    return Block(attention, experts)


def _with_rotation(at: Scope, kind: str) -> Scope:
    """Published configs have a list of bases and one of shares, and scale only some kinds."""
    stated = at.config.section("rope_parameters").fields
    if is_layered(stated):
        return at.with_rope_of(kind)
    theta = stated.get("rope_theta")
    if isinstance(theta, list):
        theta = at.with_fields(rope_theta=theta).layer_setting("rope_theta")
    own = {"rope_theta": theta, "partial_rotary_factor": at.layer_setting("partial_rotary_factors")}
    scaled = at.config.get("yarn_only_types", [FULL])
    if not isinstance(scaled, list):
        raise at.config.bad_field("yarn_only_types", scaled, "a list of layer types")
    is_scaled = kind in scaled or not scaled
    return at.with_fields(rope_parameters=(stated if is_scaled else {}) | own)


def _is_listed_as_sparse(at: Scope) -> bool:
    if (listed := at.config.get("moe_layers_enum")) is None:
        return bool(at.layer_setting("moe_layer_freq", at.index >= 3))
    numbers = re.findall(r"[^\s,\[\]]+", str(listed))
    if not all(map(str.isdecimal, numbers)):
        raise at.config.bad_field("moe_layers_enum", listed, "block numbers between commas")
    return at.index in map(int, numbers)
