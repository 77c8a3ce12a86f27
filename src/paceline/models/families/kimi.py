"""Kimi Linear, Ling 3 and GLM-5.3-Flash: Kimi delta attention, with latent attention in between."""

from dataclasses import replace
from typing import Any

from paceline.models.decoder import Decoder, MtpParts
from paceline.models.families.deepseek import with_mtp_block
from paceline.models.families.multimodal import text_tower
from paceline.models.layers import (
    Block,
    Experts,
    LatentAttention,
    Mlp,
    Norm,
    Scope,
    grouped_router,
)
from paceline.models.layers.experts import has_experts
from paceline.models.layers.feed_forward import read_activation, read_silu_limit
from paceline.models.layers.recurrent import KimiDelta
from paceline.models.layers.sparse import LightningIndexer, read_ratio
from paceline.models.layers.streams import (
    WEIGHTED_MIX_NAMES,
    HyperConnection,
    MeanMix,
    WeightedMix,
)
from paceline.models.loading.checkpoint import Naming
from paceline.models.streams import StreamsDecoder
from paceline.platforms.tensors import Activation, ClampedGate

_LINEAR, _FULL = "linear_attention", "full_attention"
_USUAL: dict[str, Any] = {"kv_lora_rank": 512, "v_head_dim": 128, "qk_nope_head_dim": 128}
_USUAL |= {"qk_rope_head_dim": 64, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5}
_GLM = _USUAL | {"q_lora_rank": 1536, "v_head_dim": 256, "qk_nope_head_dim": 256}
_GLM |= {"qk_rope_head_dim": 0, "rms_norm_eps": 1e-5, "hc_mult": 4, "linear_lower_bound": -5.0}
_GLM |= {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32, "linear_num_heads": 64}
# Kimi's and Ling's names for DeepSeek's fields.
_SPELLINGS = {
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}
# The fields of `linear_attn_config`, which win over those that transformers has at the top.
_NESTED = {
    "linear_num_heads": "num_heads",
    "linear_head_dim": "head_dim",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_lower_bound": "gate_lower_bound",
}
_FORGET_GATE = {r"\.forget_gate\.": "."}  # a module that only transformers has


def kimi_linear(model: Scope) -> Decoder:
    """Nothing rotates: only the recurrent layers know the order of tokens."""
    own = {"routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5, "linear_num_heads": 32}
    model = _unnested(_respelled(model)).with_defaults(**_USUAL | own)
    config = model.config
    config.require(mla_use_nope=True, moe_router_activation_func="sigmoid", moe_layer_freq=1)
    config.require(linear_lower_bound=None, attn_res_block_size=None)
    usual = list(range(5, len(model.blocks()) + 1, 4))  # counted from 1
    full = config.section("linear_attn_config").integers("full_attn_layers", usual)

    def block(at: Scope) -> Block:
        place, norm = at / "self_attn", Norm(at / "input_layernorm")
        mixer: KimiDelta | LatentAttention
        if (at.layer_type(_LINEAR, _FULL) or (_FULL if at.index + 1 in full else _LINEAR)) == _FULL:
            mixer = LatentAttention(place, norm, rotary=None)
        else:
            mixer = _delta(place, norm, is_low_rank=True)
        is_sparse = has_experts(at, at.index >= config.size("first_k_dense_replace", 1, least=0))
        return Block(mixer, _feed_forward(at, is_sparse))

    renames = _FORGET_GATE | {r"\.block_sparse_moe\.": ".mlp."}
    renames |= {r"\.w1\.": ".gate_proj.", r"\.w3\.": ".up_proj.", r"\.w2\.": ".down_proj."}
    return Decoder(model, map(block, model.blocks()), naming=Naming(renames))


def bailing_hybrid(model: Scope) -> Decoder:
    """Ling 3."""
    own = {"n_group": 8, "topk_group": 4, "kda_safe_gate": True, "kda_lower_bound": -5.0}
    model = _respelled(model).with_defaults(**_USUAL | own)
    config, count = model.config, len(model.blocks())
    config.require(score_function="sigmoid", rope_interleave=True, use_mla_nope=False)
    config.require(no_kda_lora=True, gated_attention_proj_granularity_type="head_wise")
    config.require(moe_shared_expert_intermediate_size=config.get("moe_intermediate_size"))
    model = model.with_defaults(
        linear_num_heads=config.size("num_attention_heads"),
        linear_head_dim=config.size("head_dim", 128),
        linear_conv_kernel_dim=config.size("short_conv_kernel_size", 4),
    )
    # Published configs give the rotating part's share of a delta head. All of that part turns.
    rope = {"rope_theta": 6e6} | config.section("rope_parameters").fields
    model = model.with_fields(rope_parameters=rope | {"partial_rotary_factor": 1})
    bound = _bound(model, "kda_lower_bound") if config.get("kda_safe_gate") else None

    def block(at: Scope) -> Block:
        place, norm = at / "self_attn", Norm(at / "input_layernorm")
        if at.index == count:  # the MTP head's
            return Block(LatentAttention(place, norm, gate="g_proj"), _feed_forward(at, True))
        usual = _LINEAR if (at.index + 1) % config.size("layer_group_size", 6) else _FULL
        mixer: KimiDelta | LatentAttention
        if (at.layer_type(_LINEAR, _FULL) or usual) == _FULL:
            mixer = LatentAttention(place, norm, gate="g_proj")
        else:
            mixer = _delta(place, norm, is_low_rank=False, bound=bound)
        is_sparse = has_experts(at, at.index >= config.size("first_k_dense_replace", 2, least=0))
        fields = "expert_swiglu_limit_list", "share_expert_swiglu_limit_list"
        limits = [read_silu_limit(at, field) for field in fields if is_sparse]
        return Block(mixer, _feed_forward(at, is_sparse, *limits))

    renames = _FORGET_GATE | {
        r"\bword_embeddings\.": "embed_tokens.",
        r"\.attention\.": ".self_attn.",
    }
    renames |= {r"\.dense\.": ".o_proj.", r"\.expert_bias$": ".e_score_correction_bias"}
    renames |= {r"\.final_layernorm\.": ".shared_head.norm."}
    return with_mtp_block(model, block, Naming(renames))


def glm5_next(model: Scope) -> Decoder:
    """GLM-5.3-Flash: on residual streams, with an indexer of pooled keys and no rotation."""
    model = _unnested(model).with_defaults(**_GLM)
    config, count = model.config, len(model.blocks())
    config.require(qk_rope_head_dim=0, scoring_func="sigmoid", mhc=True)
    config.require(index_kpool_always_select_tail=True, index_topk_freq=1, index_topk_pattern=None)
    read_activation(model, "silu_gate")
    limit = config.number("swiglu_limit", 10)
    clamped, bound = ClampedGate(limit, limit), None
    nested = config.section("linear_attn_config")
    if config.get("linear_lower_bound") is not None:
        bound = _bound(model, "linear_lower_bound")
    elif nested.fields and nested.get("safe_gate", True):
        bound = _GLM["linear_lower_bound"]

    def attention(at: Scope) -> LatentAttention:
        place, norm = at / "self_attn", Norm(at / "input_layernorm")
        indexer = LightningIndexer(place / "indexer", norm, None, read_ratio(at, "index_kpool", 16))
        eps = config.number("rms_norm_eps")
        return LatentAttention(place, norm, rotary=None, eps=eps, indexer=indexer)

    def block(at: Scope) -> Block:
        usual = _FULL if at.index % 4 == 3 else _LINEAR
        mixer: KimiDelta | LatentAttention
        if (at.layer_type(_LINEAR, _FULL, "indexed_attention") or usual) == _LINEAR:
            norm = Norm(at / "input_layernorm")
            mixer = _delta(at / "self_attn", norm, is_low_rank=True, bound=bound)
        elif at.layer_setting("indexer_types", "full") == "full":
            mixer = attention(at)
        else:
            raise config.bad_field("indexer_types", config.get("indexer_types"), "all 'full'")
        mlp = _feed_forward(at, has_experts(at, at.index >= 3), clamped, clamped)
        return Block(
            HyperConnection(WeightedMix(at / "attn_hc"), mixer),
            HyperConnection(WeightedMix(at / "ffn_hc"), mlp),
        )

    def mtp() -> MtpParts:
        """It is stored as one more block, which has a single stream."""
        at = replace(model / f"layers.{count}", index=count)
        own = Block(attention(at), _feed_forward(at, True, clamped, clamped))
        norms = Norm(at / "enorm"), Norm(at / "hnorm")
        return MtpParts(*norms, at / "eh_proj", own, Norm(at / "shared_head.norm"))

    drafting = model.blocks_after(config.size("num_nextn_predict_layers", 1, least=0))
    renames = _FORGET_GATE | WEIGHTED_MIX_NAMES | {r"(index_kpool_compress_gate)$": r"\1.weight"}
    return StreamsDecoder(
        model,
        map(block, model.blocks()),
        config.size("hc_mult"),
        MeanMix(model),
        naming=text_tower(renames, foreign=drafting),
        mtp=mtp if drafting else None,
    )


def _delta(at: Scope, norm: Norm, *, is_low_rank: bool, bound: float | None = None) -> KimiDelta:
    return KimiDelta(
        at,
        norm,
        num_heads=at.config.size("linear_num_heads"),
        dim=at.config.size("linear_head_dim", 128),
        conv_width=at.config.size("linear_conv_kernel_dim", 4),
        is_low_rank=is_low_rank,
        bound=bound,
    )


def _feed_forward(
    block: Scope, is_sparse: bool, routed: Activation | None = None, other: Activation | None = None
) -> Mlp | Experts:
    """The activations are for the routed experts, and for a shared one or a dense MLP."""
    at, norm, config = block / "mlp", Norm(block / "post_attention_layernorm"), block.config
    if not is_sparse:
        return Mlp(at, norm, activation=other)
    inner = config.size("moe_intermediate_size")
    shared_inner = inner * config.size("n_shared_experts", 1)
    shared = Mlp(at / "shared_experts", None, inner=shared_inner, activation=other)
    router = grouped_router(at / "gate")
    return Experts(at, norm, router, inner=inner, shared=shared, activation=routed)


def _bound(model: Scope, field: str) -> float:
    if type(bound := model.config.get(field)) not in (int, float) or not bound < 0:
        raise model.config.bad_field(field, bound, "a negative number")
    return float(bound)


def _respelled(model: Scope) -> Scope:
    fields = model.config.fields
    return model.with_fields(
        **{new: fields[old] for new, old in _SPELLINGS.items() if old in fields}
    )


def _unnested(model: Scope) -> Scope:
    nested = model.config.section("linear_attn_config").fields
    return model.with_fields(**{new: nested[old] for new, old in _NESTED.items() if old in nested})
