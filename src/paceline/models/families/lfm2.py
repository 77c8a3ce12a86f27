"""LFM2, dense and with experts: short convolutions between a few layers of attention."""

from collections.abc import Callable

from paceline.models.decoder import Decoder
from paceline.models.layers import (
    Attention,
    Block,
    Experts,
    Layer,
    Mlp,
    Norm,
    Router,
    Scope,
    ShortConv,
)
from paceline.models.loading.checkpoint import Naming

_NAMING = Naming(renames={r"\.([qk])_layernorm\.": r".\1_norm."})


def lfm2(model: Scope) -> Decoder:
    config = model.config.with_defaults(block_ffn_dim_multiplier=1.0)
    inner = config.size("block_ff_dim", config.get("intermediate_size"))
    if config.get("block_auto_adjust_ff_dim", True):
        inner = 2 * inner // 3
        if config.get("block_ffn_dim_multiplier") is not None:
            inner = int(config.number("block_ffn_dim_multiplier") * inner)
            inner += -inner % config.size("block_multiple_of", 256)
    return _lfm2(model, lambda at, norm: _mlp(at, norm, inner))


def lfm2_moe(model: Scope) -> Decoder:
    model = model.with_defaults(num_local_experts=32, num_experts_per_tok=4)
    config = model.config

    def feed_forward(at: Scope, norm: Norm) -> Layer:
        if at.index < config.size("num_dense_layers", 2, least=0):
            return _mlp(at, norm, config.size("intermediate_size"))
        router = Router(
            at / "gate",
            sigmoid=True,
            selection_bias=at / "expert_bias" if config.get("use_expert_bias", True) else None,
            renormalize=bool(config.get("norm_topk_prob", True)),
            epsilon=1e-6,
            scale=config.number("routed_scaling_factor", 1),
        )
        inner = config.size("moe_intermediate_size")
        return Experts(
            at, norm, router, inner=inner, activation="silu_gate", separate=("w1", "w3", "w2")
        )

    return _lfm2(model, feed_forward)


def _mlp(at: Scope, norm: Norm, inner: int) -> Mlp:
    return Mlp(at, norm, activation="silu_gate", inner=inner, up=("w1", "w3"), down="w2")


def _lfm2(model: Scope, feed_forward: Callable[[Scope, Norm], Layer]) -> Decoder:
    config = model.config
    model = model.with_defaults(num_attention_heads=32, num_key_value_heads=8, rope_theta=1e6)
    model = model.with_fields(
        rms_norm_eps=config.number("norm_eps", 1e-5),
        tie_word_embeddings=config.get("tie_embedding", config.get("tie_word_embeddings", True)),
    )

    def block(at: Scope) -> Block:
        attends = at.index in config.integers("full_attn_idxs", [at.index])
        kind = at.layer_type("conv", "full_attention") or ("full_attention" if attends else "conv")
        norm = Norm(at / "operator_norm")
        mixer: Layer
        if kind == "conv":
            width, bias = config.size("conv_L_cache", 3), bool(config.get("conv_bias"))
            mixer = ShortConv(at / "conv", norm, conv_width=width, bias=bias)
        else:
            mixer = Attention(at / "self_attn", norm, bias=False, head_norm=Norm, output="out_proj")
        return Block(mixer, feed_forward(at / "feed_forward", Norm(at / "ffn_norm")))

    norm = Norm(model / "embedding_norm")
    return Decoder(model, map(block, model.blocks()), norm=norm, naming=_NAMING)
