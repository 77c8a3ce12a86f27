"""Qwen3-Next and Qwen3.5: three gated delta nets to each layer of gated attention."""

from collections.abc import Callable
from functools import partial

from paceline.models.decoder import Decoder, MtpParts
from paceline.models.families.multimodal import text_tower
from paceline.models.families.qwen import dense_or, experts_with_shared
from paceline.models.layers import Attention, Block, Gate, GatedDeltaNet, Layer, Mlp, Norm, Scope

_Norm = partial(Norm, offset=1.0)
_LINEAR, _FULL = "linear_attention", "full_attention"
# The default sizes of attention and of the delta nets, which Qwen4 shares.
MIXER_SIZES = {
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def qwen3_5(model: Scope) -> Decoder:
    return _hybrid(model.with_defaults(num_key_value_heads=4), Mlp)


def qwen3_5_moe(model: Scope) -> Decoder:
    model = model.with_defaults(num_key_value_heads=2, num_local_experts=256, num_experts_per_tok=8)
    return _hybrid(model, partial(experts_with_shared, renormalize=True))


def qwen3_next(model: Scope) -> Decoder:
    model = model.with_defaults(
        num_key_value_heads=2, num_local_experts=512, num_experts_per_tok=10, norm_topk_prob=True
    )
    experts = partial(experts_with_shared, renormalize=bool(model.config.get("norm_topk_prob")))
    return _hybrid(model, lambda at, norm: dense_or(at, experts)(at, norm), interleaved=True)


def _hybrid(
    model: Scope, feed_forward: Callable[[Scope, Norm], Layer], interleaved: bool = False
) -> Decoder:
    model = model.with_defaults(**MIXER_SIZES, partial_rotary_factor=0.25)
    config = model.config
    config.require(attn_output_gate=True)

    def block(at: Scope) -> Block:
        usual = _LINEAR if (at.index + 1) % config.size("full_attention_interval", 4) else _FULL
        norm = _Norm(at / "input_layernorm")
        mixer: Layer
        if (at.layer_type(_LINEAR, _FULL) or usual) == _LINEAR:
            mixer = GatedDeltaNet(at / "linear_attn", norm, interleaved=interleaved)
        else:
            mixer = Attention(
                at / "self_attn", norm, head_norm=_Norm, rotary="partial", gate=Gate()
            )
        return Block(mixer, feed_forward(at / "mlp", _Norm(at / "post_attention_layernorm")))

    def mtp() -> MtpParts:
        at = model.with_fields(num_hidden_layers=1, layer_types=[_FULL]) / "mtp"
        norms = _Norm(at / "pre_fc_norm_embedding"), _Norm(at / "pre_fc_norm_hidden")
        return MtpParts(*norms, at / "fc", block(at / "layers.0"), _Norm(at / "norm"))

    return Decoder(
        model,
        map(block, model.blocks()),
        norm=_Norm(model / "norm"),
        naming=text_tower(foreign=("mtp.",)),
        mtp=mtp if config.get("mtp_num_hidden_layers", 1) else None,
    )
